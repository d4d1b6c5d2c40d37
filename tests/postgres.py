"""A real PostgreSQL for tests and benchmarks: on loopback, in a temporary folder that goes with it."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

PASSWORD = "hunter2"


def programs():
    """The folder that has PostgreSQL's programs, or None. Debian keeps them off the path."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Server:
    def __init__(self, folder):
        self._folder = folder
        self._user = "postgres" if os.getuid() == 0 else None  # PostgreSQL refuses to run as root.
        self._names = count()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, self._user)
        options = ["-U", "tester", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync", "data"]
        subprocess.run([programs() / "initdb", *options], cwd=folder, user=self._user, check=True, capture_output=True)

    def url(self, port=None, user="tester", password=PASSWORD, database="postgres", **settings):
        query = "&".join(f"{name}={value}" for name, value in settings.items())
        return f"postgresql://{user}:{password}@127.0.0.1:{port or self.port}/{database}{query and '?'}{query}"

    def new_schema(self):
        return f"store_{next(self._names)}"

    def sql(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def cut_connections(self):
        self.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'streamgraph'")

    def start(self):
        """As a child and not a daemon, so that it ends with a process group that is killed."""
        settings = ["-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories="]
        command = [programs() / "postgres", "-D", "data", "-p", str(self.port), *settings]
        self._process = subprocess.Popen(command, cwd=self._folder, user=self._user, stderr=subprocess.DEVNULL)
        while subprocess.run([programs() / "pg_isready", "-qh", "127.0.0.1", "-p", str(self.port)]).returncode:
            assert self._process.poll() is None, "PostgreSQL did not start"
            time.sleep(0.05)

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def away(self):
        self.crash()
        try:
            yield
        finally:
            self.start()


@contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="streamgraph-postgres-") as folder:
        server = Server(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.crash()


def for_tests():
    """The body of a fixture. Without PostgreSQL it skips, but in CI it fails."""
    from importlib.util import find_spec

    import pytest

    if not (programs() and find_spec("psycopg")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs PostgreSQL's initdb, and psycopg")
    with running() as server:
        yield server
