"""Controls that end work early: an item, an operator or the run."""

from __future__ import annotations

from functools import partial

from streamgraph.contract import NOTHING, WHOLE, Failure, Item, record_of
from streamgraph.kernel import _attempts, _closing, _generations, _work
from streamgraph.kernel._batch import Action, Batch, Refusal, listing
from streamgraph.kernel._node import Node
from streamgraph.values import stow
from streamgraph.vocabulary import controls as c


def cancel_operator(batch: Batch, control: c.CancelOperator) -> Action:
    node, key = batch.node(control.operator), control.key
    draining = control.force and any(attempt.node is node for attempt in batch.kernel.attempts.values())
    if not draining:
        batch.live_node(node.name)
        if key is not None and not any(work.open for work in batch.works(node, key)):
            raise Refusal(f"item {key!r} of {node.name!r} has already settled")
    batch.spare_gate(node)
    batch.cancelled.add(node.name)

    def apply() -> None:
        why = batch.why(control, "cancelled")
        if key is None:
            node.cancel(why, batch.actor)
        else:
            _work.cancel(node, _work.select(node, key), why, batch.actor)
        if control.force:
            _interrupt_external(batch, node, key)

    return apply


def accept_partial_result(batch: Batch, control: c.AcceptPartialResult) -> Action:
    kernel, node = batch.kernel, batch.node(control.operator)
    if node.end and not node.end.broken:
        raise Refusal(f"{node.name!r} ended as {node.end.status} at position {node.end.cause}: nothing is missing")
    if node.spec.finalizer:
        raise Refusal(f"{node.name!r} is a finalizer, and has nothing before the run closes")
    batch.spare_gate(node)

    def apply() -> None:
        cause, why = kernel.cause, batch.why(control, "left out")
        restarted = _generations.restart(kernel, [node]) if node.end else []
        node.partial = node.accepting = True
        _generations.resume(kernel, restarted)
        for work in _work.select(node, None):
            if escalation := kernel.supervision and kernel.supervision.escalations.get(work):
                _work.fail(node, work, escalation[1], (cause,), batch.actor)
        kernel.cause = cause
        if node.many or not restarted:
            _work.cancel(node, _work.select(node, None), why, batch.actor)
        for port in node.inputs:
            missing = Item(WHOLE, "cancelled", cause=cause, error=Failure("cancelled", why, port.source))
            port.cut(Item(WHOLE, cause=cause) if port.many else missing)
        node.release_inputs()

    return apply


def finish(batch: Batch, control: c.Finish) -> Action:
    kernel, output = batch.kernel, batch.kernel.topology.output
    nodes = [batch.node(name) for name in dict.fromkeys(control.results or filter(None, [output]))]
    for node in nodes:
        if not node.end or node.end.broken:
            done = (each.name for each in kernel.nodes.values() if each.end and each.end.status == "completed")
            raise Refusal(f"{node.name!r} has not completed; these have: {listing(done)}")
        if output and not batch.by_user and (skipped := _gates(kernel.nodes[output]) - _gates(node)):
            raise Refusal(f"finishing with {node.name!r} would go around {listing(sorted(skipped))}; only a user may")
    values = {node.name: node.value for node in nodes}
    value = stow(record_of(values), kernel.verdicts.blobs) if len(nodes) > 1 else next(iter(values.values()), NOTHING)
    causes = tuple(node.end.cause for node in nodes if node.end)
    return partial(
        _closing.close, kernel, _closing.Conclusion("completed", value, None, causes, [*values]), batch.actor
    )


def _gates(node: Node) -> frozenset[str]:
    return node.admitted.gates | ({node.name} if node.admitted.shape.approved else set())


def stop(batch: Batch, control: c.Stop) -> Action:
    kernel = batch.kernel

    def apply() -> None:
        error = Failure("cancelled", batch.why(control, "stopped"))
        if kernel.conclusion:
            for node in kernel.nodes.values():
                node.abandon(error.message, batch.actor)
        _closing.close(kernel, _closing.Conclusion("cancelled", error=error), batch.actor)
        if control.force:
            _interrupt_external(batch, None)

    return apply


def _interrupt_external(batch: Batch, node: Node | None, key: str | None = None) -> None:
    for attempt in batch.kernel.attempts.values():
        if attempt.fenced and node in (None, attempt.node) and key in (None, attempt.work.key.text):
            _attempts.interrupt(attempt)
