"""Builders for the log's tests, and for the processes that they start."""

import time
from contextlib import contextmanager
from hashlib import sha256

from streamgraph.log import Append, Frame, RunInfo


def frame(first, count=1, size=20):
    return Frame(first, count, b"in%d" % first, (b"%d;" % first).ljust(size, b"."))


def start(run, *, graph="g", created=1.0, owner=None, labels=None, **changes):
    info = RunInfo(id=run, graph=graph, created=created, owner=owner, labels=labels or {})
    return Append(run, 1, frame(1), create=info, **changes)


def step(run, first, *, epoch=1, count=1, size=20, **changes):
    return Append(run, epoch, frame(first, count, size), **changes)


def digest(content):
    return sha256(content).digest()


def blobs(*contents):
    return {digest(content): content for content in contents}


def ids(infos):
    return [info.id for info in infos]


@contextmanager
def locked(server, table):
    """Whoever uses the table meanwhile waits, on a server that is otherwise well."""
    import psycopg

    with psycopg.connect(server.url()) as connection:
        connection.execute(f"LOCK TABLE {table}")
        yield


def eventually(condition):
    """The test's own time limit ends a wait in vain."""
    while not condition():
        time.sleep(0.01)
