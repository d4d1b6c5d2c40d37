"""The store as requests read it. Each has a connection of its own, so there is nothing to start or to close.

What was read of a run is kept between requests, so asking again costs only what is new. There are two shelves: many
runs as a small fold, which gives the present snapshot, and a few with all of their records, for every other question.
A slow question therefore never holds up the live view.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import cast

from streamgraph.log import Frame, RunInfo, Store, open_store
from streamgraph.projections import History, StoredRun
from streamgraph.server._bounds import Page, Window, read_cursor, write_cursor
from streamgraph.server._overview import Listing, Overview, Waiting, listing_of, overview_of, waiting_in
from streamgraph.vocabulary.errors import RunNotFound, StoreDamaged

FOLDS = 4096
HISTORIES = 4


class _Loan:
    """Stands for whichever connection has been lent to a reader."""

    store: Store

    def info(self, run: str) -> RunInfo:
        return self.store.info(run)

    def frames(self, run: str, after: int = 0) -> Iterator[Frame]:
        return self.store.frames(run, after)

    def blob(self, digest: bytes) -> bytes:
        return self.store.blob(digest)


class Reader(StoredRun):
    """A run that outlives the connections through which it is read, and keeps the history last asked for."""

    def __init__(self, id: str, created: float) -> None:
        self.created = created  # An id can be used again once its run is deleted.
        self._loan, self._lock = _Loan(), threading.Lock()
        self._kept: dict[bool, History] = {}  # The present one, and one of the past.
        self._waiting: tuple[int, Waiting] | None = None
        super().__init__(cast(Store, self._loan), id)

    @contextmanager
    def through(self, store: Store) -> Iterator["Reader"]:
        with self._lock:
            self._loan.store = store
            yield self

    def history(self, at: int | None = None) -> History:
        history, kept = super().history(at), self._kept.get(at is None)
        if kept is None or len(kept.records) != len(history.records):
            kept = self._kept[at is None] = history
        return kept

    def waiting(self, info: RunInfo) -> Waiting:
        position = self.position
        if self._waiting is None or self._waiting[0] != position:
            self._waiting = position, waiting_in(self.snapshot(), info)
        self._waiting[1].run = listing_of(info)
        return self._waiting[1]


class Library:
    """An `owner` that is not None hides every other owner's runs."""

    def __init__(self, db: str | os.PathLike[str]) -> None:
        self.db = db
        self._folds, self._histories = lru_cache(FOLDS)(Reader), lru_cache(HISTORIES)(Reader)

    def find(self, id: str, owner: str | None) -> RunInfo:
        with open_store(self.db) as store:
            try:
                info = store.info(id)
                if owner in (None, info.owner):
                    return info
            except RunNotFound:
                pass  # Its message names the store's path and other runs.
        raise RunNotFound(f"there is no run {id!r}")

    @contextmanager
    def reading(self, info: RunInfo) -> Iterator[Reader]:
        with open_store(self.db) as store, self._histories(info.id, info.created).through(store) as run:
            yield run

    def overview(self, info: RunInfo, at: int | None, window: Window) -> Overview:
        with open_store(self.db) as store, self._folds(info.id, info.created).through(store) as run:
            if at is None:
                snapshot = run.snapshot()
                return overview_of(snapshot, run.info(), snapshot.position, window)
            head = run.position
        with self.reading(info) as run:
            return overview_of(run.history(at).snapshot, info, max(head, at), window)

    def runs(
        self, window: Window, owner: str | None, status: str | None, labels: Mapping[str, str], archived: bool
    ) -> Page[Listing]:
        assert window.limit
        depth = window.limit + 1
        with open_store(self.db) as store:
            while True:  # A store lists from the newest only.
                newest = store.runs(status=status, owner=owner, labels=labels, archived=archived, limit=depth)
                rest = _past(newest, window.cursor)
                if len(rest) > window.limit or len(newest) < depth:
                    break
                depth *= 4
        shown = rest[: window.limit]
        return Page(items=list(map(listing_of, shown)), total=None, next=_cursor(shown, rest))

    def inbox(self, window: Window, owner: str | None) -> Page[Waiting]:
        found: dict[str, Waiting] = {}
        with open_store(self.db) as store:
            unended = [info for status in ("running", "closing") for info in store.runs(status=status, owner=owner)]
            for info in unended:
                try:
                    with self._folds(info.id, info.created).through(store) as run:
                        found[info.id] = run.waiting(info)
                except (RunNotFound, StoreDamaged):
                    continue  # It must not hide the others' questions. Its own page says what is wrong.
        asking = [info for info in unended if info.id in found and found[info.id].total]
        rest = _past(sorted(asking, key=lambda info: -info.created), window.cursor)
        shown, total = rest[: window.limit], sum(waiting.total for waiting in found.values())
        return Page(items=[found[info.id] for info in shown], total=total, next=_cursor(shown, rest))


def _cursor(shown: list[RunInfo], rest: list[RunInfo]) -> str | None:
    return write_cursor((shown[-1].created, shown[-1].id)) if len(rest) > len(shown) else None


def _past(infos: list[RunInfo], cursor: str | None) -> list[RunInfo]:
    """Those after the cursor's run, which may itself have left the list."""
    if cursor is None:
        return infos
    created, id = read_cursor(cursor, tuple[float, str])
    ids = [info.id for info in infos]
    return infos[ids.index(id) + 1 :] if id in ids else [info for info in infos if info.created < created]
