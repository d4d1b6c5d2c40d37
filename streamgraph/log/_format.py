"""The SQLite format: the tables, and the checksummed cells in them.

What a reader returns comes from a sealed `cell`, or is a payload that matches its digest. Other columns only search.

A run's frames have consecutive keys, so an append needs no index and usually writes one page. The key after the last
frame holds an end mark, which the next frame replaces. A lost tail therefore shows, although appends leave the run's
own row alone.
"""

from typing import Generic, TypeVar
from zlib import crc32

import msgspec

from streamgraph.log._contract import RunInfo

APPLICATION_ID = int.from_bytes(b"SGRF")
VERSION = 1
PAGE_BYTES = 2048
KEYS_PER_RUN = 1 << 32

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE runs (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, graph TEXT, owner TEXT, created REAL,
    status TEXT, holder TEXT, archived INTEGER, cell BLOB
);
CREATE INDEX runs_by_age ON runs (created);
CREATE INDEX runs_by_status ON runs (status, created);
CREATE INDEX runs_by_owner ON runs (owner, created) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_holder ON runs (graph, holder) WHERE holder IS NOT NULL;
CREATE TABLE labels (name TEXT, value TEXT, run INTEGER, PRIMARY KEY (name, value, run)) WITHOUT ROWID;
CREATE TABLE frames (key INTEGER PRIMARY KEY, cell BLOB);
CREATE TABLE blobs (number INTEGER PRIMARY KEY, digest BLOB UNIQUE, content BLOB);
CREATE TABLE links (run INTEGER, blob INTEGER, PRIMARY KEY (run, blob)) WITHOUT ROWID;
CREATE INDEX links_by_blob ON links (blob);
CREATE TABLE letters (id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER, cell BLOB);
CREATE TABLE ledger (one INTEGER PRIMARY KEY, cell BLOB)
"""

T = TypeVar("T")
_encode = msgspec.msgpack.Encoder().encode


class Cell(Generic[T]):
    """A value as MessagePack, behind a CRC-32 that also covers the place where it belongs."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[T]") -> None:
        self._decode = decoder.decode

    def seal(self, value: T, place: object = None) -> bytes:
        body = _encode(value)
        return _checksum(body, place) + body

    def unseal(self, cell: object, place: object = None) -> T | None:
        """Return `None` for anything but an intact cell in its own place. Damage can give a column any type."""
        if isinstance(cell, bytes) and cell[:4] == _checksum(body := memoryview(cell)[4:], place):
            return self._decode(body)
        return None


def _checksum(body: bytes | memoryview, place: object) -> bytes:
    return crc32(body, crc32(_encode(place))).to_bytes(4)


# A frame's fields, or the end mark: the position that the next frame starts at. Its place is (run id, key).
FRAME: Cell[tuple[int, int, bytes, bytes] | int] = Cell(msgspec.msgpack.Decoder(tuple[int, int, bytes, bytes] | int))
# As stored, `coordinator` is the last host that took the run and has not let go of it, alive or not.
RUN = Cell(msgspec.msgpack.Decoder(RunInfo))
# A letter, whose place is its run's id, or the ledger.
DOCUMENT = Cell(msgspec.msgpack.Decoder(bytes))


def frame_keys(run_number: int) -> range:
    return range(run_number * KEYS_PER_RUN, (run_number + 1) * KEYS_PER_RUN)
