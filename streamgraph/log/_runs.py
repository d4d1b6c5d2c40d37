"""The table of runs: finding, listing and updating their rows."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple

import msgspec

from streamgraph.log._contract import RunInfo
from streamgraph.log._database import Database
from streamgraph.log._format import RUN, columns_of
from streamgraph.vocabulary.errors import RunNotFound


class Row(NamedTuple):
    number: int
    info: RunInfo
    cell: bytes


class Runs:
    def __init__(self, db: Database, *, suggest: bool) -> None:
        self._db = db
        self._suggest = suggest

    def find(self, run: str, *, to_change: bool = False) -> Row:
        lock = self._db.for_update if to_change else ""
        for number, cell in self._db.rows(f"SELECT number, cell FROM runs WHERE id = ?{lock}", run):
            info = RUN.unseal(cell)
            if info is None or info.id != run or not (isinstance(number, int) and 0 <= number < 2**31 - 1):
                raise self._db.damaged(f"the description of run {run!r} does not match its checksum")
            return Row(number, info, cell)
        if not self._suggest:
            raise RunNotFound(_NoSuchRun(self._db.name, run, []))
        nearby = self._db.rows(
            "SELECT * FROM (SELECT id FROM runs WHERE id < ?1 ORDER BY id DESC LIMIT 3) AS earlier UNION ALL"
            " SELECT * FROM (SELECT id FROM runs WHERE id > ?1 ORDER BY id LIMIT 3) AS later UNION ALL"
            " SELECT * FROM (SELECT id FROM runs ORDER BY number DESC LIMIT 20) AS newest",
            run,
        )
        raise RunNotFound(_NoSuchRun(self._db.name, run, [name for (name,) in nearby]))

    def update(self, row: Row) -> None:
        new = columns_of(row.info)
        self._db.rows(
            "UPDATE runs SET status = ?, holder = ?, archived = ?, cell = ? WHERE number = ?",
            *(new.status, new.holder, new.archived, new.cell, row.number),
        )

    def delete(self, row: Row) -> None:
        self._db.rows("DELETE FROM runs WHERE number = ?", row.number)
        for label in row.info.labels.items():
            self._db.rows("DELETE FROM labels WHERE name = ? AND value = ? AND run = ?", *label, row.number)

    def matching(self, columns: Mapping[str, object], labels: Mapping[str, str], limit: int | None) -> list[RunInfo]:
        wanted = {column: value for column, value in columns.items() if value is not None}
        tests = [f"{column} = ?" for column in wanted]
        tests += ["number IN (SELECT run FROM labels WHERE name = ? AND value = ?)"] * len(labels)
        rows = self._db.rows(
            f"SELECT id, cell FROM runs WHERE {' AND '.join(tests) or 'TRUE'}"
            " ORDER BY created DESC, number DESC LIMIT ?",
            *wanted.values(),
            *(part for label in labels.items() for part in label),
            1 << 62 if limit is None else min(max(limit, 0), 1 << 62),
        )
        # One bad row must neither hide the others nor go unseen.
        return [RUN.unseal(cell) or RunInfo(id=_text(run), graph="", status="damaged", created=0) for run, cell in rows]

    def unheld(self, graphs: Collection[str], live: Collection[str]) -> list[RunInfo]:
        """Seek the gaps between the live hosts' ids in the index, so that their runs cost nothing to pass over."""
        if not graphs:
            return []
        gaps = list(pairwise(["", *sorted(live), "~"]))
        rows = self._db.rows(
            f"WITH gaps (low, high) AS (VALUES {', '.join(['(?, ?)'] * len(gaps))})"
            " SELECT cell FROM gaps CROSS JOIN runs"
            f" WHERE graph IN ({', '.join('?' * len(graphs))}) AND holder > low AND holder < high",
            *(host for gap in gaps for host in gap),
            *graphs,
        )
        return [info for (cell,) in rows if (info := RUN.unseal(cell))]

    def is_searchable(self, run: str) -> bool:
        """Tell whether the columns and labels that searches use, which have no checksum, agree with the run's cell."""
        number, info, _ = self.find(run)
        columns = columns_of(info)._asdict()
        del columns["cell"]
        tests = " AND ".join(f"{name} IS NULL" if it is None else f"{name} = ?" for name, it in columns.items())
        values = [it for it in columns.values() if it is not None]
        return bool(self._db.rows(f"SELECT 1 FROM runs WHERE number = ? AND {tests}", number, *values)) and all(
            self._db.rows("SELECT 1 FROM labels WHERE name = ? AND value = ? AND run = ?", *label, number)
            for label in info.labels.items()
        )


def _text(column: object) -> str:
    return column.decode(errors="replace") if isinstance(column, bytes) else str(column or "")


class _NoSuchRun(msgspec.Struct):
    """A message that ranks its suggestions only when shown: every start of a new run looks for an id in vain."""

    store: str
    run: str
    nearby: list[object]

    def __str__(self) -> str:
        close = " or ".join(map(repr, get_close_matches(self.run, set(map(_text, self.nearby)))))
        advice = f"Did you mean {close}?" if close else "`streamgraph runs` lists the runs that it has."
        return f"the store {self.store} has no run {self.run!r}. {advice}"

    def __repr__(self) -> str:
        return repr(str(self))
