"""A run's records up to one position, held in memory, with the views of them that several questions need.

Links between records are their recorded causes, plus three that the format itself defines: a later attempt follows the
end of the one before, an operator's work follows the start of its generation, and the end of a many-valued operator
stands for its items.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import msgspec

from streamgraph.projections._excerpt import text_of
from streamgraph.projections._fold import Decode, RunProjection
from streamgraph.projections._operator import time_of
from streamgraph.projections._records import RecordView
from streamgraph.projections._results import ITEM_STATUS, TERMINAL_STATUS
from streamgraph.projections._snapshot import IMPORTED, Snapshot
from streamgraph.projections._spans import Span, spans_in
from streamgraph.values import Fetch, plain
from streamgraph.vocabulary.errors import StreamgraphError
from streamgraph.vocabulary.outcomes import Actor
from streamgraph.vocabulary.records import Record

DETAIL_CHARACTERS = 200


class Mention(msgspec.Struct, kw_only=True):
    """A record in brief."""

    position: int
    time: float | None
    type: str
    operator: str | None
    key: str | None
    attempt: int | None
    actor: Actor
    detail: str
    """The start of its error, value or data."""
    inferred: bool
    """An importer worked out its links, which the recording does not state."""


def mention(record: RecordView) -> Mention:
    data, text = record.data, record.excerpt(DETAIL_CHARACTERS + 1).text
    if record.type == "UsageReported":
        text = text_of(dict(msgspec.to_builtins(record.usage or {})) | data or "")
    elif record.type in ("ToolCalled", "ToolReturned") and "tool" in data:
        outcome = " failed" if record.status == "failed" else ""
        text = f"{data['tool']}{outcome}" + ("" if text == text_of(data)[: DETAIL_CHARACTERS + 1] else f" {text}")
    elif text in ("null", "{}") and not record.payload:
        text = ""
    return Mention(
        position=record.position,
        time=data.get("time", record.time),
        type=record.type,
        operator=record.operator,
        key=record.key,
        attempt=record.attempt,
        actor=record.actor,
        detail=brief(text),
        inferred=bool(data.get("inferred")),
    )


def brief(value: Any) -> str:
    text = text_of(value)
    return text if len(text) <= DETAIL_CHARACTERS else text[: DETAIL_CHARACTERS - 3] + "..."


def label(operator: str | None, key: str | None) -> str:
    return f"{operator}[{key}]" if key else operator or "the run"


def bare_tool(tool: str) -> str:
    """For an export without payloads. Some agents give a title for a name, which may hold a command or a path."""
    return tool if re.fullmatch(r"[\w-]+", tool) else "tool"


def require_operator(run: str, operator: str, names: list[str]) -> None:
    if operator not in names:
        listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        raise StreamgraphError(f"run {run!r} has no operator {operator!r}. It has: {listed}.")


class History:
    def __init__(self, run_id: str, fetch: Fetch, records: Sequence[Record], decode: Decode = plain) -> None:
        self.run_id = run_id
        self.fetch = fetch
        self.records = records
        self._decode = decode

    def __getitem__(self, position: int) -> Record:
        return self.records[position - 1]

    def view(self, record: Record) -> RecordView:
        return RecordView(record, self.run_id, self.fetch)

    def mention(self, record: Record) -> Mention:
        return mention(self.view(record))

    def of_type(self, *types: str) -> list[Record]:
        """In order."""
        return sorted((it for type in types for it in self._by_type.get(type, ())), key=attrgetter("position"))

    def of_operator(self, name: str) -> Sequence[Record]:
        return self._by_operator.get(name, ())

    def spans_of(self, operator: str) -> list[Span]:
        return [span for record in self.of_operator(operator) if (span := self.spans.get(record.position))]

    @property
    def imported(self) -> bool:
        """It is another tool's recording."""
        return IMPORTED in (self.records[0].data or ())

    @property
    def timed(self) -> bool:
        return not self.imported or self.seconds > 0

    @cached_property
    def dated(self) -> Sequence[Record]:
        """The records, those of a recording with their true times or else the nearest that is known."""
        if not self.imported:
            return self.records
        known = next((record.time for record in self.records if record.time), 0.0)
        return [msgspec.structs.replace(it, time=time_of(it) or it.time or known) for it in self.records]

    @cached_property
    def started(self) -> float:
        return min(record.time for record in self.dated) if self.imported else self.records[0].time

    @property
    def seconds(self) -> float:
        return self.records[-1].time - self.started

    @property
    def active_seconds(self) -> float:
        return self.seconds - sum(end - start for start, end in self.suspensions)

    @cached_property
    def suspensions(self) -> list[tuple[float, float]]:
        """From when to when nobody had the run: up to each resume, and between a fork's point and its making."""
        stretches, fork = [], None
        for record in self.of_type("RunForked", "RunResumed"):
            if record.type == "RunForked":
                fork = fork or record
            else:
                stretches.append(((fork or self[record.position - 1]).time, record.time))
                fork = None
        return stretches + ([(fork.time, self.records[-1].time)] if fork else [])

    @cached_property
    def projection(self) -> RunProjection:
        projection = RunProjection(self.run_id, self.fetch, self._decode)
        projection.apply(self.records)
        return projection

    @cached_property
    def snapshot(self) -> Snapshot:
        return self.projection.snapshot()

    @cached_property
    def plan(self) -> dict[str, Any]:
        return self.projection.plan()

    @cached_property
    def specs(self) -> dict[str, dict[str, Any]]:
        return {spec["name"]: spec for spec in self.plan["operators"]}

    @cached_property
    def spans(self) -> dict[int, Span]:
        """Every attempt and question, by the position of its first record."""
        return spans_in(self.dated, self.specs, imported=self.imported)

    @cached_property
    def outcomes(self) -> dict[str, dict[str | None, Record]]:
        """By operator, for its latest generation: the end of each item by key, and its own under None."""
        return self._endings[0]

    def sources(self, record: Record) -> Sequence[int]:
        """The positions of what a record was made from."""
        items = self._endings[1].get(record.position)
        return (*record.causes, *items) if items else record.causes

    def trigger(self, record: Record) -> int:
        """The position of the last thing that had to happen before this record could; 0 if none is recorded."""
        if span := self.spans.get(record.position):
            return span.after
        if record.causes and record.causes[0] in self.spans and self[record.causes[0]].operator == record.operator:
            return record.causes[0]
        return max((each for each in self.sources(record) if each < record.position), default=0)

    def reach(self, positions: Iterable[int]) -> set[int]:
        """These records and all that they were made from. What a control cites as evidence is no ingredient."""
        found = set(positions)
        stack, records, items = list(found), self.records, self._endings[1]
        while stack:
            record = records[stack.pop() - 1]
            if record.type != "ControlApplied":
                for source in self.sources(record) if record.position in items else record.causes:
                    if source not in found:
                        found.add(source)
                        stack.append(source)
        return found

    def require(self, operator: str) -> None:
        require_operator(self.run_id, operator, list(self.specs))

    @cached_property
    def _by_type(self) -> dict[str, list[Record]]:
        index: defaultdict[str, list[Record]] = defaultdict(list)
        for record in self.records:
            index[record.type].append(record)
        return index

    @cached_property
    def _by_operator(self) -> dict[str | None, list[Record]]:
        index: defaultdict[str | None, list[Record]] = defaultdict(list)
        for record in self.records:
            index[record.operator].append(record)
        return index

    @cached_property
    def _endings(self) -> tuple[dict[str, dict[str | None, Record]], dict[int, list[int]]]:
        outcomes: dict[str, dict[str | None, Record]] = {}
        items: dict[int, list[int]] = {}
        for record in self.of_type(*ITEM_STATUS, *TERMINAL_STATUS, "GenerationStarted"):
            name = record.operator or ""
            if record.type == "GenerationStarted":
                outcomes.pop(name, None)
                continue
            own = outcomes.setdefault(name, {})
            if own and record.type in TERMINAL_STATUS:
                items[record.position] = [each.position for each in own.values()]
            own[record.key] = record
        return outcomes, items
