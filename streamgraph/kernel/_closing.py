"""How a run comes to its end.

`running` lasts until nothing can move and nobody is awaited, or a control or policy ends it. `closing` then cancels
what is left, waits until that has really stopped, and runs the finalizers. Only then is the run ended.
"""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING

import msgspec

from streamgraph.contract import NOTHING, Failure, Ref
from streamgraph.vocabulary.outcomes import Actor, RunStatus

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel
    from streamgraph.kernel._node import Node

_REASONS = {"paused": "resume", "backlog": "supervisor", "budget": "budget"}


class Conclusion(msgspec.Struct):
    status: RunStatus
    value: Ref | None = None
    error: Failure | None = None
    causes: tuple[int, ...] = ()
    results: list[str] = []  # The operators whose values make up `value`.
    position: int = 0  # Of the `RunClosing` record.
    finalizing: bool = False


def advance(kernel: Kernel) -> bool:
    """Take the next step towards the end, and say whether there was one."""
    if kernel.conclusion:
        return not kernel.ended and _advance_closing(kernel, kernel.conclusion)
    if kernel.unfinished:
        return False
    moving = kernel.unsettled and (kernel.active or kernel.wanting or kernel.timers.moving)
    if moving and not (kernel.has_detached and _only_background_moves(kernel)):
        return False
    if kernel.held and kernel.budgets.unblock():
        return True
    waiting_for = _waiting_for(kernel)
    if not kernel.quiescence or kernel.quiescence.data != {"waiting_for": waiting_for}:
        data = {"waiting_for": waiting_for}
        kernel.quiescence = kernel.record("GraphQuiescent", None, (kernel.position,), data=data)
        return True
    shortfall = _shortfall(kernel) if "budget" in waiting_for else None
    if kernel.holding or (kernel.supervision and kernel.supervision.deliberating):
        return False
    kernel.cause = kernel.quiescence.position
    if shortfall:
        close(kernel, Conclusion("budget_exhausted", error=shortfall))
    elif waiting_for:
        return bool(kernel.supervision and kernel.supervision.on_left_idle())
    else:
        close(kernel, _stuck(kernel) if kernel.unsettled else _judge(kernel))
    return True


def close(kernel: Kernel, conclusion: Conclusion, actor: Actor | None = None) -> None:
    if kernel.conclusion or kernel.holding:
        return
    kernel.conclusion, kernel.status = conclusion, "closing"
    causes, fields = (kernel.cause, *conclusion.causes), {"status": conclusion.status, "error": conclusion.error}
    kernel.cause = conclusion.position = kernel.record("RunClosing", None, causes, actor=actor, **fields).position
    for node in kernel.nodes.values():
        if not node.end and not node.spec.finalizer:
            node.abandon(f"the run is closing as {conclusion.status}", actor)


def failure(errors: list[Failure]) -> Conclusion:
    errors = list(dict.fromkeys(errors))
    message = "; ".join(map(str, errors[:5])) + (f"; and {len(errors) - 5} more" if len(errors) > 5 else "")
    exhausted = all(error.code == "budget_exhausted" for error in errors)
    error = errors[0] if len(errors) == 1 else Failure(errors[0].code, message)
    return Conclusion("budget_exhausted" if exhausted else "failed", error=error)


def _only_background_moves(kernel: Kernel) -> bool:
    running = (attempt.node for attempt in kernel.attempts.values() if not attempt.lent)
    return not kernel.timers.moving and all(node.in_background for node in chain(running, kernel.wanting))


def _waiting_for(kernel: Kernel) -> list[str]:
    awaited = {"outcome"} if any(not each.node.spec.detached for each in kernel.doubts.values()) else set()
    if kernel.unsettled:
        awaited |= {_REASONS[hold] for node, hold in kernel.held.items() if hold in _REASONS and not node.in_background}
        if kernel.questions:
            awaited.add("gate")
        if kernel.doubts:
            awaited.add("outcome")
        if kernel.supervision and kernel.supervision.escalations:
            awaited.add("supervisor")
    return sorted(awaited)


