"""Forking: a new run that has its parent's history up to a point, then changes, and reuses all that they leave alone.

The parent is only read. Its facts go through a new kernel, which must decide as the old one did; where it does not,
the fork leaves from the last point at which it did.
"""

import logging
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from streamgraph.contract import Kind
from streamgraph.kernel import Kernel, Node, Verdicts
from streamgraph.log import Append, Frame, RunInfo, Store
from streamgraph.projections import read_records
from streamgraph.replay._changes import Changes, controls_for, note_authored, runs_anyway
from streamgraph.replay._family import done_elsewhere, labels_of_fork
from streamgraph.replay._payloads import payloads_of
from streamgraph.replay._rebuild import first_topology, started_with
from streamgraph.values import encode, storable, stow
from streamgraph.vocabulary import controls as c
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.errors import StreamgraphError
from streamgraph.vocabulary.grants import Grants
from streamgraph.vocabulary.records import Record, decode_records, encode_records

logger = logging.getLogger("streamgraph")


class Prospect(msgspec.Struct):
    """What an operator that is unfinished in a fork has ahead of it."""

    operator: str
    runs: list[str | None]  # The keys of the work that is ready; None for a single-valued operator's.
    held: list[str | None]  # Of work that waits for a user.
    reused: int  # Results that it keeps.
    waits: bool  # It has inputs still to come, for which it runs unless they are the same as before.


class _Overshot(Exception):
    """The last fact must not be inherited: it made the kernel differ from the log, or close the run."""

    def __init__(self, agreed: int, *, diverged: bool) -> None:
        self.agreed, self.diverged = agreed, diverged


