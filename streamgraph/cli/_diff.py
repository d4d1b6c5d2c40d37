"""`streamgraph diff`: how two runs differ."""

from typing import TYPE_CHECKING

import click

from streamgraph.cli import _options as options
from streamgraph.cli._text import place, report_json

if TYPE_CHECKING:
    from streamgraph.projections import Diff, Difference, Mention


@click.command()
@click.argument("run")
@click.argument("other")
@options.all_option
@options.db_option
@options.json_option
def diff(run: str, other: str, everything: bool, db: str, as_json: bool) -> None:
    """Compare two runs: the first difference, then plan, values, time and cost."""
    with options.stored_run(db, run) as stored:
        answer = stored.diff(other, limit=None if everything else 10)
    if as_json:
        report_json(answer.as_json())
    else:
        _draw(answer)


def _draw(answer: "Diff") -> None:
    from streamgraph.cli._lines import change_lines, lines, print_sections, record_line, seconds, spent

    sides, first = (answer.left, answer.right), answer.first
    records = zip(sides, (first.left, first.right), strict=True) if first else ()
    same = "did the same." if answer.values_compared else "took the same steps. Values were left out, so may differ."
    print_sections(
        f"{answer.left.run} and {answer.right.run} " + ("differ." if first else same),
        [
            (
                "First difference",
                [f"{side.run}: {record_line(it) if it else 'nothing like it'}" for side, it in records],
            ),
            ("Plan", change_lines(answer.topology)),
            ("Values", lines(answer.values, _value_change)),
            ("Totals", [f"{it.run}: {it.status} in {seconds(it.seconds)}, {spent(it.total)}" for it in sides]),
            (
                "By operator",
                lines(
                    answer.spending, lambda it: f"{it.operator or 'supervisor'}: {spent(it.left)} -> {spent(it.right)}"
                ),
            ),
        ],
    )


def _value_change(difference: "Difference") -> str:
    def outcome(record: "Mention | None") -> str:
        if record is None:
            return "(none)"
        status = record.type.removeprefix("Item").removeprefix("Operator").lower()
        return record.detail[:80] or "null" if status == "completed" else f"({status})"

    either = difference.left or difference.right
    assert either
    return f"{place(either.operator, either.key)}: {outcome(difference.left)} -> {outcome(difference.right)}"
