"""The hot path: fences appends and writes them, with as few statements as it can.

The end of each run that this host writes is remembered between commits. That memory is trusted only while no other
connection has committed, which SQLite tells under the write lock, so the fence is as strong as a read of the run's row.
"""

from collections.abc import Sequence
from hashlib import sha256

import msgspec

from streamgraph.log._contract import Append
from streamgraph.log._database import Database
from streamgraph.log._format import FRAME, frame_keys
from streamgraph.log._frames import Frames
from streamgraph.log._runs import Row, Runs
from streamgraph.vocabulary.errors import RunNotFound, StoreDamaged, StoreError


class _Tail(msgspec.Struct):
    """A run that this host holds, and where its next frame goes."""

    row: Row
    key: int
    position: int


class Committer:
    def __init__(self, db: Database, runs: Runs) -> None:
        self._db = db
        self._runs = runs
        self._tails: dict[str, _Tail] = {}
        self._data_version = 0

    def commit(self, appends: Sequence[Append]) -> set[str]:
        by_run: dict[str, list[Append]] = {}
        for append in appends:
            by_run.setdefault(append.run, []).append(append)
        refused = set()
        cells: list[tuple[int, bytes]] = []
        blobs: dict[bytes, int] = {}
        try:
            with self._db.writing():
                [(version,)] = self._db.sql.execute("PRAGMA data_version")
                if version != self._data_version:
                    self._data_version = version
                    self._tails.clear()
                for run, group in by_run.items():
                    if tail := self._admit(group):
                        self._extend(tail, group, cells, blobs)
                    else:
                        refused.add(run)
                self._db.sql.executemany("REPLACE INTO frames VALUES (?, ?)", cells)
        except BaseException:
            self._tails.clear()
            raise
        return refused

    def forget(self, run: str) -> None:
        """Call this on changing the run's row in any other way."""
        self._tails.pop(run, None)

    def _admit(self, group: list[Append]) -> _Tail | None:
        """Return the run's tail if all of its appends may be written, having created the run if they ask for that."""
        head = group[0]
        if head.create:
            if not _continues(group, epoch=1, position=1):
                return None
            info = msgspec.structs.replace(head.create, id=head.run, epoch=1, labels=dict(head.create.labels))
            info.coordinator = self._db.host if info.ended is None else None
            number = self._runs.insert(info)
            return _Tail(Row(number, info), frame_keys(number).start, 1) if number else None
        tail = self._tails.get(head.run) or self._load(head.run)
        return tail if tail and _continues(group, tail.row.info.epoch, tail.position) else None

    def _load(self, run: str) -> _Tail | None:
        try:
            row = self._runs.find(run)
            return _Tail(row, *Frames(self._db, row).end()) if row.info.coordinator == self._db.host else None
        except (RunNotFound, StoreDamaged):
            return None

    def _extend(
        self, tail: _Tail, group: list[Append], cells: list[tuple[int, bytes]], blobs: dict[bytes, int]
    ) -> None:
        sql = self._db.sql
        number, info = tail.row
        for append in group:
            frame = append.frame
            fields = frame.first, frame.count, frame.inputs, frame.records
            cells.append((tail.key, FRAME.seal(fields, (info.id, tail.key))))
            tail.key += 1
            tail.position += frame.count
            for digest, content in append.blobs.items():
                if digest not in blobs:
                    blobs[digest] = self._store_blob(digest, content)
                sql.execute("INSERT OR IGNORE INTO links VALUES (?, ?)", (number, blobs[digest]))
            for letter in append.letters:
                sql.execute("DELETE FROM letters WHERE id = ? AND run = ?", (letter, number))
            if append.ended is not None:
                info.ended, info.coordinator = append.ended, None
                sql.execute("DELETE FROM letters WHERE run = ?", (number,))
            if append.ended is not None or append.status not in (None, info.status):
                info.status = append.status or info.status
                self._runs.update(tail.row)
        cells.append((tail.key, FRAME.seal(tail.position, (info.id, tail.key))))
        if info.ended is None:
            self._tails[info.id] = tail
        else:
            self.forget(info.id)

    def _store_blob(self, digest: bytes, content: bytes) -> int:
        if sha256(content).digest() != digest:
            raise StoreError(f"a payload does not have the SHA-256 digest {digest.hex()}, so nothing was committed.")
        # The update mends a damaged copy, which a new run must not inherit.
        self._db.sql.execute(
            "INSERT INTO blobs VALUES (NULL, ?1, ?2)"
            " ON CONFLICT (digest) DO UPDATE SET content = ?2 WHERE content IS NOT ?2",
            (digest, content),
        )
        return int(self._db.value("SELECT number FROM blobs WHERE digest = ?", digest))


def _continues(group: list[Append], epoch: int, position: int) -> bool:
    """Tell whether the appends go on from `position` at this epoch, with no gap, second creation or life after end."""
    for append in group:
        if append.epoch != epoch or append.frame.first != position or append.frame.count < 0:
            return False
        if (append.create and append is not group[0]) or (append.ended is not None and append is not group[-1]):
            return False
        position += append.frame.count
    return True
