"""The debugger's read models in words. They are not yet safe to print."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from streamgraph.cli._phrases import listing, spending
from streamgraph.cli._table import Cell, Table
from streamgraph.cli._text import count, duration, one_line, place, value_text
from streamgraph.cli._view import out_width, print_out
from streamgraph.projections import Mention, PlanChanges, Some, Span, Spending, explained

T = TypeVar("T")

LINE_WIDTH = 1000


def seconds(amount: float | None) -> str:
    if amount is None:
        return "?"
    return f"{amount * 1000:.0f}ms" if abs(amount) < 0.9995 else duration(amount)


def record_line(record: Mention, detail: bool = True) -> str:
    words = [
        f"#{record.position}",
        record.type,
        place(record.operator, record.key),
        f"attempt {record.attempt}" if (record.attempt or 1) > 1 else "",
        f"by {record.actor}" if record.actor.kind != "mechanism" else "",
        "(inferred)" if record.inferred else "",
    ]
    return " ".join(filter(None, words)) + (f": {record.detail}" if detail and record.detail else "")


def span_line(span: Span) -> str:
    waited = f"waited {seconds(span.waiting)}" + (f" ({explained(span.waited_for)})" if span.waited_for else "")
    return f"#{span.position} {place(span.operator, span.key)}: " + listing(
        span.attempt and span.attempt > 1 and f"attempt {span.attempt}",
        (span.waited_for or span.waiting >= 0.01) and waited,
        span.attempt and f"ran {seconds(span.running)}",
        span.status,
        span.usage and spending(span.usage),
    )


def spent(line: Spending) -> str:
    time = line.seconds is not None and f"{seconds(line.seconds)} of running"
    return listing(count(line.attempts, "attempt"), time, line.usage and spending(line.usage))


def change_lines(changes: PlanChanges) -> list[str]:
    def shown(value: Any) -> str:
        return "(none)" if value is None else one_line(value_text(value), 80)

    fields = [(f"{name}.{field}", it) for name, changed in changes.changed.items() for field, it in changed.items()]
    return [
        *(f"+ {name}" for name in changes.added),
        *(f"- {name}" for name in changes.removed),
        *(f"~ {name}: {shown(it.before)} -> {shown(it.after)}" for name, it in [*fields, *changes.settings.items()]),
    ]


def lines(things: Some[T], line: Callable[[T], str]) -> list[str]:
    return [*map(line, things.shown), *more(things)]


def more(things: Some[T]) -> list[str]:
    hidden = things.total - len(things.shown)
    return [f"and {hidden:,} more"] if hidden else []


def print_sections(heading: str, sections: Iterable[tuple[str, list[str]]]) -> None:
    """Each section is a label beside its lines. One without lines is left out."""
    sections = [(one_line(label), rows) for label, rows in sections if rows]
    print_out(Text(one_line(heading, LINE_WIDTH) + "\n" * bool(sections), "bold"))
    if not sections:
        return
    console = Console(width=out_width())
    margin = min(max(cell_len(label) for label, _ in sections), console.width // 2)
    grid, room = Table(widest={0: margin}), max(1, console.width - margin - 2)
    for label, rows in sections:
        for row in (one_line(row, LINE_WIDTH) for row in rows):
            for line in [row] if cell_len(row) <= room else Text(row).wrap(console, room, overflow="fold"):
                grid.add_row(Cell(label, "cyan"), str(line))
                label = ""
    print_out(grid)
