"""An operator at run time: the handle that its kind holds, and the stream that it gives.

A node keeps all that it has given in its present generation, so that a reader who joins late gets the same stream.
Once it has ended, every call from its kind is ignored: a failure policy can end it in the middle of a hook.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec.structs import replace

from streamgraph.admission import Admitted
from streamgraph.contract import NOTHING, WHOLE, Failure, Item, Key, Kind, Predicate, Ref, list_of
from streamgraph.kernel import _advice, _giving, _releasing, _work
from streamgraph.kernel._flow import Flow
from streamgraph.kernel._lifecycle import PERSON, Work
from streamgraph.kernel._ports import Port, in_order
from streamgraph.kernel._questions import Terms
from streamgraph.values import stow
from streamgraph.vocabulary.outcomes import Actor
from streamgraph.vocabulary.plans import OperatorSpec
from streamgraph.vocabulary.records import Record

if TYPE_CHECKING:
    from streamgraph.kernel._accounts import Account
    from streamgraph.kernel._generations import History
    from streamgraph.kernel._kernel import Kernel

UNSET: Any = None  # Until `__post_init__`.


class Source(msgspec.Struct, eq=False):
    """Anything that an edge can read: an operator, the run's input, or a value put in an input's place."""

    kernel: Kernel
    name: str
    many: bool = False
    readers: dict[Port, None] = {}
    needed: int = 0  # Readers that still listen.
    outputs: dict[str, Item] = {}
    messages: list[Item] = []
    size: int | None = None
    end: Item | None = None

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def backlog(self, port: Port) -> list[tuple[int, Callable[[Any], None], Any]]:
        """What a new reader has missed, each piece with the position at which it happened."""
        events: list[tuple[int, Callable[[Any], None], Any]] = []
        if self.size is not None and port.edge.take == "results":
            events.append((0, port.announce, self.size))
        for item in self.messages if port.edge.take == "messages" else self.outputs.values():
            events.append((item.arrival or item.cause, port.feed, item))
        if self.end:
            events.append((self.end.arrival or self.end.cause, port.close, self.end))
        return events


class Node(Source, kw_only=True):
    # From its definition.
    admitted: Admitted
    spec: OperatorSpec = UNSET
    options: Any = None
    agents: tuple[str, ...] = ()
    agent_count: int = 0
    accounts: tuple[Account, ...] = ()

    # These last across generations.
    flow: Flow = UNSET
    generation: int = 0
    opened_by: int = 0  # The revision or new generation, if any, that is a cause of all its work.
    started: bool = False  # An agent or a person has been put to work.
    excused: bool = False  # A control took away its readers, and with them the run's interest in its failure.
    accepted: set[tuple[str, Failure | None]] | None = None  # The failures that a control has accepted, by key.
    may_echo: bool = False  # The supervisor or a fork defined it, so it may repeat another operator's effect.
    history: History | None = None
    beats: frozenset[tuple[object, ...]] = frozenset()  # The `_arrivals` after which its kind's timer has fired.
    overrides: dict[int, Source] | None = None
    advice: tuple[_advice.Advice, ...] = ()

    # These belong to one generation.
    kind: Kind = UNSET
    inputs: list[Port] = []
    open_inputs: int = 0
    works: dict[str, Work] = {}  # The latest step for each key.
    pending: int = 0
    counts: dict[str, int] = {}
    errors: Sequence[Failure] = ()  # The first few.
    partial: bool = False
    accepting: bool = False
    awaited: bool = False  # It counts towards the kernel's `unsettled`.
    unneeded: bool = False  # It was cancelled for that reason, so it can be revived.
    unwanted: set[str] | None = None  # Keys whose results nobody needs any more.
    timer: int = 0
    fresh: tuple[Item, Record] | None = None  # The result that its kind is being told of.

    def __post_init__(self) -> None:
        self.flow = Flow(self, self.admitted.spec.priority)
        self._define(self.admitted)

    def reset(self, admitted: Admitted) -> None:
        """Begin a new generation."""
        self.generation += 1
        self.end = self.size = self.unwanted = None
        self.outputs, self.messages, self.inputs, self.works, self.counts, self.errors = {}, [], [], {}, {}, ()
        self.pending = self.timer = 0
        self.accepting = self.unneeded = False
        self._define(admitted)

    def _define(self, admitted: Admitted) -> None:
        self.admitted = admitted
        self.spec = admitted.spec
        self.kind = admitted.kind()
        self.options = admitted.options
        self.many = admitted.shape.many
        self.agents = admitted.spec.agents
        self.agent_count = len(self.agents)
        self.open_inputs = len(admitted.inputs)
        self.partial = admitted.on_failure == "partial" or self.accepted is not None
        self.accounts = self.kernel.budgets.accounts_of(admitted)

    def open(self) -> None:
        """Connect to the sources and start the kind. A finalizer waits until the run closes."""
        kernel, spec = self.kernel, self.spec
        if spec.finalizer and not kernel.conclusion:
            return
        if spec.finalizer or not spec.detached:
            self.awaited = True
            kernel.unsettled += 1
        else:
            kernel.has_detached = True
        for index, edge in enumerate(spec.inputs):
            many = self.admitted.inputs[index].many
            if self.overrides and index in self.overrides:
                upstream = self.overrides[index]
                edge = edge.model_copy(update={"take": "items" if many else "results", "branch": None})
            else:
                upstream = kernel.source(edge.source)
            self.inputs.append(port := Port(self, index, edge, upstream, edge.source, many, None if many else 1))
            upstream.readers[port] = None
            upstream.needed += 1
            if upstream.end or upstream.many or upstream.messages:
                for position, action, what in upstream.backlog(port):
                    port.late = True
                    kernel.catch_up(position, action, what)
        self.kind.on_start(self)

    @property
    def in_background(self) -> bool:
        """Whether it is detached, and so is everything that depends on it, and it holds nothing back."""
        found, stack = {self}, [self]
        while stack:
            node = stack.pop()
            if not node.spec.detached or node.flow.pressing:
                return False
            stack += (readers := {port.node: None for port in node.readers if port.live and port.node not in found})
            found.update(readers)
        return True

    @property
    def value(self) -> Ref:
        """Its result as one value."""
        if not self.many or (self.end and self.end.status == "skipped"):
            return self.end.value if self.end else NOTHING
        values = [item.value for item in in_order(self.outputs, self.admitted.shape) if item.status == "completed"]
        return stow(list_of(values), self.kernel.verdicts.blobs)

    def cancel(self, why: str, actor: Actor | None = None) -> None:
        """End as cancelled, and stop the work upstream that nobody else needs."""
        self.abandon(why, actor)
        self.release_inputs()

    def abandon(self, why: str, actor: Actor | None) -> None:
        _giving.conclude(self, Item(WHOLE, "cancelled", error=Failure("cancelled", why, self.name)), actor)

    def publish_message(self, message: Item) -> None:
        self.messages.append(message)
        for port in self.readers:
            if port.edge.take == "messages":
                self.kernel.queue.append((port.feed, message))

    def keep_time(self) -> None:
        """A new generation gets its old inputs all at once, so fire its timer where time did before."""
        if self.generation and self.timer and not self.end and self._arrivals() in self.beats:
            self.set_timer(None)
            self.kind.on_timer(self)

    def retire(self) -> None:
        """Stop listening and waiting, at the end of a generation."""
        kernel = self.kernel
        if self.accepting:
            self.accepted = {(key, item.error) for key, item in self.outputs.items() if item.broken}
        for port in self.inputs:
            port.shut()
        if self.timer:
            kernel.timers.clear(self.timer)
        if self.awaited:
            self.awaited = False
            kernel.unsettled -= 1
        kernel.demands[self] = None

    def causes_of(self, items: Sequence[Item]) -> tuple[int, ...]:
        kernel = self.kernel
        if len(items) != 1:
            return tuple({item.cause: None for item in items if item.cause}) or (kernel.cause,)
        if (cause := items[0].cause or kernel.cause) != kernel.lone_cause[0]:
            kernel.lone_cause = (cause,)
        return kernel.lone_cause

    def _arrivals(self) -> tuple[object, ...]:
        """How many items have come, and the latest values, which tell an old input from a new one."""
        ports = [port for port in self.inputs if port.items]
        return sum(len(it.items) for it in ports), *(next(reversed(it.items.values())).value for it in ports)

    # The operator contract.

    def run(
        self,
        key: Key,
        arguments: Sequence[Ref],
        causes: Sequence[Item],
        *,
        step: int = 0,
        agent: int = 0,
        required: bool = False,
        isolated: bool = False,
    ) -> None:
        if not 0 <= agent < self.agent_count:
            raise ValueError(f"operator {self.name!r} has no agent number {agent}")
        positions = self.causes_of(causes)
        if self.opened_by and self.opened_by not in positions:
            positions += (self.opened_by,)
        work = Work(key, step, agent, tuple(arguments), positions, self.generation, required, isolated)
        _work.declare(self, work)

    def ask(
        self,
        subject: Item,
        *,
        prompt: str | None = None,
        approvers: Sequence[str] = (),
        deadline: float | None = None,
        default: Literal["approve", "reject"] | None = None,
    ) -> None:
        step = self.works[subject.key.text].step + 1 if subject.key.text in self.works else 0
        work = Work(subject.key, step, PERSON, (subject.value,), self.causes_of([subject]), self.generation)
        _work.declare(self, work, Terms("gate", prompt, tuple(approvers), deadline, default))

    def give(self, item: Item, causes: Sequence[Item] = (), **notes: Any) -> None:
        _giving.give(self, item, causes, notes)

    def expect(self, count: int) -> None:
        if not self.end and self.size is None:
            self.size = count
            self.kernel.record("ItemsExpected", self.name, (self.kernel.cause,), data={"count": count})
            self.kernel.queue.extend((port.announce, count) for port in self.readers if port.edge.take == "results")

    def finish(self, *, tolerant: bool = False) -> None:
        _giving.finish(self, tolerant)

    def abort(self, end: Item) -> None:
        if self.many:
            _giving.conclude(self, replace(end, key=WHOLE))
        else:
            self.give(end)

    def release_inputs(self, key: Key | None = None) -> None:
        if key is None:
            _releasing.release_all(self)
        else:
            _releasing.release_item(self, key)

    def set_timer(self, seconds: float | None) -> None:
        kernel, cause = self.kernel, self.kernel.cause

        def fire() -> None:
            kernel.cause, self.timer = cause, 0
            self.beats |= {self._arrivals()}
            self.kind.on_timer(self)

        kernel.timers.clear(self.timer)
        self.timer = 0
        if seconds is not None and not self.end:
            self.timer = kernel.timers.set(kernel.now + seconds, fire, moving=True)

    def report_verdict(self, item: Item, verdict: str) -> None:
        data = {"verdict": verdict}
        self.kernel.record("VerdictReached", self.name, self.causes_of([item]), key=item.key.text or None, data=data)

    def test(self, value: Ref, predicate: Predicate) -> bool:
        return self.kernel.verdicts.test(value, predicate)

    def pick(self, value: Ref, path: str = "") -> Ref | None:
        return self.kernel.verdicts.pick(value, path)

    def split(self, value: Ref) -> list[Ref] | None:
        return self.kernel.verdicts.split(value)

    def text(self, value: Ref, path: str = "") -> str | None:
        return self.kernel.verdicts.text(value, path)

    def fingerprint(self, value: Ref) -> str:
        return self.kernel.verdicts.fingerprint(value)
