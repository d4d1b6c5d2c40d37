"""What an attempt reports while it runs. A fenced one is heard only on what it has spent or done to the world."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from streamgraph.kernel import _advice, _questions, _work
from streamgraph.kernel._attempts import ask_back, interrupt, produce, record
from streamgraph.kernel._effects import note_effect
from streamgraph.kernel._lifecycle import Attempt
from streamgraph.vocabulary import facts

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel


def _on_used(kernel: Kernel, fact: facts.Used) -> None:
    fields: dict[str, Any] = {"usage": fact.usage, "data": {"model": fact.model} if fact.model else None}
    if attempt := kernel.attempts.get(fact.attempt):
        attempt.usage = attempt.usage + fact.usage if attempt.usage else fact.usage
        kernel.cause = record(attempt, "UsageReported", **fields).position
    else:  # The supervisor's, or abandoned work's. Money that was spent counts, whoever spent it.
        kernel.cause = kernel.record("UsageReported", None, (fact.attempt,), **fields).position
    kernel.budgets.charge(attempt, fact.usage)


def _on_emitted(kernel: Kernel, fact: facts.Emitted) -> None:
    if not (attempt := kernel.attempts.get(fact.attempt)):
        return
    if attempt.emitted is None:
        attempt.emitted = []
    attempt.emitted.append(fact)
    if not attempt.fenced:
        kernel.cause = attempt.id
        produce(attempt, fact)


def _on_checkpointed(kernel: Kernel, fact: facts.Checkpointed) -> None:
    turn = kernel.supervision and kernel.supervision.turn
    if turn and turn.wake == fact.attempt:
        kernel.record("CheckpointSaved", None, (turn.wake,), value=fact.value, data={"turn": turn.number})
    if not (attempt := kernel.attempts.get(fact.attempt)) or attempt.interrupted:
        return
    work = attempt.work
    work.checkpoint = fact
    if attempt.emitted or work.covered:
        news, attempt.emitted = attempt.emitted or [], None
        work.covered = work.covered or []
        work.covered[max(0, fact.emitted - len(news)) :] = news  # One that started over builds on nothing.
    if fact.appends:
        work.journal = work.journal or []
        work.journal.append(fact.value)
    attempt.external = attempt.node.admitted.effects[work.agent] == "external" and not attempt.reconciling
    record(attempt, "CheckpointSaved", value=fact.value)
    if attempt.fenced and not attempt.external:  # It was left to drain only until its effect was accounted for.
        work.exposed = False
        interrupt(attempt)


def _on_effect_begun(attempt: Attempt, fact: facts.EffectBegun) -> None:
    node, work = attempt.node, attempt.work
    if work.parked:  # Its inputs may be about to change, and an effect cannot be taken back.
        _work.withdraw(node, work)
        return
    attempt.external = True
    note_effect(node, work, fact.label)
    record(attempt, "EffectCommitted", data={"label": fact.label})


def _on_signalled(attempt: Attempt, fact: facts.Signalled) -> None:
    record(attempt, "MilestoneReached" if fact.topic == "milestone" else "DecompositionRequested", value=fact.value)


def _on_tool_used(kernel: Kernel, fact: facts.ToolUsed) -> None:
    if attempt := kernel.attempts.get(fact.attempt):  # Also while it drains, when this says how the effect went.
        data = {"tool": fact.tool, "call": fact.call}
        record(
            attempt, "ToolReturned" if fact.status else "ToolCalled", status=fact.status, value=fact.value, data=data
        )


def _on_identified(attempt: Attempt, fact: facts.Identified) -> None:
    attempt.work.runtime_id = fact.id
    record(attempt, "RuntimeIdentified", data={"id": fact.id})


def _on_stalled(attempt: Attempt, fact: facts.Stalled) -> None:
    _lend(attempt, "backpressure")
    attempt.node.flow.stalled[attempt.id] = attempt
    attempt.node.flow.touch()


def _on_paced(attempt: Attempt, fact: facts.Paced) -> None:
    _lend(attempt, "rate")
    attempt.pays = True
    ask_back(attempt)


def _on_permission_asked(attempt: Attempt, fact: facts.PermissionAsked) -> None:
    _lend(attempt, "permission")
    _questions.ask_permission(attempt, fact.subject)


def _lend(attempt: Attempt, reason: str) -> None:
    attempt.computed = attempt.compute_seconds(attempt.node.kernel.now)
    attempt.lent = True
    attempt.node.kernel.active -= 1
    record(attempt, "AttemptWaiting", data={"reason": reason})


def _unless_fenced(handler: Callable[[Attempt, Any], object]) -> Callable[[Kernel, Any], None]:
    def handle(kernel: Kernel, fact: facts.AttemptFact) -> None:
        attempt = kernel.attempts.get(fact.attempt)
        if attempt and not attempt.fenced:
            kernel.cause = attempt.id
            handler(attempt, fact)

    return handle


HANDLERS: dict[type, Callable[[Kernel, Any], None]] = {
    facts.Used: _on_used,
    facts.Emitted: _on_emitted,
    facts.Progressed: _unless_fenced(lambda attempt, fact: record(attempt, "ProgressUpdated", data=fact.progress)),
    facts.Checkpointed: _on_checkpointed,
    facts.EffectBegun: _unless_fenced(_on_effect_begun),
    facts.Signalled: _unless_fenced(_on_signalled),
    facts.ToolUsed: _on_tool_used,
    facts.Identified: _unless_fenced(_on_identified),
    facts.Stalled: _unless_fenced(_on_stalled),
    facts.Paced: _unless_fenced(_on_paced),
    facts.PermissionAsked: _unless_fenced(_on_permission_asked),
    facts.AdviceTaken: _unless_fenced(lambda attempt, fact: _advice.deliver(attempt)),
}
