"""Reads one run's frames, and trusts nothing that it has not checked."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, suppress
from sys import maxsize

from streamgraph.log._contract import Frame
from streamgraph.log._database import Database
from streamgraph.log._format import FRAME, frame_keys
from streamgraph.log._runs import Row
from streamgraph.vocabulary.errors import StoreDamaged, StoreError

_BATCH_BYTES = 256 << 10


class Frames:
    def __init__(self, db: Database, row: Row) -> None:
        self._db = db
        self._run = row.info.id
        self._keys = frame_keys(row.number)

    def read(self, after: int) -> Iterator[Frame]:
        key, position = self._keys.start, after + 1
        if after > 0:
            key += bisect_right(range(key, self._last_key()), after, key=self._last_position)
        while True:
            for cell in self._batch(key) or [self._cell(key)]:
                found = FRAME.unseal(cell, (self._run, key))
                if found is None:
                    raise self._db.damaged(f"run {self._run!r} is missing or altered from position {position} on")
                if isinstance(found, int):
                    return
                key, position = key + 1, found[0] + found[1]
                if not after or position > after + 1:
                    yield Frame(*found)

    def end(self) -> tuple[int, int]:
        """Return the key and the first position of the frame that comes next."""
        key = self._last_key()
        position = FRAME.unseal(self._cell(key), (self._run, key))
        if not isinstance(position, int):
            raise self._db.damaged(f"the end of run {self._run!r} is missing")
        return key, position

    def _batch(self, key: int) -> list[object]:
        """Fetch the cells from `key` on. A fault only cuts the batch short, so that what precedes it is still read."""
        cells: list[object] = []
        size = 0
        query = "SELECT cell FROM frames WHERE key >= ? AND key < ? ORDER BY key"
        with (
            suppress(StoreError),
            self._db.reading(),
            closing(self._db.sql.execute(query, (key, self._keys.stop))) as cursor,
        ):
            for (cell,) in cursor:
                if size > _BATCH_BYTES or not isinstance(cell, bytes):
                    break
                cells.append(cell)
                size += len(cell)
        return cells

    def _cell(self, key: int) -> object:
        with suppress(StoreDamaged):
            return self._db.value("SELECT CAST(cell AS BLOB) FROM frames WHERE key = ?", key)
        return None

    def _last_key(self) -> int:
        query = "SELECT max(key) FROM frames WHERE key >= ? AND key < ?"
        with suppress(StoreDamaged):
            return self._db.value(query, self._keys.start, self._keys.stop) or self._keys.start
        return self._keys.stop

    def _last_position(self, key: int) -> int:
        # A search that takes a bad frame for a late one ends on the right frame or on a bad one, never past either.
        found = FRAME.unseal(self._cell(key), (self._run, key))
        return found[0] + found[1] - 1 if isinstance(found, tuple) else maxsize
