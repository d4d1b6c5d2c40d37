"""Attempts: their start, their end, and what follows when they end without a result.

The rule for a bad end is the same whatever caused it. If the attempt may have had an external effect, the outcome is
unknown and nothing runs again unasked. Otherwise the work is tried again as far as its policy allows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from zlib import crc32

from streamgraph.contract import NOTHING, Failure, Item, Key
from streamgraph.kernel import _questions, _work
from streamgraph.kernel._commands import Interrupt, Launch
from streamgraph.kernel._effects import note_effect
from streamgraph.kernel._lifecycle import Attempt, Work
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.outcomes import POLICY
from streamgraph.vocabulary.records import Record, RecordType

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel
    from streamgraph.kernel._node import Node

MAX_LOSSES = 10  # Work that takes its host down with it must not do so for ever.
MAX_COOLDOWNS = 100


def start(node: Node, work: Work) -> Attempt:
    kernel = node.kernel
    work.move("start")
    work.attempts += 1
    kernel.position = work.attempt = position = kernel.position + 1
    started = Record(
        position, kernel.now, "OperatorStarted", node.name, work.causes, work.key.text or None, work.attempts
    )
    kernel.records.append(started)
    kernel.attempts[position] = attempt = Attempt(position, node, work, work.attempts, kernel.now)
    if work.step or work.reconciling or node.agent_count > 1:
        started.data = {"agent": node.spec.agents[work.agent], "step": work.step, "reconcile": work.reconciling}
    if work.reconciling:
        attempt.reconciling = True
    elif (effect := node.admitted.effects[work.agent]) != "none":
        attempt.external = effect == "external"
        note_effect(node, work)
        started.data = {**(started.data or {}), "effect": effect}
    node.flow.queued -= 1
    if not node.flow.queued and node.flow.reported and node.many:
        started.data = {**(started.data or {}), "caught_up": True}
    if work.attempts == 1:
        kernel.budgets.activations += 1
    node.started = True
    kernel.active += 1
    kernel.commands.append(Launch(attempt))
    for fact in work.covered or ():  # What an attempt sent while it drained is not out yet.
        produce(attempt, fact)
    return attempt


def produce(attempt: Attempt, fact: facts.Emitted) -> None:
    """Send a message, unless one with its key is out already."""
    node, work = attempt.node, attempt.work
    if work.messages is None:
        work.messages = {}
    if fact.key not in work.messages:
        produced = record(attempt, "MessageProduced", value=fact.value, data={"message": fact.key})
        scope = f"{work.key.text}#{work.step}" if work.step else work.key.text
        key = Key.at(len(node.messages), f"{scope}/{fact.key}" if scope else fact.key)
        work.messages[fact.key] = message = Item(key, "completed", fact.value, produced.position)
        if not work.parked:
            node.publish_message(message)


def record(attempt: Attempt, type: RecordType, *causes: int, **fields: Any) -> Record:
    node, key = attempt.node, attempt.work.key.text or None
    kernel = node.kernel
    # Built in place, since `Kernel.record` would unpack the fields a second time for every message.
    kernel.position = position = kernel.position + 1
    made = Record(position, kernel.now, type, node.name, (attempt.id, *causes), key, attempt.number, **fields)
    kernel.records.append(made)
    return made


def fence(attempt: Attempt) -> None:
    """Cut an attempt off from its work and stop it. External work is left to drain."""
    attempt.fenced = True
    attempt.work.attempt = 0
    attempt.work.exposed = attempt.external or attempt.reconciling
    if not attempt.external:
        interrupt(attempt)
    elif attempt.lent and not attempt.interrupted:
        _stop_waiting(attempt)
        ask_back(attempt)


def interrupt(attempt: Attempt) -> None:
    if not attempt.interrupted:
        attempt.interrupted = True
        _stop_waiting(attempt)
        attempt.node.kernel.commands.append(Interrupt(attempt))


def overrule(attempt: Attempt, error: Failure) -> None:
    """Stop an attempt that has passed a limit, and count that as its failure."""
    if attempt.interrupted:
        return
    interrupt(attempt)
    if attempt.fenced:
        return
    if attempt.external:
        # Asking how it went while it may still be going could get a "no" that turns false a moment later.
        attempt.overruled = error
        attempt.fenced = True
    else:
        fence(attempt)
        _went_wrong(attempt, facts.Failed(attempt.id, error))


def ask_back(attempt: Attempt) -> None:
    attempt.node.flow.returning[attempt.id] = attempt
    attempt.node.flow.touch()


def lose_all(kernel: Kernel, reason: str) -> None:
    cause = kernel.cause
    for attempt in list(kernel.attempts.values()):
        _lose(attempt, reason, cause)


def _on_lost(kernel: Kernel, fact: facts.Lost) -> None:
    if attempt := kernel.attempts.get(fact.attempt):
        _lose(attempt, "runtime")


def _lose(attempt: Attempt, reason: str, *causes: int) -> None:
    node, work = attempt.node, attempt.work
    owns_work = _end(attempt, lost=True)
    lost = record(attempt, "AttemptLost", *causes, usage=attempt.usage, data={"reason": reason})
    error = Failure("lost", f"it was interrupted ({reason})")
    work.losses += owns_work and reason in ("crash", "runtime")
    if attempt.external:
        _doubt(attempt, error, lost.position, owns_work)
        work.failures -= work.reconciling and work.losses < MAX_LOSSES  # If it did not happen, a loss costs no retry.
    elif owns_work:
        if work.losses < MAX_LOSSES:
            _work.requeue(node, work)
        elif attempt.reconciling:
            _questions.doubt(node, work, error, lost.position)
        else:
            _work.fail(node, work, Failure("lost", f"{error.message}, {MAX_LOSSES} times"), (lost.position,))


def _stop_waiting(attempt: Attempt) -> None:
    if attempt.lent:
        flow = attempt.node.flow
        flow.stalled.pop(attempt.id, None)
        flow.returning.pop(attempt.id, None)
        flow.touch()
        if attempt.question:
            _questions.withdraw(attempt.node.kernel, attempt.question)
            attempt.question = None


def _end(attempt: Attempt, *, lost: bool = False, succeeded: bool = False) -> bool:
    """Take an attempt off the books, and say whether it still spoke for its work."""
    node, work = attempt.node, attempt.work
    kernel = node.kernel
    del kernel.attempts[attempt.id]
    if attempt.lent:
        _stop_waiting(attempt)
    else:
        kernel.active -= 1
    kernel.budgets.settle(attempt, lost, succeeded)
    attempt.fenced = True
    if work.attempt != attempt.id:
        return False
    work.attempt = 0
    return True


def _on_succeeded(kernel: Kernel, fact: facts.Succeeded) -> None:
    if attempt := kernel.attempts.get(fact.attempt):
        owns_work = _end(attempt, succeeded=True)
        if owns_work and not attempt.overruled:
            attempt.work.reconciling = False
            _work.settle(attempt.node, attempt.work, "completed", fact.value, None, (attempt.id,), attempt)
            return
        ended = record(attempt, "AttemptDiscarded", value=fact.value, usage=attempt.usage)
        if attempt.overruled:
            _doubt(attempt, attempt.overruled, ended.position, owns_work)


def _on_failed(kernel: Kernel, fact: facts.Failed) -> None:
    if not (attempt := kernel.attempts.get(fact.attempt)):
        return
    work, owns_work = attempt.work, _end(attempt)
    error = attempt.overruled or fact.error
    if fact.not_performed:
        attempt.external = work.exposed = False
        if work.checkpoint is None and attempt.node.admitted.effects[work.agent] != "idempotent":
            work.effects = ()
    if attempt.external or not owns_work:
        type: RecordType = "AttemptFailed" if owns_work else "AttemptDiscarded"
        ended = record(attempt, type, error=error, usage=attempt.usage, data=fact.trace and {"trace": fact.trace})
        if attempt.external:
            _doubt(attempt, error, ended.position, owns_work)
    else:
        retry_after = None if attempt.overruled else fact.retry_after  # A timeout costs a retry, whatever came of it.
        _went_wrong(attempt, facts.Failed(attempt.id, error, fact.trace, fact.not_performed, retry_after))


def _on_abandoned(kernel: Kernel, fact: facts.Abandoned) -> None:
    if attempt := kernel.attempts.get(fact.attempt):
        _end(attempt, lost=True)
        ended = record(attempt, "AttemptDiscarded", usage=attempt.usage, data={"abandoned": True})
        if attempt.external:  # It may still be going, so no `reconcile` function can be trusted to tell.
            error = attempt.overruled or Failure("abandoned", "it ignored a cancellation")
            _questions.doubt(attempt.node, attempt.work, error, ended.position)


def _doubt(attempt: Attempt, error: Failure, cause: int, owns_work: bool) -> None:
    node, work = attempt.node, attempt.work
    work.exposed = True
    if owns_work and not work.parked and node.kernel.topology.grants.agents[node.spec.agents[work.agent]].reconciles:
        work.reconciling = True
        work.causes = (*work.causes, cause)
        node.flow.enqueue(work)
    else:
        _questions.doubt(node, work, error, cause)


def _went_wrong(attempt: Attempt, fact: facts.Failed) -> None:
    """An attempt has failed with no effect left in doubt, or a `reconcile` function has."""
    node, work = attempt.node, attempt.work
    kernel, retry = node.kernel, node.spec.retry
    error = Failure(fact.error.code, fact.error.message, node.name, work.key.text or None)
    notes: dict[str, Any] = {"trace": fact.trace} if fact.trace else {}
    delay = None
    if fact.retry_after is not None and work.cooldowns < MAX_COOLDOWNS:
        work.cooldowns += 1
        delay = fact.retry_after
        node.flow.cool_until = max(node.flow.cool_until, kernel.now + delay)
    elif attempt.reconciling and not fact.not_performed:
        ended = record(attempt, "AttemptFailed", error=error, usage=attempt.usage, data=notes or None)
        _questions.doubt(node, work, error, ended.position)
        return
    elif attempt.reconciling:
        # The first "it did not happen" is free, since it only undoes a doubt. After that the fault is the agent's.
        work.reconciling = False
        work.failures += 1
        delay = 0.0 if work.failures <= (retry.times if retry else 0) + 1 else None
    else:
        work.failures += 1
        if retry and work.failures <= retry.times:
            # Jitter keeps a map's items from all coming back at once. Taking it from the log keeps it replayable.
            jitter = 0.75 + crc32(f"{kernel.start.nonce}{attempt.id}".encode()) % 256 / 1024
            delay = min(retry.backoff * retry.factor ** min(work.failures - 1, 64), retry.max_backoff) * jitter
    supervision = kernel.supervision if node.admitted.on_failure == "supervisor" and not work.parked else None
    if delay is not None:
        notes["retry_at"] = kernel.now + delay
        record(attempt, "AttemptFailed", error=error, usage=attempt.usage, data=notes, actor=POLICY)
        work.move("back_off")
        node.flow.backing_off += 1
        node.flow.touch()
        work.timer = kernel.timers.set(kernel.now + delay, partial(_work.requeue, node, work), moving=True)
    elif supervision and not supervision.retired and not kernel.conclusion:
        ended = record(attempt, "AttemptFailed", error=error, usage=attempt.usage, data=notes or None)
        supervision.escalate(node, work, error, ended.position)
    else:
        _work.settle(node, work, "failed", NOTHING, error, (attempt.id,), attempt, **notes)


def _on_timed_out(kernel: Kernel, fact: facts.TimedOut) -> None:
    if attempt := kernel.attempts.get(fact.attempt):
        overrule(attempt, fact.error)


HANDLERS: dict[type, Callable[[Kernel, Any], None]] = {
    facts.Succeeded: _on_succeeded,
    facts.Failed: _on_failed,
    facts.Abandoned: _on_abandoned,
    facts.Lost: _on_lost,
    facts.TimedOut: _on_timed_out,
}