def _shortfall(kernel: Kernel) -> Failure | None:
    starved = (node for node, hold in kernel.held.items() if hold == "budget" and not node.in_background)
    return next(filter(None, map(kernel.budgets.shortfall, starved)), None)


def _stuck(kernel: Kernel) -> Conclusion:
    names = [node.name for node in kernel.nodes.values() if node.awaited]
    return Conclusion("blocked", error=Failure("stuck", f"nothing can move, but {', '.join(names[:5])} never ended"))


def _judge(kernel: Kernel) -> Conclusion:
    """How a run whose work has all settled went."""
    if failed := _unabsorbed(kernel, finalizers=False):
        return failed
    if (name := kernel.topology.output) is None:
        return Conclusion("completed", NOTHING)
    output = kernel.nodes[name]
    assert output.end
    if output.end.broken:
        status: RunStatus = "cancelled" if output.end.status == "cancelled" else "blocked"
        return Conclusion(status, error=output.end.error, causes=(output.end.cause,))
    return Conclusion("completed", output.value, None, (output.end.cause,), [name])


def _unabsorbed(kernel: Kernel, finalizers: bool) -> Conclusion | None:
    """The failures from which some path reaches the output or a dead end, meeting nothing that absorbs them."""
    failed = {
        node: end
        for node in kernel.nodes.values()
        if (end := node.end) and end.error and end.error.code != "cancelled" and end.status in ("failed", "blocked")
        if node.spec.finalizer == finalizers and not node.spec.detached
    }
    if not failed:
        return None
    output = kernel.topology.output
    stack = [node for node in kernel.nodes.values() if node.name == output or not (node.readers or node.excused)]
    exposed: set[Node] = set()
    while stack:
        node = stack.pop()
        if node not in exposed and node.end and node.end.status in ("failed", "blocked", "skipped"):
            exposed.add(node)
            sources = [port for port in node.inputs if port.edge.take != "failure"]
            stack += [kernel.nodes[port.source] for port in sources if port.upstream is kernel.nodes.get(port.source)]
    ends = [end for node, end in failed.items() if node in exposed]
    if not ends:
        return None
    conclusion = failure([end.error for end in ends if end.error])
    conclusion.causes = tuple(end.cause for end in ends if end.status == "failed")[:20]
    return conclusion


def _advance_closing(kernel: Kernel, conclusion: Conclusion) -> bool:
    if kernel.attempts:
        return False
    kernel.cause = conclusion.position
    finalizers = [node for node in kernel.nodes.values() if node.spec.finalizer] if not conclusion.finalizing else []
    if finalizers:
        conclusion.finalizing = True
        for node in finalizers:
            if not node.end:
                node.open()
        return True
    if not kernel.unsettled:
        _end(kernel, conclusion)
        return True
    awaited = kernel.questions or any(doubt.work.open for doubt in kernel.doubts.values())
    if awaited or kernel.wanting or kernel.unfinished or kernel.timers.moving:
        return False
    for node in kernel.nodes.values():
        if not node.end:
            node.cancel("nothing can move it")
    return True


def _end(kernel: Kernel, conclusion: Conclusion) -> None:
    causes = (conclusion.position,)
    if conclusion.finalizing and conclusion.status == "completed":
        conclusion = _unabsorbed(kernel, finalizers=True) or conclusion
    failures = sum(
        node.counts.get("failed", 0) if node.many else bool(node.end and node.end.status == "failed")
        for node in kernel.nodes.values()
    )
    data = {"failures": failures, "unknown_outcomes": len(kernel.doubts), "results": conclusion.results}
    data["revision"] = kernel.topology.revision
    data["many"] = len(conclusion.results) == 1 and kernel.nodes[conclusion.results[0]].many
    fields = {"status": conclusion.status, "value": conclusion.value, "error": conclusion.error}
    kernel.record("RunEnded", None, causes, usage=kernel.budgets.usage, data=data, **fields)
    kernel.status, kernel.ended = conclusion.status, True
