"""The store as requests read it. Each has a connection of its own, so there is nothing to start or to close.

What was read of a run is kept between requests, so asking again costs only what is new. There are two shelves: many
runs as a small fold, which gives the present snapshot, and a few with all of their records, for every other question.
A slow question therefore never holds up the live view.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache

from streamgraph.log import RunInfo, Store, open_store
from streamgraph.server._bounds import Page, Window, read_cursor, write_cursor
from streamgraph.server._overview import Listing, Overview, Waiting, listing_of, overview_of, questions_in, waiting_in
from streamgraph.server._reader import Reader
from streamgraph.vocabulary.errors import RunNotFound, StoreDamaged

FOLDS = 4096
HISTORIES = 4
# Such a run must not hide the others' questions. Its own page says what is wrong.
_UNREADABLE = (RunNotFound, StoreDamaged)


class Library:
    """An `owner` that is not None hides every other owner's runs."""

    def __init__(self, db: str | os.PathLike[str]) -> None:
        self.db = db
        self._folds, self._histories = lru_cache(FOLDS)(Reader), lru_cache(HISTORIES)(Reader)
        # By the owner who asked, and then by unended run: its position, and how many questions it had there.
        self._counts: dict[str | None, dict[tuple[str, float], tuple[int, int]]] = {}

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
        with open_store(self.db) as store, self._histories(info.id).through(store) as run:
            yield run

    def overview(self, info: RunInfo, at: int | None, window: Window) -> Overview:
        with open_store(self.db) as store, self._folds(info.id).through(store) as run:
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
        before = None if window.cursor is None else read_cursor(window.cursor, tuple[float, str])
        with open_store(self.db) as store:
            rest = store.runs(
                status=status, owner=owner, labels=labels, archived=archived, before=before, limit=window.limit + 1
            )
        shown = rest[: window.limit]
        return Page(items=list(map(listing_of, shown)), total=None, next=_cursor(shown, rest))

    def inbox(self, window: Window, owner: str | None) -> Page[Waiting]:
        """Every unended run is counted, but only those that have moved since, or are on the page, are read."""
        known, counts, asking, items = self._counts.get(owner, {}), {}, [], []
        with open_store(self.db) as store:
            for info in (info for status in ("running", "closing") for info in store.runs(status=status, owner=owner)):
                with suppress(*_UNREADABLE):
                    key = info.id, info.created  # A run that has not ended cannot have been replaced by its export.
                    counts[key] = self._count(store, info.id, known.get(key))
                    asking += [info] if counts[key][1] else []
            self._counts[owner] = counts
            rest = _past(sorted(asking, key=lambda info: -info.created), window.cursor)
            shown = rest[: window.limit]
            for info in shown:
                with suppress(*_UNREADABLE), self._folds(info.id).through(store) as run:
                    items.append(waiting_in(run.snapshot(), info))
        return Page(items=items, total=sum(count for _, count in counts.values()), next=_cursor(shown, rest))

    def _count(self, store: Store, id: str, known: tuple[int, int] | None) -> tuple[int, int]:
        if known and not any(frame.count for frame in store.frames(id, known[0])):
            return known
        with self._folds(id).through(store) as run:
            snapshot = run.snapshot()
        return snapshot.position, questions_in(snapshot)


def _cursor(shown: list[RunInfo], rest: list[RunInfo]) -> str | None:
    return write_cursor((shown[-1].created, shown[-1].id)) if len(rest) > len(shown) else None


def _past(infos: list[RunInfo], cursor: str | None) -> list[RunInfo]:
    """Those after the cursor's run, which may itself have left the list."""
    if cursor is None:
        return infos
    created, id = read_cursor(cursor, tuple[float, str])
    ids = [info.id for info in infos]
    return infos[ids.index(id) + 1 :] if id in ids else [info for info in infos if info.created < created]
