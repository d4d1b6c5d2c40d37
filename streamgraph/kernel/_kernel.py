"""One run's state machine.

`apply` takes one fact and works out everything that follows from it. `take` hands over what has piled up since the
last call: the host commits the inputs and records, and only then performs the commands. The same facts and verdicts
always give the same records. If `apply` raises, the state is unusable and must be rebuilt from the log.

Nothing here recurses over the graph. Whatever one operator causes in another goes through `queue`.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

import msgspec

from streamgraph.admission import Topology
from streamgraph.contract import WHOLE, Item, Ref
from streamgraph.kernel import _attempts, _closing, _controls, _forks, _reports
from streamgraph.kernel._budgets import Budgets
from streamgraph.kernel._commands import Command
from streamgraph.kernel._lifecycle import Attempt, Work
from streamgraph.kernel._node import UNSET, Node, Source
from streamgraph.kernel._ports import MAX_AHEAD, Port, Rest
from streamgraph.kernel._questions import Doubt, Question
from streamgraph.kernel._supervision import Supervision
from streamgraph.kernel._timers import Timers
from streamgraph.kernel._verdicts import Verdicts
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.facts import Fact, Inputs
from streamgraph.vocabulary.outcomes import USER, Receipt
from streamgraph.vocabulary.plans import INPUT
from streamgraph.vocabulary.records import Record, RecordType


class Step(msgspec.Struct):
    inputs: Inputs
    records: list[Record]
    commands: list[Command]


class Kernel(msgspec.Struct, eq=False):
    topology: Topology
    verdicts: Verdicts
    start: facts.Started = UNSET
    now: float = 0.0
    position: int = 0
    status: str = "running"
    ended: bool = False
    holding: bool = False  # It is being forked, so it must not close.
    conclusion: _closing.Conclusion | None = None
    quiescence: Record | None = None  # Of the present lull.

    input: Source = UNSET
    nodes: dict[str, Node] = {}
    attempts: dict[int, Attempt] = {}
    questions: dict[str, Question] = {}
    lapsed: dict[str, Question] = {}  # Requests for permission whose attempt ended before an answer came.
    doubts: dict[int, Doubt] = {}
    receipts: dict[str, Receipt] = {}
    effects: dict[tuple[str, tuple[Ref, ...]], list[tuple[Node, Work]]] = {}  # By agent and arguments.
    parents_effects: dict[tuple[str, str | None], tuple[str, ...]] = {}
    timers: Timers = msgspec.field(default_factory=Timers)
    budgets: Budgets = UNSET
    supervision: Supervision | None = None

    unsettled: int = 0  # Operators that the run must wait for.
    has_detached: bool = False
    active: int = 0  # Attempts that hold permits.
    wanting: dict[Node, None] = {}  # Operators that ask for permits.
    held: dict[Node, str] = {}  # Operators that have work but may not ask, and why.
    dirty: dict[Node, None] = {}  # Those to reconsider before this fact is done with.
    demands: dict[Node, None] = {}  # Those whose demand the host has yet to read; it empties this.

    queue: list[tuple[Callable[[Any], None], Any]] = []
    past: list[tuple[int, int, Callable[[Any], None], Any]] = []  # A heap; see `catch_up`.
    _serial: int = 0
    unfinished: dict[Port, Rest] = {}  # Long deliveries, which ticks carry on.
    cause: int = 0  # The record that is being acted on.
    lone_cause: tuple[int] = (0,)  # Shared by all the work that one list gives rise to.
    records: list[Record] = []
    commands: list[Command] = []
    _facts: list[tuple[float, Fact]] = []

    def __post_init__(self) -> None:
        self.input = Source(self, INPUT)
        self.budgets = Budgets(self)
        if settings := self.topology.plan.supervisor:
            self.supervision = Supervision(self, settings)

    def __repr__(self) -> str:
        return f"<Kernel at {self.position}>"

    def apply(self, now: float, fact: Fact) -> None:
        if self.ended:
            return
        self._facts.append((now, fact))
        if now > self.now:
            self.now = now
        # A deadline that has passed beats whatever came after it. But at a resume, nothing is really in flight.
        if self.timers.next <= now and type(fact) is not facts.Resumed:
            self._fire_timers()
            if self.ended:
                return
        _HANDLERS[type(fact)](self, fact)
        self._settle()

    def take(self) -> Step:
        step = Step(Inputs(self._facts, self.verdicts.noted), self.records, self.commands)
        self._facts, self.verdicts.noted, self.records, self.commands = [], [], [], []
        return step

    def dispose(self) -> None:
        """Break its cycles once it is of no more use. Left to the collector, ended runs would cost live ones time."""
        for node in self.nodes.values():
            node.flow.node, node.inputs, node.readers = UNSET, [], {}
        self.nodes, self.demands, self.input, self.budgets = {}, {}, UNSET, UNSET

    def record(
        self, type: RecordType, operator: str | None = None, causes: tuple[int, ...] = (), **fields: Any
    ) -> Record:
        self.position += 1
        record = Record(self.position, self.now, type, operator, causes, **fields)
        self.records.append(record)
        return record

    def next_delivery(self) -> Port | None:
        """An input that has room for more of a long list. While there is one, the host owes a tick."""
        moving = (self.active or self.wanting) and not self.has_detached  # If not, its end waits for the deliveries.
        return next((port for port in self.unfinished if port.node.flow.queued < MAX_AHEAD or not moving), None)

    def source(self, name: str) -> Source:
        return self.input if name == INPUT else self.nodes[name]

    def set_input(self, value: Ref, cause: int) -> None:
        self.input.end = Item(WHOLE, value=value, cause=cause)

    def catch_up(self, position: int, action: Callable[[Any], None], argument: Any) -> None:
        """Have something from the past happen again, in its old order, so that a join decides as it did then."""
        self._serial += 1
        heappush(self.past, (position, self._serial, action, argument))

    def drain(self) -> None:
        while self.queue or self.past:
            due, self.queue = self.queue or [heappop(self.past)[2:]], []
            for action, argument in due:
                action(argument)

    def _settle(self) -> None:
        while True:
            if self.queue or self.past:
                self.drain()
            if self.dirty:
                dirty, self.dirty = self.dirty, {}
                for node in dirty:
                    node.flow.reconsider()
            elif not ((self.supervision and self.supervision.advance()) or _closing.advance(self)):
                return

    def _fire_timers(self) -> None:
        while self.timers.next <= self.now and not self.ended:
            self.timers.fire_next()
            self._settle()

    def _on_started(self, fact: facts.Started) -> None:
        self.start, self.holding = fact, fact.held
        topology = self.topology
        data = {"graph": topology.plan.name, "budget": self.budgets.run.terms}
        started = self.record("RunStarted", value=fact.input, data=data, actor=USER)
        self.cause = self.record("PlanAdmitted", None, (1,), value=fact.plan, data={"revision": 1}).position
        self.set_input(fact.input, started.position)
        self.budgets.start_clock(self.budgets.run)
        self.nodes = {name: Node(self, name, admitted=admitted) for name, admitted in topology.operators.items()}
        for node in self.nodes.values():
            node.open()

    def _on_suspended(self, fact: facts.Suspended) -> None:
        self.cause = self.record("RunSuspended", data={"reason": fact.reason}).position
        _attempts.lose_all(self, "suspended")

    def _on_resumed(self, fact: facts.Resumed) -> None:
        self.holding = False
        self.cause = self.record("RunResumed").position
        _attempts.lose_all(self, "crash")
        if self.supervision:
            self.supervision.deliver_again()
        self.demands.update({node: None for node in self.nodes.values() if node.flow.wanted or node.flow.backing_off})

    def _on_ticked(self, fact: facts.Ticked) -> None:
        if port := self.next_delivery():
            port.spread(*self.unfinished.pop(port))

    def _on_turn_ended(self, fact: facts.TurnEnded) -> None:
        if self.supervision:
            self.supervision.on_turn_ended(fact)

    def _on_granted(self, fact: facts.Granted) -> None:
        if node := self.nodes.get(fact.operator):
            node.flow.grant(fact.count)

    def _on_withheld(self, fact: facts.Withheld) -> None:
        data = {"reason": fact.reason, "resource": fact.resource, "holders": [*fact.holders], "until": fact.until}
        self.record("ResourceWaiting", fact.operator, data=data)
        if node := self.nodes.get(fact.operator):
            node.flow.reported = fact.reason


_HANDLERS: dict[type, Callable[[Kernel, Any], None]] = {
    facts.Started: Kernel._on_started,
    facts.Suspended: Kernel._on_suspended,
    facts.Resumed: Kernel._on_resumed,
    facts.Ticked: Kernel._on_ticked,
    facts.Held: _forks.on_held,
    facts.Forked: _forks.on_forked,
    facts.Granted: Kernel._on_granted,
    facts.Withheld: Kernel._on_withheld,
    facts.Controlled: _controls.on_controlled,
    facts.TurnEnded: Kernel._on_turn_ended,
    **_attempts.HANDLERS,
    **_reports.HANDLERS,
}
