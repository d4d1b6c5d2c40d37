"""Generations: starting operators afresh without reopening a stream or paying twice.

A new generation throws away an operator's state and replays its inputs to a new instance of its kind, which declares
work as if for the first time. `History` then answers from the past wherever the inputs are the same. Work that is
running meanwhile goes on, parked, until the new generation claims it or turns out not to want it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from streamgraph.contract import Ref
from streamgraph.kernel import _forks, _work
from streamgraph.kernel._effects import effects_with_same_inputs, note_effect
from streamgraph.kernel._lifecycle import Work
from streamgraph.kernel._node import Node, Source
from streamgraph.vocabulary.plans import OperatorSpec

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel


class History:
    """The work of an operator's earlier generations."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._by_key: dict[tuple[str, int], Work] = {}
        self._by_inputs: dict[tuple[int, int, tuple[Ref, ...]], list[Work]] = {}
        self._open: list[Work] = []
        self._acted: dict[tuple[str, int], list[Work]] = {}  # By key, all that had effects, whatever came after.

    def park(self, works: list[Work]) -> None:
        for work in works:
            work.parked = True
            self._by_key[work.key.text, work.step] = work
            if work.effects:
                self._acted.setdefault((work.key.text, work.step), []).append(work)
            self._by_inputs.setdefault((work.agent, work.step, work.arguments), []).append(work)
        self._open = list(dict.fromkeys(work for work in [*self._open, *works] if work.open))

    def invalidate(self) -> None:
        """Reuse nothing. What it did to the world is still remembered."""
        for work in self.running():
            _work.withdraw(self._node, work)
        for work in self.works():
            work.invalid = True

    def works(self) -> list[Work]:
        return [*self._by_key.values(), *(work for works in self._by_inputs.values() for work in works)]

    def running(self) -> list[Work]:
        return [work for work in self._open if work.parked and work.open]

    def carry_over(self, work: Work) -> tuple[Work, tuple[str, ...]]:
        """The work to go on with, and any earlier effects that it would repeat."""
        previous = self._by_key.get((work.key.text, work.step))
        same = previous and previous.parked and (previous.agent, previous.arguments) == (work.agent, work.arguments)
        if previous and same and previous.open and not previous.invalid:
            previous.parked, previous.key = False, work.key
            return previous, ()
        if previous and previous.parked and previous.open:
            _work.withdraw(self._node, previous)
        donor = (None if previous and previous.invalid else previous) if same else self._moved(work)
        if donor is None:
            acted = [*self._acted.get((work.key.text, work.step), ()), *([previous] if previous else ())]
            effects = next((each.effects for each in reversed(acted) if each.effects), ())
            return work, effects or effects_with_same_inputs(self._node, work)
        donor.parked = False  # One result serves one item: two equal payments are still two.
        work.result, work.messages, work.checkpoint = donor.result, donor.messages, donor.checkpoint
        work.generation, work.attempts, work.runtime_id = donor.generation, donor.attempts, donor.runtime_id
        work.journal, work.covered = donor.journal and [*donor.journal], donor.covered and [*donor.covered]
        for label in donor.effects:
            note_effect(self._node, work, None if label == self._node.name else label)
        work.exposed = donor.exposed
        return work, donor.effects if donor.exposed else ()

    def _moved(self, work: Work) -> Work | None:
        """Completed work with the same inputs, under another key or from further back."""
        candidates = self._by_inputs.get((work.agent, work.step, work.arguments), [])
        while candidates:
            found = candidates.pop()
            movable = not found.messages or found.key.text == work.key.text  # A message's key holds its item's.
            if found.parked and not found.invalid and movable and found.result and found.result.status == "completed":
                return found
        return None


def restart(kernel: Kernel, roots: Iterable[Source], *, revising: bool = False, ask_again: bool = False) -> list[Node]:
    """Start a new generation of these operators and of all that has heard from them. Pass the result to `resume`.

    A revision leaves completed operators alone. With `ask_again`, a change that reaches guarded work other than
    through its gate voids the gate's approvals.
    """
    nodes = _affected(kernel, list(roots), spare_completed=revising, ask_again=ask_again)
    cause = kernel.cause
    _forks.distrust_keys(kernel, nodes)
    for node in nodes:
        detach(node)
        node.history = node.history or History(node)
        node.history.park(_work.select(node, None))
    for node in nodes:
        admitted = kernel.topology.operators[node.name]
        if admitted.spec is not node.spec:
            node.overrides, node.accepted, node.flow.priority = None, None, admitted.spec.priority
            if node.history and substance(admitted.spec) != substance(node.spec):
                node.history.invalidate()
        node.reset(admitted)
        data = {"generation": node.generation}
        node.opened_by = kernel.record("GenerationStarted", node.name, (cause,), data=data).position
    return nodes


def resume(kernel: Kernel, nodes: list[Node]) -> None:
    """Let the restarted operators catch up, and drop the waiting work that they no longer declare."""
    cause = kernel.cause
    for node in nodes:
        node.open()
    kernel.drain()
    kernel.cause = cause
    for node in nodes:
        for work in node.history.running() if node.history else ():
            if work.state not in ("running", "unknown"):
                _work.withdraw(node, work)
    kernel.quiescence = None


def detach(node: Node) -> None:
    node.retire()
    for port in node.inputs:
        port.upstream.readers.pop(port, None)


def substance(spec: OperatorSpec) -> tuple[object, ...]:
    """What a result depends on besides its inputs."""
    return spec.kind, spec.agent, spec.objective, spec.output, spec.context, spec.tools, spec.workspace


def _affected(kernel: Kernel, roots: list[Source], *, spare_completed: bool, ask_again: bool) -> list[Node]:
    found: dict[Source, None] = dict.fromkeys(roots)
    stack: list[Source] = list(roots)

    def reach(node: Node, passed: frozenset[str]) -> None:
        for name in sorted(node.admitted.gates - passed - {node.name}) if ask_again else ():
            gate = kernel.nodes[name]
            for work in _work.select(gate, None):
                work.invalid = True
            reach(gate, gate.admitted.gates)
        if node not in found:
            found[node] = None
            stack.append(node)

    def spread() -> list[Node]:
        while stack:
            source = stack.pop()
            if not (source.end or source.outputs or source.messages or source.size is not None):
                continue
            passed = source.admitted.gates | {source.name} if isinstance(source, Node) else frozenset()
            for reader in [port.node for port in source.readers]:
                status = reader.end and reader.end.status
                stays = (status == "cancelled" and not reader.unneeded) or (status == "completed" and spare_completed)
                if not stays:
                    reach(reader, passed)
        return [node for node in found if isinstance(node, Node)]

    for root in roots:
        if isinstance(root, Node):
            reach(root, frozenset())
    while revived := revivals(kernel, nodes := spread()):
        found.update(dict.fromkeys(revived))
        for reader in [port.node for source in revived for port in source.readers if port.live]:
            reach(reader, reader.admitted.gates)  # Or it would hear everything a second time.
    return nodes


def revivals(kernel: Kernel, nodes: list[Node]) -> list[Node]:
    """Operators upstream of these that were cancelled only because nothing needed them."""
    known, found, stack = set(nodes), [], list(nodes)
    while stack:
        for edge in kernel.topology.operators[stack.pop().name].spec.inputs:
            source = kernel.nodes.get(edge.source)
            if source and (source.unneeded or source.unwanted) and source not in known:
                known.add(source)
                found.append(source)
                stack.append(source)
    return found
