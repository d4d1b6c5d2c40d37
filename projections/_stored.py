"""A synchronous, read-only view of a store, for scripts, notebooks and the command line.

Each call reads the log as it is then. Values are plain data, since the code that declared their types is not loaded.
"""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, Self

from streamgraph.log import RunInfo, Store, open_store
from streamgraph.projections._artifacts import Artifact, artifacts_in
from streamgraph.projections._audit import Decision, decisions_in
from streamgraph.projections._fold import RunProjection
from streamgraph.projections._records import RecordView, read_records
from streamgraph.projections._results import outcome_of, result_of
from streamgraph.projections._snapshot import Snapshot
from streamgraph.values import plain
from streamgraph.vocabulary.errors import RunSuspended, StreamgraphError
from streamgraph.vocabulary.outcomes import Outcome


def open_runs(db: str | os.PathLike[str]) -> "StoredRuns":
    """Open an existing store for reading. Close it, or use it in a `with` block."""
    return StoredRuns(open_store(db))


class StoredRuns:
    def __init__(self, store: Store) -> None:
        self._store = store

    def runs(
        self,
        *,
        status: str | None = None,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        archived: bool | None = False,
        limit: int | None = None,
    ) -> list[RunInfo]:
        """The runs that match every filter that is not None, newest first."""
        return self._store.runs(status=status, owner=owner, labels=labels, archived=archived, limit=limit)

    def get(self, id: str) -> "StoredRun":
        """The run with this id, or else `RunNotFound`."""
        return StoredRun(self._store, self._store.info(id).id)

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StoredRun:
    def __init__(self, store: Store, id: str) -> None:
        self.id = id
        self._store = store
        self._decode = partial(plain, fetch=store.blob)
        self._latest = RunProjection(id, store.blob)

    def info(self) -> RunInfo:
        return self._store.info(self.id)

    def snapshot(self, at: int | None = None) -> Snapshot:
        """The run as it is now, or as it was just after the record at position `at`."""
        if at is None:
            # The order matters: a run that ends between the two reads must not look suspended.
            info = self.info()
            return self._caught_up().snapshot(info)
        past = RunProjection(self.id, self._store.blob)
        past.apply(islice(read_records(self._store, self.id), max(at, 0)))
        if at < 1 or past.position != at:
            last = self._caught_up().position
            raise StreamgraphError(f"run {self.id!r} has no position {at}. Give one from 1 to {last}.")
        return past.snapshot()

    def records(self, after: int = 0) -> Iterator[RecordView]:
        """The records so far, past the position `after`."""
        return (RecordView(record, self.id, self._store.blob) for record in read_records(self._store, self.id, after))

    def result(self) -> Any:
        """The output's value. Raises `RunFailed` if the run ended without one, or `RunSuspended` before its end."""
        if self.info().ended is None:
            raise RunSuspended(f"run {self.id!r} has not ended, so it has no result yet. Wait for it, or resume it.")
        (ended,) = deque(read_records(self._store, self.id), maxlen=1)
        return result_of(ended, self._decode)

    def outcomes(self, operator: str) -> list[Outcome[Any]]:
        """The outcomes of the operator's latest generation, in the order in which they settled."""
        self._require(operator)
        outcomes: list[Outcome[Any]] = []
        for record in read_records(self._store, self.id):
            if record.operator != operator:
                continue
            if record.type == "GenerationStarted":
                outcomes.clear()
            elif outcome := outcome_of(record, self._decode):
                outcomes.append(outcome)
        return outcomes

    def plan(self) -> dict[str, Any]:
        """The plan with its revisions applied, as plain data."""
        return self._caught_up().plan()

    def artifacts(self, operator: str | None = None) -> list[Artifact]:
        """Every result, or those of one operator, each with where it came from."""
        if operator is not None:
            self._require(operator)
        return list(artifacts_in(read_records(self._store, self.id), self.id, self._store.blob, operator))

    def audit(self) -> list[Decision]:
        """Who decided what, why, on what evidence, and what followed."""
        return decisions_in(self.records())

    def _caught_up(self) -> RunProjection:
        self._latest.apply(read_records(self._store, self.id, self._latest.position))
        return self._latest

    def _require(self, operator: str) -> None:
        names = [spec["name"] for spec in self.plan()["operators"]]
        if operator not in names:
            some = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            raise StreamgraphError(f"run {self.id!r} has no operator {operator!r}. It has: {some}.")

    def __repr__(self) -> str:
        return f"<StoredRun {self.id!r}>"
