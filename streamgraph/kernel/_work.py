"""A piece of work from its declaration to the one moment at which it settles, or is withdrawn with its operator."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from streamgraph.contract import NOTHING, Failure, Item, Key, Ref
from streamgraph.kernel import _attempts, _forks, _questions, _releasing
from streamgraph.kernel._effects import effects_with_same_inputs
from streamgraph.kernel._lifecycle import Attempt, Work
from streamgraph.vocabulary.outcomes import Actor, Status
from streamgraph.vocabulary.records import Record

if TYPE_CHECKING:
    from streamgraph.kernel._node import Node


def declare(node: Node, work: Work, terms: _questions.Terms | None = None) -> None:
    if node.end:
        return
    earlier = node.works.get(work.key.text)
    if earlier and earlier.step >= work.step:
        raise ValueError(f"operator {node.name!r} declared step {work.step} for key {work.key.text!r} twice")
    fresh, repeated = work, cast(tuple[str, ...], ())
    if node.history:
        work, repeated = node.history.carry_over(work)
    elif node.may_echo:
        repeated = effects_with_same_inputs(node, work)
    work.earlier = earlier
    node.works[work.key.text] = work
    node.pending += 1
    if work.messages:
        for message in work.messages.values():
            node.kernel.catch_up(message.cause, partial(_send_again, node), message)
    if node.unwanted and work.key.text in node.unwanted:
        node.kernel.queue.append((partial(_releasing.stop_item, node, work.key), node.kernel.cause))
    if work is not fresh:
        return  # It is under way already.
    if work.result:
        node.kernel.catch_up(work.result.arrival or work.result.cause, partial(_reuse, node), work)
    elif terms:
        _questions.ask(node, work, terms)
    elif repeated := repeated or _forks.parents_effects(node, work):
        _questions.ask_to_repeat(node, work, repeated)
    else:
        node.flow.enqueue(work)


def _send_again(node: Node, message: Item) -> None:
    if not node.end:
        node.publish_message(replace(message, key=Key.at(len(node.messages), message.key.text)))


def _reuse(node: Node, work: Work) -> None:
    if work.open and (result := work.result):
        settle(node, work, result.status, result.value, result.error, (*work.causes, result.cause), reused=True)


def settle(
    node: Node,
    work: Work,
    status: Status,
    value: Ref,
    error: Failure | None,
    causes: tuple[int, ...],
    attempt: Attempt | None = None,
    actor: Actor | None = None,
    **notes: Any,
) -> None:
    """Record how work went, and tell its kind."""
    kernel = node.kernel
    if work.state != "running" or work.attempt:
        _leave(node, work)
    work.move("settle")
    if work.step:
        notes["step"] = work.step
    # This and a start are the two records of every step, so they are built in place.
    kernel.cause = kernel.position = position = kernel.position + 1
    number, usage = (attempt.number, attempt.usage) if attempt else (None, None)
    shown = value if status == "completed" else None
    key, now, data = work.key.text or None, kernel.now, notes or None
    record = Record(
        position, now, "StepEnded", node.name, causes, key, number, status, shown, error, usage, data, actor
    )
    kernel.records.append(record)
    arrival = work.result.arrival or work.result.cause if work.result else 0
    work.result = result = Item(work.key, status, value, position, error, node.admitted.branch, arrival)
    if not work.parked:
        node.pending -= 1
        node.fresh = (result, record)
        node.kind.on_result(node, result, work.step)
        node.fresh = None


def fail(node: Node, work: Work, error: Failure, causes: tuple[int, ...], actor: Actor | None = None) -> None:
    """Settle work as failed when no attempt is ending."""
    error = Failure(error.code, error.message, node.name, work.key.text or None)
    settle(node, work, "failed", NOTHING, error, causes, actor=actor)


def requeue(node: Node, work: Work) -> None:
    """Have work run again, unless its generation has been superseded."""
    if work.parked:
        withdraw(node, work)
    else:
        let_go(node, work)
        node.flow.enqueue(work)


def select(node: Node, key: str | None) -> list[Work]:
    """Every step of one item, or of all."""
    found = []
    for work in node.works.values() if key is None else [node.works.get(key)]:
        while work:
            found.append(work)
            work = work.earlier
    return found


def cancel(node: Node, works: Iterable[Work], why: str, actor: Actor | None = None, *, keep: bool = True) -> None:
    """Settle some of an operator's work as cancelled. With `keep`, that also stands in later generations."""
    cause = node.kernel.cause
    for work in works:
        if work.open:
            error = Failure("cancelled", why, node.name, work.key.text or None)
            settle(node, work, "cancelled", NOTHING, error, (cause,), actor=actor)
            if not keep:
                work.result = None


def withdraw(node: Node, work: Work) -> None:
    """Drop work without telling its kind."""
    _leave(node, work)
    work.move("withdraw")
    work.result = None
    if not work.parked:
        node.pending -= 1


def withdraw_all(node: Node) -> list[Key]:
    """Withdraw all that is open, earlier generations' included, and give the keys that will have no result."""
    works = [work for work in select(node, None) if work.open] if node.pending else []
    for work in [*works, *(node.history.running() if node.history else ())]:
        withdraw(node, work)
    return [work.key for work in works]


def _leave(node: Node, work: Work) -> None:
    let_go(node, work)
    if work.state == "queued":
        node.flow.dequeue()
    if work.reconciling:  # Nobody has found out how it went, and now only a user can.
        error = Failure("cancelled", "it was stopped before its reconcile function could tell")
        _questions.doubt(node, work, error, node.kernel.cause)


def let_go(node: Node, work: Work) -> None:
    """Undo whatever work is waiting on, before it moves on."""
    kernel = node.kernel
    if work.attempt:
        _attempts.fence(kernel.attempts[work.attempt])
    if work.timer:
        kernel.timers.clear(work.timer)
        work.timer = 0
        if work.state == "backoff":
            node.flow.backing_off -= 1
            node.flow.touch()
    if work.question:
        _questions.withdraw(kernel, work.question)
        work.question = None
    if kernel.supervision:
        kernel.supervision.escalations.pop(work, None)
