"""Recomputes all that a kernel keeps count of. It costs the size of the run, and is meant for tests."""

from collections import Counter
from math import isclose

from streamgraph.kernel import _work
from streamgraph.kernel._kernel import Kernel
from streamgraph.kernel._lifecycle import Work
from streamgraph.kernel._node import Node


def check_invariants(kernel: Kernel) -> None:
    """Raise `AssertionError` if the bookkeeping is wrong. Call it between facts."""
    nodes, attempts = kernel.nodes, kernel.attempts.values()
    assert not kernel.queue and not kernel.past and not kernel.dirty, "the last fact has consequences left over"
    assert kernel.active == sum(not each.lent for each in attempts), "`active` is not the attempts that hold permits"
    assert nodes.keys() == kernel.topology.operators.keys(), "the operators are not those of the plan"
    assert not (kernel.ended and (attempts or kernel.questions)), "the run ended with an attempt or a question open"
    awaited = wanting = 0
    pressure: dict[str, int] = {}
    for node in nodes.values():
        awaited += node.awaited
        wanting += node.flow.wanted > 0
        for flow in node.flow.pressing:
            pressure[flow.node.name] = pressure.get(flow.node.name, 0) + 1
    assert kernel.unsettled == awaited, "`unsettled` is not the operators that the run waits for"
    assert len(kernel.wanting) == wanting, "`wanting` is not the operators that ask for permits"
    for node in nodes.values():
        assert node.flow.pressure == pressure.get(node.name, 0), f"{node.name}: `pressure` is not the full buffers"
        _check_node(kernel, node)
    for attempt in attempts:
        name, flow = attempt.node.name, attempt.node.flow
        assert attempt.fenced or attempt.work.attempt == attempt.id, f"{name}: an unfenced attempt has lost its work"
        waits = (attempt.id in flow.stalled) + (attempt.id in flow.returning) + (attempt.question in kernel.questions)
        assert waits == (attempt.lent and not attempt.interrupted), f"{name}: an attempt waits for {waits} things"
    for id, question in kernel.questions.items():
        assert (question.attempt or question.work).question == id, f"nothing waits for question {id}"
    for work in kernel.supervision.escalations if kernel.supervision else ():
        assert work.state == "escalated", f"{work.state} work is listed as escalated"
    _check_accounts(kernel)


def _check_node(kernel: Kernel, node: Node) -> None:
    name, flow = node.name, node.flow
    works = [work for work in _work.select(node, None) if work.open]
    assert node.pending == len(works), f"{name}: `pending` is not its open work"
    if node.history:
        works += node.history.running()
    queued = 0
    for work in works:
        queued += work.state == "queued"
        assert _is_attended(kernel, node, work), f"{name}: nothing will ever move its {work.state} work"
    assert flow.queued == queued, f"{name}: `queued` is not its queued work"
    assert not (node.end and (works or node.awaited)), f"{name}: it has ended, but has open work or is awaited"
    assert flow.wanted <= queued + len(flow.returning), f"{name}: it asks for more permits than it has work"
    assert (node in kernel.wanting) == (flow.wanted > 0), f"{name}: `wanting` disagrees with its demand"
    assert not queued or flow.wanted or node in kernel.held, f"{name}: its queued work neither asks nor is held"
    assert queued or node not in kernel.held, f"{name}: it is held with nothing queued"
    assert node.needed == sum(port.live for port in node.readers), f"{name}: `needed` is not its live readers"
    if node.inputs and not node.end:
        assert node.open_inputs == sum(port.live for port in node.inputs), f"{name}: `open_inputs` is miscounted"
    if node.outputs or node.counts:
        statuses = Counter(item.status for item in node.outputs.values())
        assert statuses.items() == node.counts.items(), f"{name}: `counts` is not the statuses of its items"


def _is_attended(kernel: Kernel, node: Node, work: Work) -> bool:
    match work.state:
        case "queued":
            return work in (node.flow.ready or ())
        case "running":
            return work.attempt in kernel.attempts
        case "backoff":
            return work.timer in kernel.timers.moving
        case "asking":
            return work.question in kernel.questions
        case "unknown":
            return any(doubt.work is work for doubt in kernel.doubts.values())
        case "escalated":
            return kernel.supervision is not None and work in kernel.supervision.escalations
    return False


def _check_accounts(kernel: Kernel) -> None:
    reservations = [attempt.reservation for attempt in kernel.attempts.values() if attempt.reservation]
    for scope, account in kernel.budgets.accounts.items():
        own = [each.amounts for each in reservations if account in each.accounts]
        assert account.running == len(own), f"the budget of {scope}: `running` is not its attempts"
        for unit, amount in account.reserved.items():
            actual = sum(amounts.get(unit, 0) for amounts in own)
            assert isclose(amount, actual, abs_tol=1e-6), f"the budget of {scope}: `reserved` {unit} are miscounted"
