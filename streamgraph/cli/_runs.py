"""`streamgraph runs`: the runs in a store."""

from typing import TYPE_CHECKING

import click

from streamgraph.cli._options import db_option, json_option, label_option
from streamgraph.cli._text import count, duration, moment, report_json, tell

if TYPE_CHECKING:
    from streamgraph.log import RunInfo

STATUSES = [
    "running",
    "suspended",
    "closing",
    "completed",
    "failed",
    "cancelled",
    "budget_exhausted",
    "blocked",
    "rejected",
    "imported",
]
ROWS = 50


@click.command()
@click.option("--status", type=click.Choice(STATUSES), metavar="STATUS", help=f"One of {', '.join(STATUSES)}.")
@click.option("--owner", metavar="NAME", help="The owner of the run.")
@label_option
@click.option("--archived", is_flag=True, help="List the archived runs instead.")
@click.option("--all", "everything", is_flag=True, help=f"List more than the newest {ROWS}.")
@db_option
@json_option
def runs(
    status: str | None,
    owner: str | None,
    labels: dict[str, str],
    archived: bool,
    everything: bool,
    db: str,
    as_json: bool,
) -> None:
    """List runs, newest first."""
    from streamgraph import projections

    with projections.open_runs(db) as store:
        stored_status = None if status == "suspended" else status
        found = store.runs(status=stored_status, owner=owner, labels=labels, archived=archived)
    found = [info for info in found if status in (None, _status(info))]
    if as_json:
        report_json([{**projections.as_json(info), "suspended": _status(info) == "suspended"} for info in found])
    elif found:
        _draw(found if everything else found[:ROWS])
        if not everything and len(found) > ROWS:
            tell(f"and {count(len(found) - ROWS, 'older run')}: see them with --all")
    else:
        tell("No runs.")


def _status(info: "RunInfo") -> str:
    return "suspended" if info.status in ("running", "closing") and not info.coordinator else info.status


def _draw(infos: "list[RunInfo]") -> None:
    from streamgraph.cli._phrases import listing
    from streamgraph.cli._view import cell, print_out, status_cell, table

    grid = table("run", "graph", "status", "started", "took", "")
    for info in infos:
        labels = (f"{name}={text}" for name, text in info.labels.items())
        grid.add_row(
            cell(info.id),
            cell(info.graph),
            status_cell(_status(info)),
            cell(moment(info.created)),
            cell(duration(info.ended - info.created) if info.ended else ""),
            cell(listing(info.owner and f"owner {info.owner}", *labels, info.parked)),
        )
    print_out(grid)