class Fork:
    """A fork that is worked out and not yet stored."""

    def __init__(
        self, store: Store, parent: str, at: int | None, kinds: Mapping[str, type[Kind]], grants: Grants, now: float
    ) -> None:
        self._store, self._kinds, self._grants = store, kinds, grants
        self.parent = store.info(parent)
        if at is not None and (
            type(at) is not int or not 0 < at < 2**62 or not any(read_records(store, parent, at - 1))
        ):
            raise StreamgraphError(f"run {parent!r} has no position {at!r} to fork from")
        self._changes = Changes()
        try:
            self._inherit(at)
        except _Overshot as overshot:
            if not overshot.agreed:
                raise StreamgraphError(f"run {parent!r} differs from its start under today's kinds") from None
            if overshot.diverged:
                logger.warning(
                    "run %r diverges after position %d, so the fork leaves from there", parent, overshot.agreed
                )
            self._inherit(overshot.agreed)
        self.position = self._kernel.position
        self._now = max(now, self._kernel.now)

    def change(self, changes: Changes) -> None:
        kernel, grants = self._kernel, self._grants
        self._changes = changes
        controls = controls_for(kernel, self._authored, changes)
        altered = any(not isinstance(control, c.SetBudget | c.RetryOperator) for control in controls)
        effects = [] if changes.repeat_effects else done_elsewhere(self._store, self.parent, kernel, altered)
        pause = self._now - kernel.now
        forked = facts.Forked(self.parent.id, pause, grants.agents, grants.pools, effects, changes.repeat_effects)
        kernel.apply(kernel.now, replace(forked, actor=changes.actor, reason=storable(changes.reason)))
        for control in controls:
            if not runs_anyway(kernel, control):
                self._control(control)
        kernel.apply(self._now, facts.Suspended("it has been forked, and not yet resumed"))
        self._seal()

    def prospects(self) -> list[Prospect]:
        return [_prospect(node) for node in self._kernel.nodes.values() if not node.end]

    def store(self, store: Store, id: str) -> None:
        """Create the run, suspended."""
        parent = self.parent
        for node in self._kernel.nodes.values() if self._changes.resuming else ():
            if not node.end and (missing := set(node.spec.agents) - self._grants.agents.keys()):
                raise StreamgraphError(
                    f"operator {node.name!r} needs agent {min(missing)!r}, so run {parent.id!r} was not forked. "
                    "Give the graph, or the host's agents."
                )
        info = RunInfo(id=id, graph=parent.graph, owner=parent.owner, labels=labels_of_fork(parent), created=self._now)
        appends = [Append(id, 1, frame) for frame in self._frames]
        appends[0].create, appends[0].blobs = replace(info, source=self._changes.source or parent.source), self._blobs
        if store.commit(appends):
            raise StreamgraphError(f"run {id!r} exists already; give the fork another id")
        store.release(id, 1)

    def _inherit(self, at: int | None) -> None:
        store, run = self._store, self.parent.id
        self._blobs: dict[bytes, bytes] = {}
        self._linked: set[bytes] = set()
        self._frames: list[Frame] = []
        started = started_with(store, run)
        if missing := [name for name in started.kinds if name not in self._kinds]:
            raise StreamgraphError(f"run {run!r} uses the kind {missing[0]!r}; pass it to the host to fork the run")
        verdicts = Verdicts(self._fetch, self._blobs)
        self._kernel = kernel = Kernel(first_topology(started, self._kinds, store.blob), verdicts)
        # The plan as its author last gave it, without what the run's own revisions did.
        self._authored = {name: each.spec.as_data() for name, each in kernel.topology.operators.items()}
        self._authored[""] = {"output": kernel.topology.output}
        started = replace(started, kinds={name: self._kinds[name].version for name in started.kinds})
        for frame in store.frames(run):
            recorded = decode_records(frame.records)
            closing = next((record.position for record in recorded if record.type == "RunClosing"), None)
            for now, fact in facts.decode_inputs(frame.inputs).facts:
                if isinstance(fact, facts.Started):
                    fact = replace(started, held=started.held or bool(closing))
                elif closing and not kernel.holding:
                    kernel.apply(kernel.now, facts.Held())
                if closing and _ends_run(fact, recorded):
                    return
                self._give_again(now, fact, recorded, closing)
                if isinstance(fact, facts.Controlled) and fact.key.startswith("fork:"):
                    note_authored(self._authored, fact.controls[0])
                if kernel.position >= min(at or 2**62, closing - 1 if closing else 2**62):
                    return
            self._seal()

    def _give_again(self, now: float, fact: facts.Fact, recorded: list[Record], closing: int | None) -> None:
        kernel = self._kernel
        agreed, count = kernel.position, len(kernel.records)
        try:
            kernel.apply(now, fact)
        except StreamgraphError:
            raise
        except Exception as error:
            raise _Overshot(agreed, diverged=True) from error
        if kernel.conclusion:  # A resume lifts the hold, and there was nothing left to do.
            raise _Overshot(agreed, diverged=False)
        ours = [record for record in kernel.records[count:] if record.position < (closing or 2**62)]
        if encode_records(ours) != encode_records(recorded[count : count + len(ours)]):
            raise _Overshot(agreed, diverged=True)

    def _control(self, control: c.Control) -> None:
        kernel, data = self._kernel, control.as_data()
        if "value" in data:
            data["value"] = stow(encode(data["value"]), self._blobs)
        key = f"fork:{kernel.position}"
        kernel.apply(self._now, facts.Controlled(key, self._changes.actor, [data]))
        if not (receipt := kernel.receipts[key]).applied:
            raise StreamgraphError(f"run {self.parent.id!r} cannot be forked with {control.type}: {receipt.reason}")

    def _fetch(self, digest: bytes) -> bytes:
        return self._blobs.get(digest) or self._store.blob(digest)

    def _seal(self) -> None:
        kernel = self._kernel
        step = kernel.take()
        inputs = facts.encode_inputs(step.inputs)
        self._blobs.update(list(payloads_of(inputs, self._fetch, self._linked)))
        count = len(step.records)
        self._frames.append(Frame(kernel.position - count + 1, count, inputs, encode_records(step.records)))


def _ends_run(fact: facts.Fact, recorded: list[Record]) -> bool:
    """Whether this is the stop or finish that closed the parent, which a fork leaves out."""
    if not isinstance(fact, facts.Controlled) or fact.problem or fact.controls[-1]["type"] not in ("stop", "finish"):
        return False
    return any(each.type == "ControlApplied" and (each.data or {})["key"] == fact.key for each in recorded)


def _prospect(node: Node) -> Prospect:
    def keys(*states: str) -> list[str | None]:
        return [work.key.text or None for work in node.works.values() if work.state in states]

    reused = node.counts.get("completed", 0)
    return Prospect(node.name, keys("queued", "backoff"), keys("asking", "unknown"), reused, node.open_inputs > 0)
