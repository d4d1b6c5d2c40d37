"""`streamgraph copy`: copy runs from one store to another, whichever databases keep them.

A run arrives in one commit, so a copy that is cut short leaves no part of a run for a worker to adopt.
"""

from collections.abc import Iterable
from itertools import zip_longest
from typing import TYPE_CHECKING

import click

from streamgraph.cli import _options as options
from streamgraph.cli._exits import Exit
from streamgraph.cli._text import count, one_line, report, report_json, tell

if TYPE_CHECKING:
    from streamgraph.contract import Kind
    from streamgraph.log import Store


@click.command()
@click.argument("runs", nargs=-1)
@click.option("--to", required=True, envvar="STREAMGRAPH_TO", metavar="PATH_OR_URL", help="The store to copy to.")
@click.option("--unfinished", is_flag=True, help="Copy suspended runs too. Resume each in only one of the stores.")
@options.kinds_option
@options.db_option
@options.json_option
def copy(runs: tuple[str, ...], to: str, unfinished: bool, kinds: str | None, db: str, as_json: bool) -> None:
    """Copy runs to another store, and check them by replay.

    Without RUNS it copies all. It changes nothing in --db. Runs that are there already are only checked.
    """
    from streamgraph.cli._code import Code
    from streamgraph.log import open_store
    from streamgraph.vocabulary.errors import StoreAway, StreamgraphError

    own = Code(kinds).kinds()
    copied, present, refused = list[str](), list[str](), {}
    with open_store(db) as source:
        ids = [
            info.id for info in (map(source.info, dict.fromkeys(runs)) if runs else source.runs(archived=None)[::-1])
        ]
        with open_store(to, write=True) as target:
            for run in ids:
                try:
                    (copied if _copy(source, target, run, own, unfinished) else present).append(run)
                except StoreAway:
                    raise
                except StreamgraphError as error:
                    refused[run] = str(error)
                    tell(one_line(f"Run {run} was not copied: {error}", 2000))
    if as_json:
        report_json({"copied": copied, "present": present, "refused": refused})
    else:
        report(f"Copied {count(len(copied), 'run')}; {len(present)} there already, {len(refused)} not copied.")
    if refused:
        raise SystemExit(Exit.FAILED)


def _copy(source: "Store", target: "Store", run: str, kinds: Iterable[type["Kind"]], unfinished: bool) -> bool:
    """Return whether the run is new to the target."""
    from streamgraph.log import Append
    from streamgraph.replay import payloads_of, replay
    from streamgraph.vocabulary.errors import StreamgraphError

    info = source.info(run)
    if info.coordinator:
        raise StreamgraphError("a live process holds it. Let it end, or stop that process.")
    if info.ended is None and not (info.imported or unfinished):
        raise StreamgraphError("it has not ended, and could then go on in both stores. Allow that with --unfinished.")
    if not info.imported:  # An import has no inputs to replay.
        replay(source, run, kinds)
    appends, known = [], set[bytes]()
    for frame in source.frames(run):
        parts = filter(None, (frame.inputs, frame.records))
        payloads = dict(each for part in parts for each in payloads_of(part, source.blob, known))
        appends.append(Append(run, 1, frame, payloads))
    appends[0].create = info
    is_new = not target.commit(appends)
    try:
        if any(ours != theirs for ours, theirs in zip_longest((it.frame for it in appends), target.frames(run))):
            raise StreamgraphError("the other store has a different run with this id, or has gone on with it.")
        for digest in known:
            target.blob(digest)
        if not info.imported:
            replay(target, run, kinds)
    finally:
        if is_new and info.ended is None:  # Only now, or a worker could go on with it while it is compared.
            target.release(run, 1, info.parked)
    return is_new
