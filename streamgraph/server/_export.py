"""A run as one HTML file: the page, with the answers that it would have asked a server for.

A list of the log is held once, and the page shows the part of it up to a position. Every other answer is worked out
for each stop of the slider. A small run stops at every position and a large one at fewer, which bounds time and size.
"""

import gzip
import os
from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec

from streamgraph.log import open_store
from streamgraph.projections import Report, Snapshot
from streamgraph.server import _lists
from streamgraph.server._bounds import Window
from streamgraph.server._detail import detail_of
from streamgraph.server._overview import overview_of
from streamgraph.server._page import EXPORTED, document
from streamgraph.server._reader import Reader
from streamgraph.server._usage import usage_of
from streamgraph.vocabulary.errors import StreamgraphError

MAX_STOPS = 100
EFFORT = 400_000  # About how many records may be read for the stops, and again for their operators.
EXPLAINED_OPERATORS = 500  # Each panel may name every other operator.
EXPLAINED_ITEMS = 100
_INTEREST = {"blocked": 1, "completed": 2, "skipped": 3, "pending": 3}
ALL = Window()

Question = tuple[str, int | None, str | None, str | None]  # Its route, position, operator and item.


def export_html(db: str | os.PathLike[str], run: str, path: str | os.PathLike[str]) -> None:
    """Write the inspector for one run, read-only, as a file that opens offline. It holds the run's payloads."""
    target = Path(path)
    # Every stop reads the same payloads, and the file holds them all anyway.
    with open_store(db) as store, Reader(run).through(store, cache(store.blob)) as reader:
        history = reader.history()
        head, operators = len(history.records), len(history.specs)
        count = max(1, min(MAX_STOPS, head, EFFORT // (head + 100 * operators)))
        stops = [head * (index + 1) // count for index in range(count)]
        detailed = stops if count * operators * (head + 100) <= EFFORT else stops[-1:]
        answers = [(question, answer.as_json()) for question, answer in _answers(reader, stops, detailed)]
    packed = gzip.compress(msgspec.json.encode({"run": run, "stops": stops, "answers": answers}), 6, mtime=0)
    try:
        if target.is_file():
            with target.open("rb") as old:
                if old.read(len(EXPORTED)) not in (b"", EXPORTED.encode()):
                    raise StreamgraphError(
                        f"{target} exists and is no export, so it was left alone. Give another path."
                    )
        target.write_text(document(b64encode(packed).decode()), "utf-8")
    except OSError as error:
        raise StreamgraphError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None


def _answers(run: Reader, stops: list[int], detailed: list[int]) -> Iterator[tuple[Question, Report | Snapshot]]:
    head, info = stops[-1], run.info()
    for at in stops:
        history = run.history(at)
        yield ("snapshot", at, None, None), overview_of(history.snapshot, info, head, ALL)
        yield ("why", at, None, None), run.why(at=at)
        yield ("timeline", at, None, None), run.timeline(at=at, limit=_lists.TRACKS)
        yield ("usage", at, None, None), usage_of(history, run.cost(at=at))
        operators = sorted(history.snapshot.operators.values(), key=lambda it: _INTEREST.get(it.status, 0))
        for name in [it.name for it in operators[:EXPLAINED_OPERATORS]] if at in detailed else ():
            yield ("operator", at, name, None), detail_of(run, name, None, at)
            yield ("items", at, name, None), _lists.items(history, ALL, name)
    ends = [
        end for own in history.outcomes.values() for end in own.values() if end.key and end.operator in history.specs
    ]
    for end in sorted(ends, key=lambda end: end.status == "completed")[:EXPLAINED_ITEMS]:
        yield ("operator", head, end.operator, end.key), detail_of(run, end.operator or "", end.key, head)
    yield ("records", None, None, None), _lists.records(history, ALL, whole=True)
    yield ("history", None, None, None), _lists.turning_points(history, ALL)
    yield ("audit", None, None, None), _lists.audit(history, ALL)
    yield ("revisions", None, None, None), _lists.revisions(run.revisions(at=head), ALL)
