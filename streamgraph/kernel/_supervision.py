"""When the supervisor is woken, and what happens when it does not answer.

Signals pile up while a turn is going and are covered by one further wake. A wake stays owed until a turn for it ends
well, across crashes too. Every wait for the supervisor has a deadline, after which the run goes on as it would have
unsupervised: escalated failures stand, the supervisor's pauses lift, and a settled run closes.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from streamgraph.kernel import _work
from streamgraph.kernel._batch import paused_by_user
from streamgraph.kernel._commands import Wake
from streamgraph.kernel._lifecycle import Work
from streamgraph.vocabulary import facts, plans
from streamgraph.vocabulary.outcomes import POLICY, Failure
from streamgraph.vocabulary.records import Record, topic_of

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel
    from streamgraph.kernel._node import Node

MAX_TRIES = 3  # Of one wake by a supervisor that raises, and of wakes in a row that come to nothing.
_EVERY_STEP = ("OperatorStarted", "ItemCompleted")  # Never signals, and too frequent to ask about.


class Turn(msgspec.Struct):
    number: int
    wake: int = 0  # The position of its latest delivery.
    live: bool = False  # That delivery has not failed.
    deliveries: int = 0
    failures: int = 0
    timer: int = 0


class Supervision:
    turn: Turn | None = None
    turns = 0
    replans = 0
    retired = False
    backlogged = False

    def __init__(self, kernel: Kernel, settings: plans.Supervision) -> None:
        self.kernel = kernel
        self.settings = settings
        self.escalations: dict[Work, tuple[Node, Failure, int]] = {}
        self._unread: deque[int] = deque()
        self._read = 0
        self._scanned = 0
        self._fallbacks = 0
        self._reviewing = False
        self._idle: Record | None = None

    @property
    def deliberating(self) -> bool:
        return self.turn is not None

    def listens_to(self, wake: int) -> bool:
        """Whether the delivery at this position may still speak for the supervisor."""
        return self.turn is not None and self.turn.live and self.turn.wake == wake

    def advance(self) -> bool:
        """Take note of new records and wake the supervisor if that is due. Say whether anything else must follow."""
        kernel, settings = self.kernel, self.settings
        if self.retired or kernel.conclusion:
            return False
        if new := kernel.position - self._scanned:
            self._scanned = kernel.position
            for record in kernel.records[-new:]:
                if record.type not in _EVERY_STEP and self._wakes(record):
                    self._unread.append(record.position)
        if settings.review_every and kernel.active and not self._reviewing:
            self._reviewing = True
            kernel.timers.set(kernel.now + settings.review_every, self._review)
        if self._unread and not self.turn:
            if self.turns >= settings.max_turns:
                self._retire(f"it has had its {settings.max_turns} turns")
                return True
            if not kernel.budgets.spent_out:
                self.turns += 1
                self.turn = Turn(self.turns)
                self._deliver(self.turn)
            elif not kernel.budgets.run.holds:  # Otherwise the wake waits with the work, for a user to raise it.
                self._retire("the run's budget is spent")
                return True
        limit = settings.max_backlog
        return limit is not None and self._set_backlogged(self.deliberating and len(self._unread) >= limit)

    def escalate(self, node: Node, work: Work, error: Failure, cause: int) -> None:
        data = {"deadline": self._await_answer(work)}
        fields = {"key": work.key.text or None, "error": error, "data": data, "actor": POLICY}
        escalated = self.kernel.record("FailureEscalated", node.name, (cause,), **fields)
        self.escalations[work] = (node, error, escalated.position)
        work.move("escalate")

    def deliver_again(self) -> None:
        """At a resume. Nobody could answer while the run had no host, so every deadline begins anew."""
        for work in self.escalations:
            self._await_answer(work)
        if self.turn:
            self._deliver(self.turn)

    def on_turn_ended(self, fact: facts.TurnEnded) -> None:
        kernel, turn = self.kernel, self.turn
        if turn is None or not self.listens_to(fact.wake) or kernel.conclusion:
            return
        if fact.error is None:
            self._fallbacks = 0
            self._end_turn(turn, max(fact.read, turn.wake))
            return
        turn.failures, turn.live = turn.failures + 1, False
        if turn.failures >= MAX_TRIES:
            self._fall_back(turn, fact.error)
        else:
            kernel.record("TurnEnded", None, (turn.wake,), error=fact.error, data={"turn": turn.number})
            kernel.timers.clear(turn.timer)
            pause = min(0.25 * 2**turn.failures, self.settings.deadline)
            turn.timer = kernel.timers.set(kernel.now + pause, partial(self._deliver, turn))

    def on_steered(self) -> None:
        """A person has no turn to end, so acting counts as their answer."""
        if self.turn and self.settings.agent is None:
            self._end_turn(self.turn, self.kernel.position)

    def on_left_idle(self) -> bool:
        """The supervisor has seen that nothing moves, and changed nothing. Say whether that frees anything now."""
        kernel = self.kernel
        if self.escalations and self.settings.agent:
            for work in list(self.escalations):
                self._let_fail(work)
            return True
        held = (node for node, hold in kernel.held.items() if hold == "paused")
        if (lull := kernel.quiescence) and lull is not self._idle and not all(map(paused_by_user, held)):
            self._idle = lull
            kernel.timers.set(kernel.now + self.settings.deadline, partial(self._end_lull, lull))
        return False

    def _wakes(self, record: Record) -> bool:
        if record.type == "GraphQuiescent":  # Unless the lull is only its own backlog, which ends with its turn.
            return not (self.backlogged and "backlog" in self.kernel.held.values())
        topic, settings = topic_of(record), self.settings
        if topic is None or topic == "escalation":
            return topic is not None
        if settings.agent is None or (settings.wake_on is not None and topic not in settings.wake_on):
            return False
        # Routine news must not use up the turns that an escalation or the final word will need.
        return topic == "message" or self.turns < settings.max_turns * (0.5 if topic == "completed" else 0.8)

    def _await_answer(self, work: Work) -> float:
        timers, deadline = self.kernel.timers, self.kernel.now + self.settings.deadline
        timers.clear(work.timer)
        work.timer = timers.set(deadline, partial(self._let_fail, work))
        return deadline

    def _deliver(self, turn: Turn) -> None:
        kernel = self.kernel
        if kernel.conclusion:
            return
        turn.deliveries, turn.live = turn.deliveries + 1, True
        data = {"turn": turn.number, "delivery": turn.deliveries, "after": self._read}
        causes = (self._unread[-1],) if self._unread else ()
        woken = kernel.record("SupervisorWoken", None, causes, data=data | {"quiescent": bool(kernel.quiescence)})
        turn.wake, deadline = woken.position, kernel.now + self.settings.deadline
        late = Failure("timeout", f"no answer within {self.settings.deadline:g} s")
        kernel.timers.clear(turn.timer)
        turn.timer = kernel.timers.set(deadline, partial(self._fall_back, turn, late))
        kernel.commands.append(Wake(turn.wake, turn.number, self._read, deadline))

    def _end_turn(self, turn: Turn, read: int, error: Failure | None = None) -> None:
        kernel = self.kernel
        data = {"turn": turn.number} | ({"fallback": True} if error else {})
        kernel.cause = kernel.record("TurnEnded", None, (turn.wake,), error=error, data=data).position
        kernel.timers.clear(turn.timer)
        self.turn = None
        while self._unread and self._unread[0] <= read:
            self._unread.popleft()
        if not error:  # What a failed turn was told is told again with the next wake.
            self._read = read

    def _fall_back(self, turn: Turn, error: Failure) -> None:
        if self.kernel.conclusion:
            return
        # What came up meanwhile wakes it no more: a second deadline for a supervisor that is gone would help nobody.
        self._end_turn(turn, self.kernel.position, error)
        self._fallbacks += 1
        if self._fallbacks >= MAX_TRIES and self.settings.agent:
            self._retire(f"{MAX_TRIES} wakes in a row came to nothing")
        else:
            self._release_everything()

    def _retire(self, reason: str) -> None:
        self.retired = True
        self.kernel.cause = self.kernel.record("SupervisorRetired", data={"reason": reason}, actor=POLICY).position
        self._set_backlogged(False)
        self._release_everything()

    def _release_everything(self) -> None:
        self._lift_pauses()
        for work in list(self.escalations):
            self._let_fail(work)

    def _let_fail(self, work: Work) -> None:
        if escalation := self.escalations.get(work):
            node, error, position = escalation
            _work.fail(node, work, error, (position,), POLICY)

    def _end_lull(self, lull: Record) -> None:
        if self.kernel.quiescence is lull and not self.kernel.conclusion:
            self._idle, self.kernel.cause = None, lull.position
            self._lift_pauses()

    def _lift_pauses(self) -> None:
        kernel = self.kernel
        paused = [node for node in kernel.nodes.values() if node.flow.paused_by and not paused_by_user(node)]
        for node in paused:
            node.flow.paused_by = None
            node.flow.touch()
            kernel.record("OperatorResumed", node.name, (kernel.cause,), actor=POLICY)

    def _review(self) -> None:
        self._reviewing = False
        if self.kernel.active and not self.retired and not self.kernel.conclusion:
            self.kernel.record("ReviewDue", actor=POLICY)

    def _set_backlogged(self, backlogged: bool) -> bool:
        if backlogged == self.backlogged:
            return False
        self.backlogged = backlogged
        for node in [*self.kernel.wanting, *self.kernel.held]:
            node.flow.touch()
        return True
