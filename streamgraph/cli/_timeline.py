"""`streamgraph timeline`: where the time went."""

from typing import TYPE_CHECKING

import click

from streamgraph.cli import _options as options
from streamgraph.cli._text import report, report_json

if TYPE_CHECKING:
    from rich.text import Text

    from streamgraph.projections import Timeline, Track

ROWS = 30
BAR = 36


@click.command()
@click.argument("run")
@click.argument("operator", required=False)
@options.at_option
@options.all_option
@options.db_option
@options.json_option
def timeline(run: str, operator: str | None, at: int | None, everything: bool, db: str, as_json: bool) -> None:
    """Show when each operator waited and ran, and the critical path."""
    with options.stored_run(db, run) as stored:
        answer = stored.timeline(operator, at=at, limit=None if everything else ROWS)
    if as_json:
        report_json(answer.as_json())
    elif answer.seconds is None:
        report("This recording has no times.")
    else:
        _draw(answer)


def _draw(answer: "Timeline") -> None:
    from streamgraph.cli._lines import lines, more, print_sections, seconds, span_line
    from streamgraph.cli._view import cell, print_out, table
    from streamgraph.projections import explained

    grid = table("", "operator", f"0{seconds(answer.seconds):>{BAR - 1}}", "running", "waiting", "")
    grid.columns[1].max_width = 24
    for track in answer.tracks.shown:
        times = seconds(track.running_seconds), seconds(track.waiting_seconds), explained(track.waited_for or "")
        grid.add_row(
            cell("*" * (track.critical_seconds > 0), "red"),
            cell(track.operator),
            _bar(track, answer),
            *map(cell, times),
        )
    print_out(grid)
    if answer.suspensions:
        report(f"The bars leave out {seconds(sum(end - start for start, end in answer.suspensions))} of suspension.")
    report(
        "\n".join(
            [*more(answer.tracks), "█ running  ░ waiting  * on the critical path. Times are sums over attempts.\n\n"]
        )
    )
    split = f"{seconds(answer.critical_running_seconds)} running, {seconds(answer.critical_waiting_seconds)} waiting"
    print_sections(
        f"The critical path is {split}.",
        [("Path", lines(answer.critical_path, span_line)), ("Attempts", lines(answer.spans, span_line))],
    )


def _bar(track: "Track", answer: "Timeline") -> "Text":
    from rich.text import Text

    from streamgraph.projections import elapsed

    cells, scale = [" "] * BAR, BAR / (answer.seconds or 1)
    for mark, stretches in (("░", track.waiting), ("█", track.running)):
        for stretch in stretches:
            start, end = (max(0, round(elapsed(time, answer.started, answer.suspensions) * scale)) for time in stretch)
            if mark == "█":  # However short, it shows.
                start = min(start, BAR - 1)
                end = max(end, start + 1)
            cells[start:end] = mark * (end - start)
    return Text("".join(cells[:BAR]), "red" if track.critical_seconds else "cyan")
