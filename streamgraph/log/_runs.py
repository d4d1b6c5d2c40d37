"""The table of runs: finding, listing and updating their rows."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple

import msgspec

from streamgraph.log._contract import RunInfo
from streamgraph.log._database import Database
from streamgraph.log._format import RUN
from streamgraph.vocabulary.errors import RunNotFound

# The `holder` column has a host's id, this for a run that nobody holds, or NULL once the run has ended.
_NOBODY = "-"


class Row(NamedTuple):
    number: int
    info: RunInfo


class Runs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, run: str) -> Row:
        for number, cell in self._db.rows("SELECT number, cell FROM runs WHERE id = ?", run):
            info = RUN.unseal(cell)
            if info is None or info.id != run or not isinstance(number, int):
                raise self._db.damaged(f"the description of run {run!r} does not match its checksum")
            return Row(number, info)
        nearby = self._db.rows(
            "SELECT CAST(id AS BLOB) FROM ("
            " SELECT * FROM (SELECT id FROM runs WHERE id < ?1 ORDER BY id DESC LIMIT 3) UNION ALL"
            " SELECT * FROM (SELECT id FROM runs WHERE id > ?1 ORDER BY id LIMIT 3) UNION ALL"
            " SELECT * FROM (SELECT id FROM runs ORDER BY number DESC LIMIT 20))",
            run,
        )
        raise RunNotFound(_NoSuchRun(str(self._db.path), run, [name for (name,) in nearby]))

    def insert(self, info: RunInfo) -> int | None:
        """Return the new run's number, or `None` if its id is taken."""
        inserted = self._db.sql.execute(
            "INSERT OR IGNORE INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
            (info.id, info.graph, info.owner, info.created, *_mutable_columns(info)),
        )
        if not inserted.rowcount:
            return None
        for label in info.labels.items():
            self._db.sql.execute("INSERT INTO labels VALUES (?, ?, ?)", (*label, inserted.lastrowid))
        return inserted.lastrowid

    def update(self, row: Row) -> None:
        self._db.sql.execute(
            "UPDATE runs SET status = ?, holder = ?, archived = ?, cell = ? WHERE number = ?",
            (*_mutable_columns(row.info), row.number),
        )

    def delete(self, row: Row) -> None:
        self._db.sql.execute("DELETE FROM runs WHERE number = ?", (row.number,))
        for label in row.info.labels.items():
            self._db.sql.execute("DELETE FROM labels WHERE name = ? AND value = ? AND run = ?", (*label, row.number))

    def matching(self, columns: Mapping[str, object], labels: Mapping[str, str], limit: int | None) -> list[RunInfo]:
        wanted = {column: value for column, value in columns.items() if value is not None}
        tests = [f"{column} = ?" for column in wanted]
        tests += ["number IN (SELECT run FROM labels WHERE name = ? AND value = ?)"] * len(labels)
        rows = self._db.rows(
            f"SELECT CAST(id AS BLOB), cell FROM runs WHERE {' AND '.join(tests) or 1}"
            " ORDER BY created DESC, number DESC LIMIT ?",
            *wanted.values(),
            *(part for label in labels.items() for part in label),
            -1 if limit is None else min(max(limit, 0), 1 << 62),
        )
        # One bad row must neither hide the others nor go unseen.
        return [RUN.unseal(cell) or RunInfo(id=_text(run), graph="", status="damaged", created=0) for run, cell in rows]

    def unheld(self, graphs: Collection[str], live: Collection[str]) -> list[RunInfo]:
        """Seek the gaps between the live hosts' ids in the index, so that their runs cost nothing to pass over."""
        return [
            info
            for graph in set(graphs)
            for gap in pairwise(["", *sorted(live), "~"])
            for (cell,) in self._db.rows(
                "SELECT cell FROM runs WHERE graph = ? AND holder > ? AND holder < ?", graph, *gap
            )
            if (info := RUN.unseal(cell))
        ]

    def is_searchable(self, run: str) -> bool:
        """Tell whether the columns and labels that searches use, which have no checksum, agree with the run's cell."""
        number, info = self.find(run)
        return bool(
            self._db.rows(
                "SELECT 1 FROM runs WHERE number = ?"
                " AND (graph, owner, created, status, holder, archived) IS (?, ?, ?, ?, ?, ?)",
                *(number, info.graph, info.owner, info.created, info.status, _holder(info), info.archived),
            )
        ) and all(
            self._db.rows("SELECT 1 FROM labels WHERE name = ? AND value = ? AND run = ?", *label, number)
            for label in info.labels.items()
        )


def _mutable_columns(info: RunInfo) -> tuple[object, ...]:
    return info.status, _holder(info), info.archived, RUN.seal(info)


def _holder(info: RunInfo) -> str | None:
    return (info.coordinator or _NOBODY) if info.ended is None else None


def _text(column: bytes | None) -> str:
    return (column or b"").decode(errors="replace")


class _NoSuchRun(msgspec.Struct):
    """A message that ranks its suggestions only when shown: every start of a new run looks for an id in vain."""

    store: str
    run: str
    nearby: list[bytes | None]

    def __str__(self) -> str:
        close = " or ".join(map(repr, get_close_matches(self.run, set(map(_text, self.nearby)))))
        advice = f"Did you mean {close}?" if close else "`streamgraph runs` lists the runs that it has."
        return f"the store {self.store} has no run {self.run!r}. {advice}"

    def __repr__(self) -> str:
        return repr(str(self))
