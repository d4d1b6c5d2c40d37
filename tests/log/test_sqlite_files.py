"""Wrong paths, foreign files and damaged bytes: a clear error or the right answer."""

import os
import random
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from log.log_helpers import blobs, digest, frame, ids, start, step

from streamgraph.log import open_store
from streamgraph.vocabulary.errors import RunNotFound, StoreDamaged, StoreError

PAYLOAD = b"payload " * 400
LENGTH = 40


def frames_of_a_run():
    return [frame(1), *(frame(first, size=200) for first in range(2, LENGTH + 1))]


@pytest.fixture
def path(tmp_path):
    """A closed store with the runs "a" (unfinished) and "b" (ended)."""
    path = tmp_path / "runs.db"
    with open_store(path, write=True) as store:
        for run in "ab":
            store.commit([start(run, blobs=blobs(PAYLOAD)), *(step(run, n, size=200) for n in range(2, LENGTH))])
        store.commit([step("a", LENGTH, size=200), step("b", LENGTH, size=200, status="completed", ended=2.0)])
        store.post("a", b"letter")
        store.update_ledger(lambda *_: b"shares")
    return path


def tamper(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def read_until_damage(store, run, after=0):
    frames = []
    with pytest.raises(StoreDamaged) as damage:
        for each in store.frames(run, after):
            frames.append(each)
    return frames, str(damage.value)


@pytest.mark.parametrize("name", ["a b?mode=ro#c%41.db", "file:é.db"])
def test_any_file_name_and_its_links_name_one_private_store(tmp_path, name):
    (tmp_path / "link").symlink_to(name)
    with open_store(tmp_path / "link", write=True) as one, open_store(tmp_path / name, write=True) as other:
        one.commit([start("r")])
        assert other.claim("r") is None
        assert not any(file.stat().st_mode & 0o077 for file in tmp_path.rglob("*"))
    assert set(os.listdir(tmp_path)) == {"link", name}


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("notes\n" * 500), "not a streamgraph store"),
        (lambda path: path.write_text("x"), "not a streamgraph store"),
        (lambda path: (path.unlink(), tamper(path, "CREATE TABLE t (x)")), "not a streamgraph store"),
        (lambda path: tamper(path, "PRAGMA user_version = 2"), "format 2, from a newer"),
    ],
)
def test_a_file_that_we_cannot_read_is_left_alone(path, make, message, write):
    make(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message):
        open_store(path, write=write)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], before)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("missing.db", False, "no store at"),
        (".", False, "is a folder"),
        (".", True, "is a folder"),
        ("no/runs.db", True, "folder does not exist"),
        ("x" * 300, True, "too long"),
        (":memory:", True, "always a file"),
        ("mysql://me:hunter2@db/runs", True, "not supported"),
        ("postgresql//me:hunter2@db/runs", True, "mistyped URL"),
        ("postgresql:me:hunter2@db", True, "mistyped URL"),
        ('"postgresql://me:hunter2@db/runs"', False, "mistyped URL"),
        ("me@db/runs?password=hunter2", False, "mistyped URL"),
        (Path("postgresql://me:hunter2@db/runs"), False, "malformed"),
    ],
)
def test_a_wrong_address_creates_nothing(tmp_path, monkeypatch, name, write, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match=message) as error:
        open_store(name, write=write)
    assert "hunter2" not in str(error.value)
    assert os.listdir() == []


def test_an_empty_file_becomes_a_store_only_for_a_writer(path):
    path.write_bytes(b"")
    with pytest.raises(StoreError, match="is empty"):
        open_store(path)
    with open_store(path, write=True) as store:
        assert store.runs() == []


def test_reading_changes_nothing(path):
    before = path.read_bytes()
    with open_store(path) as store:
        assert store.verify() == []
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], before)


