"""Between one run's kernel and the scheduler: a lane for each operator that asks for or holds permits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from streamgraph.host._catalog import outcome_types
from streamgraph.kernel import Attempt, Node
from streamgraph.scheduler import Wait
from streamgraph.values import validator
from streamgraph.vocabulary import facts

if TYPE_CHECKING:
    from streamgraph.host._coordinator import Coordinator


class Seat:
    """One operator's lane."""

    executions = 0  # Those that have not really stopped, abandoned ones included.
    granted_at = 0.0

    def __init__(self, coordinator: Coordinator, node: Node) -> None:
        self.coordinator = coordinator
        self.node = node
        self.spec = spec = node.spec
        self.priority = node.flow.priority
        self.tokens = (spec.reserve and spec.reserve.tokens) or 0
        self.outcome_types = outcome_types(node) if spec.inputs else {}
        self.check_output = validator(spec.output) if spec.output else None
        workspace = spec.workspace if spec.workspace and spec.workspace.access == "write" else None
        self.lane = coordinator.engine.scheduler.lane(
            self,
            run=coordinator.id,
            owner=coordinator.owner,
            operator=node.name,
            needs=coordinator.catalog.needs(spec),
            priority=self.priority,
            limit=spec.concurrency,
            exclusive=str(coordinator.engine.workspaces[workspace.name]) if workspace else None,
        )

    def use(self, count: int, now: float) -> None:
        coordinator, flow = self.coordinator, self.node.flow
        flow.granted, self.granted_at = 0, now
        lenders = list(flow.returning.values()) if flow.returning else ()
        if coordinator.executes:
            coordinator.apply(facts.Granted(self.node.name, count))
        for attempt in lenders:  # From now, not from the commit: it may end in between, and must then return them.
            if not attempt.lent and (execution := coordinator.executions.get(attempt.id)):
                execution.regain(now)
        if not coordinator.gone:
            if unused := count - flow.granted:
                coordinator.engine.scheduler.give_back(self.lane, unused)
            coordinator.permits.ask(now)

    def report(self, wait: Wait) -> None:
        self.coordinator.apply(facts.Withheld(self.node.name, wait.reason, wait.resource, wait.holders, wait.until))


class Holder:
    """What one attempt has of its seat: permits, and a turn in the pools' rates."""

    holds_permits = True
    _settled_tokens = 0

    def __init__(self, permits: Permits, attempt: Attempt) -> None:
        self.attempt = attempt
        self.seat = seat = permits.seats[attempt.node]
        self._charged_at: float | None = seat.granted_at  # Of its latest turn, until that is settled.
        seat.executions += 1

    @property
    def can_pace(self) -> bool:
        """One that holds a workspace cannot queue, as it would wait for itself."""
        return self.seat.lane.paced and not self.seat.lane.workspace and not self.attempt.fenced

    def regain(self, now: float) -> None:
        self.holds_permits = True
        self._charged_at = now if self._charged_at is None else self._charged_at

    def settle_tokens(self) -> None:
        engine, seat, usage = self.seat.coordinator.engine, self.seat, self.attempt.usage
        if seat.lane.metered and self._charged_at is not None:
            tokens = usage.tokens - self._settled_tokens if usage else seat.tokens
            engine.scheduler.settle(seat.lane, tokens, engine.now(), self._charged_at)
            self._settled_tokens, self._charged_at = usage.tokens if usage else 0, None


class Permits:
    def __init__(self, coordinator: Coordinator) -> None:
        self.seats: dict[Node, Seat] = {}
        self._coordinator = coordinator
        self._scheduler = coordinator.engine.scheduler

    def ask(self, now: float) -> None:
        """Tell the scheduler what has changed in the kernel's demand."""
        coordinator, scheduler = self._coordinator, self._scheduler
        kernel, engine = coordinator.kernel, coordinator.engine
        if not kernel.demands or coordinator.gone or coordinator.tentative or not coordinator.executes:
            return
        changed, kernel.demands = kernel.demands, {}
        for node in changed:
            flow, seat = node.flow, self.seats.get(node)
            if seat and seat.spec is not node.spec:  # A revision has redefined it, so it had not started.
                scheduler.drop(self.seats.pop(node).lane)
                seat = None
            if seat is None:
                if not flow.wanted and flow.cool_until <= now:
                    continue
                if obstacle := coordinator.catalog.obstacle(node, scheduler.limits, engine.workspaces):
                    coordinator.park(obstacle)
                    return
                self.seats[node] = seat = Seat(coordinator, node)
                if flow.cool_until > now:  # Its last host may have died before the store's other hosts heard of it.
                    scheduler.cool(seat.lane, flow.cool_until)
            if seat.priority != flow.priority:
                seat.priority = flow.priority
                scheduler.set_priority(seat.lane, flow.priority)
            scheduler.demand(seat.lane, flow.wanted, now, seat.tokens)
            if flow.returning or seat.lane.returning:
                scheduler.returning(seat.lane, sum(not each.pays for each in flow.returning.values()))
            if node.end:
                self.vacate(seat)

    def vacate(self, seat: Seat) -> None:
        """Give up a lane if nothing more can need it."""
        finished = self._coordinator.gone or (seat.node.end and not seat.lane.running)
        if finished and not seat.executions and self.seats.get(seat.node) is seat:
            self._scheduler.drop(self.seats.pop(seat.node).lane)

    def withdraw(self) -> None:
        """Ask for nothing more. What is held returns as the work that holds it stops."""
        now = self._coordinator.engine.now()
        for seat in list(self.seats.values()):
            self._scheduler.demand(seat.lane, 0, now)
            self.vacate(seat)
