"""One operator's runnable work, and how many permits it asks for.

Pause, backpressure, budgets and a supervisor's backlog all act in the same way: they lower that number. The scheduler
sees nothing else.

Backpressure begins when `buffer` pieces of work are queued, and ends when half are left. It holds back the nearest
operators upstream that have agents. Their own queues then fill, and so it travels on.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import msgspec

from streamgraph.kernel import _attempts
from streamgraph.kernel._commands import Continue
from streamgraph.kernel._lifecycle import Attempt, Work
from streamgraph.vocabulary.outcomes import Actor

if TYPE_CHECKING:
    from streamgraph.kernel._node import Node


class Flow(msgspec.Struct, eq=False):
    node: Node
    priority: int
    ready: deque[Work] | None = None  # May also hold work that is no longer queued.
    queued: int = 0
    backing_off: int = 0
    cool_until: float = 0.0  # When the last `RetryAfter` runs out.
    wanted: int = 0
    granted: int = 0  # How many permits of the last grant were used.
    reported: str | None = None  # The last reason for waiting that was recorded.
    stalled: dict[int, Attempt] = {}  # They wait for room downstream.
    returning: dict[int, Attempt] = {}  # They wait to have their permits back.
    paused_by: Actor | None = None
    pause_version: int = 0
    pressure: int = 0  # Full buffers downstream.
    pressure_version: int = 0
    pressing: tuple[Flow, ...] = ()
    relieved: bool = False  # Its buffer may overflow, since what it would hold back has the budget that it waits for.

    def touch(self) -> None:
        self.node.kernel.dirty[self.node] = None

    def enqueue(self, work: Work) -> None:
        work.move("queue")
        if self.ready is None:
            self.ready = deque()
        if work.attempts:
            self.ready.appendleft(work)  # Not behind the whole backlog a second time.
        else:
            self.ready.append(work)
        self.queued += 1
        self.node.kernel.dirty[self.node] = None

    def relieve(self) -> bool:
        """Let stalled producers go on, and say whether there were any."""
        if self.relieved or not any(flow.stalled for flow in self.pressing):
            return False
        self.relieved = True
        self.touch()
        return True

    def dequeue(self) -> None:
        """Note that a piece of queued work has gone another way."""
        self.queued -= 1
        self.touch()

    def head(self) -> Work:
        assert self.ready
        while self.ready[0].state != "queued":
            self.ready.popleft()
        return self.ready[0]

    def grant(self, count: int) -> None:
        node, kernel = self.node, self.node.kernel
        left = count
        while left and self.returning:
            free = (id for id, each in self.returning.items() if not each.pays)  # The scheduler serves those first.
            attempt = self.returning.pop(next(free, None) or next(iter(self.returning)))
            attempt.lent, attempt.pays, attempt.since = False, False, kernel.now
            kernel.active += 1
            _attempts.record(attempt, "AttemptContinued")
            kernel.commands.append(Continue(attempt))
            left -= 1
        # Operators share budgets, so what this one could afford when it asked may have gone to another since.
        while left and self.queued and not self._hold() and (allowed := min(left, kernel.budgets.affordable(node))):
            started = [_attempts.start(node, self.head()) for _ in range(allowed if node.agent_count == 1 else 1)]
            left -= len(started)
            if node.accounts:
                kernel.budgets.reserve(started)
        self.granted = count - left
        if kernel.quiescence and not node.in_background:
            kernel.quiescence = None
        kernel.dirty[node] = kernel.demands[node] = None

    def reconsider(self) -> None:
        node, kernel = self.node, self.node.kernel
        if self.pressing or self.queued + self.backing_off >= node.spec.buffer:
            self._regulate()
        if self.stalled and not self.pressure:
            self.returning.update(self.stalled)
            self.stalled.clear()
        wanted, hold = 0, None
        if not self.queued:
            self.ready = self.reported = None
            self.relieved = False
        elif not (hold := self._hold()) and not (wanted := kernel.budgets.affordable(node)):
            hold = "budget" if kernel.budgets.starve(node) else None
        if hold != "budget" and not wanted:
            kernel.budgets.in_line.pop(node, None)
        if hold is None:
            kernel.held.pop(node, None)
        else:
            kernel.held[node] = hold
        if hold and hold != self.reported:
            self.reported = hold
            details = kernel.budgets.explain(node) if hold == "budget" else {}
            kernel.record("ResourceWaiting", node.name, data={"reason": hold, **details})
        self.wanted = wanted + len(self.returning)
        if self.wanted:
            kernel.wanting[node] = None
        else:
            kernel.wanting.pop(node, None)
        kernel.demands[node] = None

    def _hold(self) -> str | None:
        kernel = self.node.kernel
        if kernel.conclusion:
            return None
        if self.paused_by:
            return "paused"
        if self.pressure:
            return "backpressure"
        return "backlog" if kernel.supervision and kernel.supervision.backlogged else None

    def _regulate(self) -> None:
        node = self.node
        if not self.pressing:
            self.pressing = () if self.relieved else self._producers()
            if self.pressing:
                self._signal(+1)
        elif self.relieved or self.queued + self.backing_off <= node.spec.buffer // 2:
            self._signal(-1)
            self.pressing = ()

    def _signal(self, change: int) -> None:
        self.pressure_version += 1
        data = {"version": self.pressure_version, "upstream": [flow.node.name for flow in self.pressing]}
        self.node.kernel.record(
            "BackpressureApplied" if change > 0 else "BackpressureReleased", self.node.name, data=data
        )
        for flow in self.pressing:
            flow.pressure += change
            flow.touch()

    def _producers(self) -> tuple[Flow, ...]:
        nodes = self.node.kernel.nodes
        found: dict[str, Node] = {}
        stack = [self.node]
        while stack:
            for port in stack.pop().inputs:
                if port.many and port.live and port.source not in found and nodes.get(port.source) is port.upstream:
                    found[port.source] = source = nodes[port.source]
                    if not source.agent_count:
                        stack.append(source)
        return tuple(node.flow for node in found.values() if node.agent_count)
