"""Rebuilding a run's kernel from its log, and checking on the way that it decides as it did then."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import takewhile, zip_longest

import msgspec

from streamgraph.admission import Topology, admit, parse_plan
from streamgraph.contract import Kind
from streamgraph.kernel import Kernel, Verdicts
from streamgraph.log import Frame, Store
from streamgraph.operators import KINDS
from streamgraph.values import Fetch, decoder, plain
from streamgraph.vocabulary.errors import ReplayDiverged, RunImported, StoreError, StreamgraphError
from streamgraph.vocabulary.facts import Started, decode_inputs
from streamgraph.vocabulary.grants import Grants
from streamgraph.vocabulary.records import Record, decode_records, encode_records

_ADVICE = "It can still be read. To resume it, use the operator kinds that it was recorded with."


class RecordsDiffer(ReplayDiverged):
    """The first record that came out differently, in both versions. One is None if that side has no more."""

    def __init__(self, run: str, recorded: Record | None, replayed: Record | None) -> None:
        self.recorded, self.replayed = recorded, replayed
        self.position = max(each.position for each in (recorded, replayed) if each)
        super().__init__(
            f"run {run!r} diverges at position {self.position}.\n"
            f"  recorded: {_describe(recorded)}\n  replayed: {_describe(replayed)}\n{_ADVICE}"
        )


def kinds_with(own: Iterable[type[Kind]]) -> dict[str, type[Kind]]:
    """The built-in kinds and a user's own, by name."""
    return KINDS | {kind.name: kind for kind in own}


def replay(store: Store, run: str, kinds: Iterable[type[Kind]] = ()) -> int:
    """Check that a run's inputs still give its records, and say how many there are. Raises `ReplayDiverged`."""
    return rebuild(store, run, kinds_with(kinds), Verdicts(store.blob, {})).position


def started_with(store: Store, run: str) -> Started:
    if not (inputs := next(store.frames(run)).inputs):
        if store.info(run).imported:
            raise RunImported(run)
        raise StreamgraphError(f"run {run!r} was exported without its payloads, so it can only be read")
    _, fact = decode_inputs(inputs).facts[0]
    assert isinstance(fact, Started)
    return fact


def rebuild(store: Store, run: str, kinds: Mapping[str, type[Kind]], verdicts: Verdicts) -> Kernel:
    """The kernel as it stood after the run's last commit, ready to go on live."""
    kernel = _fresh(store, run, kinds, verdicts)
    for frame in store.frames(run):
        _step(kernel, run, frame)
    verdicts.play_back(None)
    return kernel


def kernel_at(store: Store, run: str, kinds: Mapping[str, type[Kind]], position: int) -> Kernel:
    """The kernel just after the fact that gave the record at this position."""
    kernel = _fresh(store, run, kinds, Verdicts(store.blob, {}))
    for frame in store.frames(run):
        if frame.first + frame.count > position:
            inputs = decode_inputs(frame.inputs)
            kernel.verdicts.play_back(inputs.verdicts)
            for now, fact in takewhile(lambda _: kernel.position < position, inputs.facts):
                kernel.apply(now, fact)
            break
        _step(kernel, run, frame)
    return kernel


def _fresh(store: Store, run: str, kinds: Mapping[str, type[Kind]], verdicts: Verdicts) -> Kernel:
    started = started_with(store, run)
    for name, version in started.kinds.items():
        if name not in kinds or kinds[name].version != version:
            found = f"version {kinds[name].version}" if name in kinds else "no such kind"
            raise ReplayDiverged(
                f"run {run!r} uses version {version} of kind {name!r}, but there is {found}. {_ADVICE}"
            )
    return Kernel(first_topology(started, kinds, store.blob), verdicts)


def first_topology(started: Started, kinds: Mapping[str, type[Kind]], fetch: Fetch) -> Topology:
    shared = _slot(started.plan, started.grants, tuple(kinds.values()))
    if not shared:
        plan, grants = parse_plan(plain(started.plan, fetch)), decoder(Grants)(started.grants, fetch)
        shared.append(admit(plan, grants, kinds, check=False))
    return shared[0]


@lru_cache(maxsize=8)
def _slot(plan: bytes, grants: bytes, kinds: tuple[type[Kind], ...]) -> list[Topology]:
    """Ten thousand adopted runs of one plan share one topology, as they did when they started."""
    return []


def _step(kernel: Kernel, run: str, frame: Frame) -> None:
    inputs = decode_inputs(frame.inputs)
    kernel.verdicts.play_back(inputs.verdicts)
    try:
        for now, fact in inputs.facts:
            kernel.apply(now, fact)
    except StoreError:
        raise
    except Exception as error:
        # Usually the fault only follows from an earlier difference, which says more.
        _compare(run, kernel.records, decode_records(frame.records)[: len(kernel.records)])
        problem = f"{type(error).__name__}: {error}"
        raise ReplayDiverged(f"run {run!r} diverges after position {kernel.position}: {problem}. {_ADVICE}") from error
    records = kernel.take().records
    kernel.verdicts.blobs.clear()
    kernel.demands.clear()
    if encode_records(records) != frame.records:
        _compare(run, records, decode_records(frame.records))


def _compare(run: str, rebuilt: list[Record], recorded: list[Record]) -> None:
    for ours, theirs in zip_longest(decode_records(encode_records(rebuilt)), recorded):
        if ours != theirs:
            raise RecordsDiffer(run, theirs, ours)


def _describe(record: Record | None) -> str:
    if record is None:
        return "nothing"
    fields = msgspec.structs.asdict(record)
    shown = (f"{name}={it!r:.200}" for name, it in fields.items() if it and name not in ("position", "time", "type"))
    return " ".join([record.type, *shown])
