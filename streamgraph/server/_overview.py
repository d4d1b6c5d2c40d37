"""A run's snapshot cut down to a bounded size, with what the store knows of the run, and what waits for a person.

Its output and its gates' subjects come clipped from the library.
"""

from collections import Counter
from itertools import islice

import msgspec
from msgspec.structs import asdict, replace

from streamgraph.log import RunInfo
from streamgraph.projections import Gate, HeldBudget, Report, Snapshot, UnknownOutcome
from streamgraph.server._bounds import Window, clipped, clipped_fields, read_cursor, write_cursor

ATTEMPTS = 5
QUESTIONS = 50


class Listing(Report, kw_only=True):
    """What is known of a run without reading its log."""

    id: str
    graph: str
    status: str
    suspended: bool
    parked: str | None
    owner: str | None
    labels: dict[str, str]
    created: float
    ended: float | None
    archived: bool


class Waiting(Report, kw_only=True):
    """What one run needs from a person. Each list holds its first few."""

    run: Listing
    total: int
    gates: list[Gate]
    unknown_outcomes: list[UnknownOutcome]
    held_budgets: list[HeldBudget]


class Work(msgspec.Struct):
    running: int
    waiting: int
    stopping: int
    """Attempts that were told to stop, and have not yet."""


class Overview(Snapshot, kw_only=True):
    """A snapshot with one page of its operators, and the first few of their attempts and of its questions."""

    run: Listing
    """As it is now, whatever the position."""
    head: int
    """The position of the latest record."""
    work: dict[str, Work]
    """The attempts of each operator that has any under way."""
    replacing: list[str]
    """The operators whose earlier results were discarded, and that have no new one yet."""
    questions: int
    """How many things wait for a person."""
    next: str | None
    """The cursor of the next page of operators."""


def listing_of(info: RunInfo) -> Listing:
    fields = {name: value for name, value in asdict(info).items() if name in Listing.__struct_fields__}
    return Listing(**fields, suspended=not (info.ended or info.coordinator or info.imported))


def questions_in(snapshot: Snapshot) -> int:
    return len(snapshot.gates) + len(snapshot.unknown_outcomes) + len(snapshot.held_budgets)


def waiting_in(snapshot: Snapshot, info: RunInfo) -> Waiting:
    return Waiting(
        run=listing_of(info),
        total=questions_in(snapshot),
        gates=snapshot.gates[:QUESTIONS],
        unknown_outcomes=snapshot.unknown_outcomes[:QUESTIONS],
        held_budgets=snapshot.held_budgets[:QUESTIONS],
    )


def overview_of(snapshot: Snapshot, info: RunInfo, head: int, window: Window) -> Overview:
    skipped = 0 if window.cursor is None else min(max(read_cursor(window.cursor, int), 0), len(snapshot.operators))
    operators = list(islice(snapshot.operators.values(), skipped, None))[: window.limit]
    seen, waiting, report = skipped + len(operators), waiting_in(snapshot, info), snapshot.partial_report
    counts = {it.name: Counter(attempt.status for attempt in it.running) for it in operators if it.running}
    bounded = replace(
        snapshot,
        operators={it.name: replace(it, running=it.running[:ATTEMPTS]) for it in operators},
        gates=waiting.gates,
        unknown_outcomes=waiting.unknown_outcomes,
        held_budgets=waiting.held_budgets,
        partial_report=report and replace(report, value=clipped(report.value)),
        controls=[replace(it, controls=list(map(clipped_fields, it.controls[:10]))) for it in snapshot.controls],
    )
    return Overview(
        **asdict(bounded),
        run=waiting.run,
        head=head,
        work={name: Work(it["running"], it["waiting"], it["stopping"]) for name, it in counts.items()},
        replacing=[it.name for it in operators if it.generation and it.ended is None],
        questions=waiting.total,
        next=write_cursor(seen) if seen < len(snapshot.operators) else None,
    )
