"""Cancellation travels upstream: work stops once nobody is left to read it, for a whole operator or for one key."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from streamgraph.contract import Key
from streamgraph.kernel import _work

if TYPE_CHECKING:
    from streamgraph.kernel._node import Node
    from streamgraph.kernel._ports import Port

WHY = "nothing needs it any more"


def release_all(node: Node) -> None:
    for port in node.inputs:
        port.shut()
        if source := _stoppable(port):
            node.kernel.queue.append((partial(_stop, source), node.kernel.position))
    node.open_inputs = 0


def release_item(node: Node, key: Key) -> None:
    for port in node.inputs:
        source = _stoppable(port)
        if (
            source
            and source.needed == 1
            and port.keeps_keys
            and source.admitted.shape.origin == node.admitted.shape.origin
        ):
            node.kernel.queue.append((partial(stop_item, source, key), node.kernel.position))


def stop_item(node: Node, key: Key, cause: int) -> None:
    """The key is remembered, since its work may not have been declared yet."""
    if node.end:
        return
    node.kernel.cause = cause
    node.unwanted = node.unwanted or set()
    if key.text not in node.unwanted and node.admitted.kind.strict:
        release_item(node, key)
    node.unwanted.add(key.text)
    _work.cancel(node, _work.select(node, key.text), WHY, keep=False)


def _stop(node: Node, cause: int) -> None:
    if not node.end and not node.needed:
        node.kernel.cause = cause
        node.unneeded = True
        node.cancel(WHY)


def _stoppable(port: Port) -> Node | None:
    kernel = port.node.kernel
    source = kernel.nodes.get(port.source)
    return source if source is port.upstream and not source.end and source.name != kernel.topology.output else None