@pytest.mark.parametrize(
    ("script", "intact"),
    [
        ("DELETE FROM frames WHERE key = {a} + 7", 7),
        ("DELETE FROM frames WHERE key BETWEEN {a} + 30 AND {a} + 99", 30),
        ("DELETE FROM frames WHERE key BETWEEN {a} AND {a} + 99", 0),
        ("UPDATE frames SET cell = 'text' WHERE key = {a} + 7", 7),
        ("UPDATE frames SET cell = (SELECT cell FROM frames WHERE key = {a} + 8) WHERE key = {a} + 7", 7),
        ("UPDATE frames SET cell = (SELECT cell FROM frames WHERE key = {a} * 2 + 7) WHERE key = {a} + 7", 7),
    ],
)
def test_lost_or_misplaced_frames_end_the_intact_prefix(path, script, intact):
    tamper(path, script.format(a=1 << 32))
    with open_store(path) as store:
        for after in (0, intact // 2):
            frames, message = read_until_damage(store, "a", after)
            assert frames == frames_of_a_run()[after:intact]
            assert f"run 'a' is missing or altered from position {intact + 1} on" in message
        assert store.verify() == [message]
        assert list(store.frames("b")) == frames_of_a_run()


def test_a_run_without_its_tail_cannot_be_extended(path):
    tamper(path, f"DELETE FROM frames WHERE key BETWEEN {(1 << 32) + 30} AND {(1 << 32) + 99}")
    with open_store(path, write=True) as store:
        assert store.commit([step("a", 31, epoch=store.claim("a")), start("c")]) == {"a"}


def test_verify_names_each_damaged_part(path):
    tamper(
        path,
        "UPDATE runs SET cell = x'00' WHERE id = 'b'; UPDATE blobs SET content = x'00';"
        "UPDATE letters SET cell = x'00'; UPDATE ledger SET cell = x'00'",
    )
    with open_store(path, write=True) as store:
        for problem, part in zip(store.verify(), ["run 'b'", "payload", "letter 1", "ledger"], strict=True):
            assert part in problem
        assert {info.id: info.status for info in store.runs()} == {"a": "running", "b": "damaged"}
        newer, older = store.runs()
        assert (newer.status, store.runs(before=(newer.created, newer.id))) == ("damaged", [older])
        store.commit([start("c", blobs=blobs(PAYLOAD))])
        assert store.blob(digest(PAYLOAD)) == PAYLOAD


@pytest.mark.parametrize("script", ["UPDATE runs SET archived = 1 WHERE id = 'c'", "DELETE FROM labels"])
def test_verify_finds_a_run_that_searches_would_miss(path, script):
    with open_store(path, write=True) as store:
        store.commit([start("c", labels={"k": "v"})])
    tamper(path, script)
    with open_store(path) as store:
        [problem] = store.verify()
    assert "searches may miss run 'c'" in problem


def test_a_truncated_store_keeps_what_is_left_readable(path):
    os.truncate(path, path.stat().st_size - 5000)
    with pytest.raises(StoreDamaged):
        open_store(path, write=True)
    with open_store(path) as store:
        assert list(store.frames("a")) == frames_of_a_run()
        frames, _ = read_until_damage(store, "b")
        assert frames and frames == frames_of_a_run()[: len(frames)]
        assert store.verify()


def test_a_flipped_bit_or_a_cut_is_never_misread(path):
    questions = [
        lambda store: list(store.frames("a")),
        lambda store: list(store.frames("b", 25)),
        lambda store: store.info("a"),
        lambda store: store.info("b"),
        lambda store: store.blob(digest(PAYLOAD)),
    ]
    with open_store(path) as store:
        answers = [ask(store) for ask in questions]
    original, rng, noticed = path.read_bytes(), random.Random(0), 0
    used = [offset for offset, byte in enumerate(original) if byte not in b"\0." or offset % 4096 < 12]
    for trial in range(int(os.environ.get("STREAMGRAPH_FLIPS", 700))):
        damaged = bytearray(original)
        damaged[rng.choice(used)] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged if trial % 20 else original[: rng.randrange(len(original))])
        with suppress(StoreError), open_store(path, write=trial % 3 == 0) as store:
            problems = store.verify()
            for ask, answer in zip(questions, answers, strict=True):
                try:
                    assert ask(store) == answer
                except (StoreError, RunNotFound):
                    assert problems
                    noticed += 1
            assert problems or (ids(store.runs()), store.ledger()) == (["b", "a"], b"shares")
    assert noticed


def test_deleted_content_is_in_no_file(tmp_path):
    rng, runs = random.Random(0), [f"{word}{number}" for number in range(20) for word in ("public", "SECRET")]
    with open_store(tmp_path / "runs.db", write=True) as store:
        store.commit([start(run, labels={"by": run}, blobs=blobs(run.encode() * 999)) for run in runs])
        for first in range(2, 40):  # Runs that grow side by side make rows move between pages.
            appends = [step(run, first, ended=2.0 if first == 39 else None) for run in runs]
            for append in appends:
                append.frame.records = append.run.encode() * rng.randint(1, 50)
            store.commit(appends)
        with open_store(tmp_path / "runs.db") as reader:
            store.delete(runs[1::2])
            assert len(reader.runs()) == 20
            assert [file for file in tmp_path.iterdir() if file.is_file() and b"SECRET" in file.read_bytes()] == []


def test_deleting_from_a_large_store_overwrites_the_run_and_moves_nothing_else(tmp_path):
    path, large = tmp_path / "runs.db", random.Random(0).randbytes(40 << 20)
    with open_store(path, write=True) as store:
        store.commit([start("old", labels={"by": "SECRET"}, blobs=blobs(b"SECRET" * 9999), ended=2.0)])
        store.commit([start("kept", blobs=blobs(large))])
        place = path.read_bytes().index(large[:100])
        store.delete(["old"])
        assert [file for file in tmp_path.iterdir() if file.is_file() and b"SECRET" in file.read_bytes()] == []
        assert path.read_bytes().index(large[:100]) == place


def test_the_wal_stays_bounded(tmp_path):
    with open_store(tmp_path / "runs.db", write=True) as store, open_store(tmp_path / "runs.db") as reader:
        store.commit([start("r")])
        abandoned = reader.frames("r")
        next(abandoned)
        for first in range(2, 82):
            store.commit([step("r", first, size=1 << 20)])
        assert (tmp_path / "runs.db-wal").stat().st_size < 20 << 20
