"""Real processes that share a store, race for it, run out of room and are killed."""

import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from log.log_helpers import frame, ids, start, step

from streamgraph.log import _sqlite, open_store
from streamgraph.vocabulary.errors import StoreError

PRELUDE = """
import itertools, os, sys
from log_helpers import *
from streamgraph.log import open_store
from streamgraph.vocabulary.errors import StoreError
path = sys.argv[1]
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def spawn(path):
    def spawn(code):
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), path]
        pipe = subprocess.PIPE
        child = subprocess.Popen(command, cwd=Path(__file__).parent, stdin=pipe, stdout=pipe, text=True, bufsize=1)
        stack.enter_context(child)
        stack.callback(child.kill)
        return child

    with ExitStack() as stack:
        yield spawn


def release_together(children):
    for child in children:
        assert child.stdout.readline() == "ready\n"
    for child in children:
        child.stdin.write("\n")


def test_eight_processes_create_write_and_leave_one_store_at_once(path, spawn):
    code = """
        input("ready\\n")
        with open_store(path, write=True) as store:
            store.commit([start(store.host)])
            for first in range(2, 251):
                assert not store.commit([step(store.host, first)])
            input("ready\\n")
    """
    children = [spawn(code) for _ in range(8)]
    release_together(children)
    release_together(children)
    assert [child.wait() for child in children] == [0] * 8
    assert os.listdir(path.parent) == [path.name]
    with open_store(path) as store:
        assert [len(list(store.frames(run))) for run in ids(store.runs())] == [250] * 8
        assert store.verify() == []


@pytest.mark.parametrize("write", [False, True])
def test_a_kill_loses_no_commit_and_the_next_visitor_tidies_up(path, spawn, write):
    child = spawn("""
        store = open_store(path, write=True)
        store.commit([start("r")])
        for first in itertools.count(2):
            store.commit([step("r", first)])
            print(first)
    """)
    while int(child.stdout.readline()) < 300:
        pass
    child.kill()
    acknowledged = max(map(int, ["300", *child.stdout.read().split()]))
    child.wait()
    with open_store(path, write=write) as store:
        assert list(store.frames("r"))[:acknowledged] == [frame(first) for first in range(1, acknowledged + 1)]
        assert ids(store.orphans(["g"])) == ["r"]
    assert os.listdir(path.parent) == [path.name]


def test_children_do_not_keep_a_killed_host_alive(path, spawn):
    host = spawn("""
        store = open_store(path, write=True)
        store.commit([start("r")])
        if not os.fork():
            print(os.getpid())
        sys.stdin.read()
    """)
    child = int(host.stdout.readline())
    with open_store(path, write=True) as store:
        assert store.claim("r") is None
        host.kill()
        host.wait()
        assert store.claim("r") == 2
    os.kill(child, signal.SIGKILL)  # This raises unless the child was still there.


def test_a_host_that_was_taken_for_dead_is_fenced(path):
    with open_store(path, write=True) as old, open_store(path, write=True) as new:
        old.commit([start("r")])
        Path(f"{path}-hosts", old.host).unlink()
        assert new.claim("r") == 2
        assert old.commit([step("r", 2)]) == {"r"}


def test_a_busy_writer_lets_others_in(path, spawn):
    busy = spawn("""
        import time
        store = open_store(path, write=True)
        print("ready")
        while True:
            store.update_ledger(lambda document, _: time.sleep(0.02) or (document or b"") + b".")
    """)
    busy.stdout.readline()
    with open_store(path, write=True) as store:
        for _ in range(20):
            while (store.ledger() or b"!").endswith(b"!"):
                pass
            store.update_ledger(lambda document, _: document + b"!")
        assert store.ledger().count(b".") < 100


def test_nobody_can_commit_during_a_checkpoint(path, monkeypatch):
    connect, write_lock_was_taken = sqlite3.connect, []

    def probe(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    write_lock_was_taken.append(False)
                except sqlite3.OperationalError:
                    write_lock_was_taken.append(True)

    def traced(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(probe)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with open_store(path, write=True) as store:
        size = path.stat().st_size
        store.commit([start("r"), step("r", 2, size=3 << 20)])
        assert path.stat().st_size == size  # SQLite would have run a checkpoint of its own by now.
        for first in range(3, 500):
            store.commit([step("r", first)])
    assert set(write_lock_was_taken) == {True}


def test_a_lock_held_elsewhere_stops_only_writes_and_only_while_it_lasts(path, spawn, monkeypatch):
    monkeypatch.setattr(_sqlite, "LOCK_TIMEOUT_SECONDS", 0.2)
    with open_store(path, write=True) as store:
        holder = spawn("import sqlite3; db = sqlite3.connect(path); db.execute('BEGIN IMMEDIATE'); input('ready\\n')")
        holder.stdout.readline()
        with pytest.raises(StoreError, match=r"another process has kept .* locked"):
            store.commit([start("r")])
        with open_store(path) as reader:
            assert reader.runs() == []
        holder.kill()
        holder.wait()
        assert store.commit([start("r")]) == set()


def test_a_write_that_finds_no_room_commits_nothing_and_can_be_repeated(path, spawn):
    child = spawn("""
        from resource import RLIMIT_FSIZE, getrlimit, setrlimit
        with open_store(path, write=True) as store:
            store.commit([start("r")])
            usual = getrlimit(RLIMIT_FSIZE)
            setrlimit(RLIMIT_FSIZE, (200_000, usual[1]))
            try:
                store.commit([step("r", 2, size=500_000)])
            except StoreError as error:
                print(len(list(store.frames("r"))), error)
            setrlimit(RLIMIT_FSIZE, usual)
            assert not store.commit([step("r", 2, size=500_000)])
            assert store.verify() == []
    """)
    output = child.stdout.read()
    assert child.wait() == 0
    assert output.startswith("1 ") and "disk has room" in output


def test_a_read_only_folder_can_be_read_but_not_written(path, spawn):
    with open_store(path, write=True) as store:
        store.commit([start("r")])
    path.chmod(0o444)
    path.parent.chmod(0o555)
    child = spawn("""
        if os.getuid() == 0:  # Permissions do not bind root.
            os.chroot(os.path.dirname(path))
            os.setuid(65534)
            path = "/runs.db"
        with open_store(path) as store:
            print(ids(store.runs()), store.verify())
        try:
            open_store(path, write=True)
        except StoreError as error:
            print(error)
    """)
    output = child.stdout.read()
    path.parent.chmod(0o700)
    assert output.startswith("['r'] []\n") and "read-only" in output
