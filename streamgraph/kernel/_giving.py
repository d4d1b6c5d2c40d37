"""An operator's output: each item and its one end are recorded, passed to its readers, and held to its policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from streamgraph.contract import NOTHING, WHOLE, Failure, Item, Key
from streamgraph.kernel import _advice, _closing, _work
from streamgraph.kernel._ports import AT_ONCE
from streamgraph.values import stow
from streamgraph.vocabulary.outcomes import POLICY, Actor
from streamgraph.vocabulary.records import ITEM_RECORDS, TERMINAL_RECORDS

if TYPE_CHECKING:
    from streamgraph.kernel._node import Node


def give(node: Node, item: Item, causes: Sequence[Item], notes: dict[str, Any]) -> None:
    if node.end:
        return
    # An agent's result has been checked by the host.
    if not node.agent_count and node.spec.output and item.status == "completed":
        misfit = node.kernel.verdicts.misfit(item.value, node.spec.output)
        item = item.failing("invalid_output", misfit) if misfit else item
    if not node.many and node.accepting and item.broken:
        item = Item(WHOLE, "skipped", cause=item.cause)
    item = _publish(node, item, causes, notes) if node.many else conclude(node, item, causes=causes, notes=notes)
    known = node.accepted is None or node.accepting or (item.key.text, item.error) in node.accepted
    if not known and item.status in ("failed", "blocked"):
        node.partial = node.admitted.on_failure == "partial"
    if item.status == "failed" and not node.accepting:
        _apply_policy(node, item)


def finish(node: Node, tolerant: bool) -> None:
    counts = node.counts
    ends = [] if tolerant and node.outputs else [port.end for port in node.inputs if port.end]
    broken = next((end for end in ends if end.broken), None)
    if node.accepting or (node.partial and "completed" in counts):
        end = Item(WHOLE)
    elif "failed" in counts:
        end = _failure(node)
    elif broken:
        end = broken.tombstone(WHOLE)
    elif node.partial and "blocked" in counts:
        end = Item(WHOLE, "blocked", error=node.errors[0])
    elif "completed" not in counts and any(end.status == "skipped" for end in ends):
        end = Item(WHOLE, "skipped")
    else:
        end = Item(WHOLE)
    conclude(node, end)


def _record(
    node: Node, item: Item, causes: Sequence[Item], notes: dict[str, Any] | None, actor: Actor | None, terminal: bool
) -> Item:
    """Record an item or the end, and give it back with that record as its cause."""
    kernel = node.kernel
    type = (TERMINAL_RECORDS if terminal else ITEM_RECORDS)[item.status]
    if node.fresh and node.fresh[0] is item and item.cause == kernel.position:
        # The usual case is a result passed on as it is. One record then serves for both, which saves a third.
        record = node.fresh[1]
        record.type = type
    else:
        error = item.error
        if item.status == "failed" and not (error and error.operator):
            error = replace(error or Failure("failed", "failed"), operator=node.name, key=item.key.text or None)
        has_value = item.status == "completed" and not (terminal and node.many)
        value = stow(item.value, kernel.verdicts.blobs) if has_value else None
        fields = {"key": item.key.text or None, "status": item.status, "value": value, "error": error}
        record = kernel.record(type, node.name, node.causes_of(causes or [item]), actor=actor, **fields)
        branch = item.branch if node.admitted.shape.branches else node.admitted.branch
        item = Item(item.key, item.status, value or NOTHING, record.position, error, branch)
    if item.branch:
        notes = {**(notes or {}), "branch": item.branch}
    if notes:
        record.data = {**(record.data or {}), **notes}
    return item


def _publish(
    node: Node, item: Item, causes: Sequence[Item] = (), notes: dict[str, Any] | None = None, actor: Actor | None = None
) -> Item:
    text = item.key.text
    if not text or text in node.outputs:
        raise ValueError(f"operator {node.name!r} must give each item a key of its own, but used {text!r}")
    node.outputs[text] = item = _record(node, item, causes, notes, actor, False)
    node.counts[item.status] = node.counts.get(item.status, 0) + 1
    if item.error and item.status != "cancelled":
        node.errors = sorted([*node.errors, item.error], key=lambda error: error.operator != node.name)[:3]
    for port in node.readers:
        if port.edge.take != "messages":
            node.kernel.queue.append((port.feed, item))
    return item


def conclude(
    node: Node,
    end: Item,
    actor: Actor | None = None,
    causes: Sequence[Item] = (),
    notes: dict[str, Any] | None = None,
) -> Item:
    if node.end:
        return node.end
    kernel = node.kernel
    if node.pending or node.history or kernel.unfinished:
        for key in _work.withdraw_all(node) + _owed(node):
            if node.many and key.text not in node.outputs:
                error = Failure("cancelled", end.error.message if end.error else "not needed", node.name, key.text)
                _publish(node, Item(key, "cancelled", error=error), actor=actor)
    if node.many:
        notes = {"items": dict(node.counts)}
    node.end = end = _record(node, end if end.key is WHOLE else replace(end, key=WHOLE), causes, notes, actor, True)
    node.retire()
    for port in node.inputs:
        if len(port.items) > AT_ONCE:  # That frees much, but not yet: the kind may be in the middle of a hook.
            kernel.queue.append((dict.clear, port.items))
    if node.advice:
        _advice.report_undelivered(node)
    for port in node.readers:
        if port.late and kernel.past:
            kernel.catch_up(end.cause, port.close, end)  # Not before all that it has missed.
        else:
            kernel.queue.append((port.close, end))
    return end


def _owed(node: Node) -> list[Key]:
    """Items that it was expected to give for the rest of a long list, if anyone is left who would miss them."""
    kernel = node.kernel
    ports = [port for port in node.inputs if port in kernel.unfinished] if node.size else []
    if ports and ((node.needed and not kernel.conclusion) or any(it.spec.finalizer for it in kernel.nodes.values())):
        return [key for port in ports for key in port.undelivered()]
    return []


def _failure(node: Node) -> Item:
    failed = node.counts["failed"]
    errors = [error for error in node.errors if error.operator == node.name]
    details = "; ".join(f"[{error.key}] {error.message}" for error in errors) + ("; ..." if failed > 3 else "")
    message = f"{failed} of {node.size or len(node.outputs)} items failed: {details}"
    return Item(WHOLE, "failed", error=Failure(errors[0].code if errors else "failed", message, node.name))


def _apply_policy(node: Node, failed: Item) -> None:
    limit, fast = node.spec.max_failures, node.admitted.on_failure == "fail_fast"
    node.kernel.cause = failed.cause
    if node.many and (fast or (limit is not None and node.counts["failed"] > limit)):
        conclude(node, _failure(node), POLICY)
    if fast:
        _closing.close(node.kernel, _closing.failure([failed.error] if failed.error else []), POLICY)
