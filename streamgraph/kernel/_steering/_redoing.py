"""Controls that tell work something new, or have it done again."""

from __future__ import annotations

from typing import Any

from streamgraph.contract import WHOLE, Item
from streamgraph.kernel import _forks, _generations, _work
from streamgraph.kernel._advice import Advice, report_undelivered
from streamgraph.kernel._batch import Action, Batch, Refusal, listing
from streamgraph.kernel._node import Source
from streamgraph.vocabulary import controls as c
from streamgraph.vocabulary.plans import INPUT


def advise(batch: Batch, control: c.Advise) -> Action:
    if not batch.is_new(control.operator):
        node = batch.live_node(control.operator)
        if control.key in node.outputs or (control.key is not None and not node.many):
            raise Refusal(f"{node.name!r} has no item {control.key!r} left to do; leave out `key` to advise it all")
    _check_reader(batch, control.operator)

    def apply() -> None:
        _add_advice(batch, control)
        if (node := batch.kernel.nodes[control.operator]).end:
            report_undelivered(node)

    return apply


def request_more_evidence(batch: Batch, control: c.RequestMoreEvidence) -> Action:
    node = batch.node(control.operator)
    _check_reader(batch, node.name)
    batch.works(node, control.key)

    def apply() -> None:
        _add_advice(batch, control)
        works = [work for work in _work.select(node, control.key) if work.attempts]
        for work in works:
            if not work.open:
                work.invalid = True
            elif work.state in ("running", "escalated"):
                _work.withdraw(node, work)
        if works or node.end:
            _redo(batch, node)

    return apply


def _check_reader(batch: Batch, name: str) -> None:
    admitted = batch.revised.get(name) or batch.node(name).admitted
    if not admitted.effects:
        raise Refusal(f"{name!r} has no agent to read that; name an operator that has one")
    # An agent that does as it is told would then act on words that its approver never saw.
    if batch.needs_consent(admitted):
        raise Refusal(
            f"{name!r} acts on what gate {min(admitted.gates)!r} approves, so only a user may instruct it; "
            "advise an operator before the gate"
        )


def _add_advice(batch: Batch, control: c.Advise | c.RequestMoreEvidence) -> None:
    batch.kernel.nodes[control.operator].advice += (Advice(control.text, control.key, batch.kernel.cause),)


def invalidate_result(batch: Batch, control: c.InvalidateResult) -> Action:
    node = batch.node(control.operator)
    if not any(not work.open for work in batch.works(node, control.key)) and not (node.end and control.key is None):
        raise Refusal(f"{node.name!r} has no such result yet; advise or cancel_operator reach work under way")

    def apply() -> None:
        for work in _work.select(node, control.key):
            work.invalid = work.invalid or not work.open
        _redo(batch, node)

    return apply


def replace_result(batch: Batch, control: c.ReplaceResult) -> Action:
    kernel, node, key = batch.kernel, batch.node(control.operator), control.key
    if not node.agent_count:
        instead = "answer_gate" if node.admitted.shape.approved else "replace_input"
        raise Refusal(f"{node.name!r} has no agent whose result could be replaced; use {instead}")
    if key is None and any(node.works):
        raise Refusal(f"{node.name!r} has a result for each item; give a `key`, one of: {listing(node.works)}")
    if not (works := batch.works(node, key)):
        raise Refusal(f"{node.name!r} has no work yet, as its inputs are missing; replace_input supplies one")
    if works[0].state == "unknown":
        raise Refusal(f"the outcome of {node.name!r} is unknown; give its result with resolve_outcome")
    batch.check_fit(control.value, node.admitted.returns, f"the result given for {node.name!r}")

    def apply() -> None:
        work = node.works.get(key or "")
        if work and work.open:
            _work.settle(node, work, "completed", control.value, None, (kernel.cause,), actor=batch.actor)
        elif work:
            work.result, work.invalid = Item(work.key, "completed", control.value, kernel.cause), False
            _redo(batch, node)

    return apply


def retry_operator(batch: Batch, control: c.RetryOperator) -> Action:
    node, key = batch.node(control.operator), control.key

    def has_failed(text: str, ended: bool) -> bool:
        return (text in node.outputs and node.outputs[text].status == "failed") if node.many else ended

    def split() -> tuple[list[Any], list[Any], list[Any], bool]:
        works = _work.select(node, key)
        waiting = [work for work in works if work.state in ("escalated", "backoff")]
        broken = [work for work in works if not work.open and (work.result is None or work.result.broken)]
        ended = bool(key is None and node.end and node.end.status in ("failed", "cancelled"))
        # Its kind found fault with these results, though they were good in themselves.
        explained = {work.key.text for work in broken}
        spurned = [work for work in works if work.key.text not in explained and has_failed(work.key.text, ended)]
        return waiting, broken, spurned, ended

    batch.works(node, key)
    if not any(split()) and node.name not in batch.cancelled:
        raise Refusal(f"nothing there has failed or been cancelled; invalidate_result redoes {node.name!r} regardless")

    def apply() -> None:
        waiting, broken, spurned, ended = split()
        for work in waiting:
            escalated = work.state == "escalated"
            work.failures, work.causes = 0, (*work.causes, batch.kernel.cause)
            _work.requeue(node, work)
            if escalated:
                _forks.hold_if_repeated(node, work)
        for work in broken:
            work.result = None
        for work in spurned:
            work.invalid = True
        if broken or spurned or ended:
            _redo(batch, node, changes_values=False)

    return apply


def replace_input(batch: Batch, control: c.ReplaceInput) -> Action:
    kernel = batch.kernel
    if control.operator == INPUT:
        batch.check_fit(control.value, kernel.topology.plan.input, "the run's new input")

        def replace_run_input() -> None:
            nodes = _generations.restart(kernel, [kernel.input], ask_again=not batch.by_user)
            kernel.set_input(control.value, kernel.cause)
            _generations.resume(kernel, nodes)

        return replace_run_input

    node, index = batch.node(control.operator), control.index
    if node.spec.finalizer and not batch.by_user:
        raise Refusal(f"no budget or pause holds the finalizer {node.name!r}, so only a user may change its input")
    if index >= len(node.spec.inputs):
        raise Refusal(f"{node.name!r} has {len(node.spec.inputs)} input(s), counted from 0, so none at {index}")
    # What comes out of a gate is replaced in front of the gate, so that its person sees the new value.
    while (edge := node.spec.inputs[index]).take == "results" and edge.source in kernel.nodes:
        if not kernel.nodes[edge.source].admitted.shape.approved:
            break
        node, index = batch.node(edge.source), 0
    source = kernel.nodes.get(node.spec.inputs[index].source)
    if not batch.by_user and source and (gates := source.admitted.gates or source.admitted.shape.approved):
        names = source.name if gates is True else listing(sorted(source.admitted.gates))
        raise Refusal(
            f"that input has passed a gate ({names}); replace the gate's input, and the person is asked again"
        )
    shape = node.admitted.inputs[index]
    if not shape.many:
        batch.check_fit(control.value, shape.schema, f"the new input of {node.name!r}")
    elif (elements := kernel.verdicts.split(control.value)) is None:
        raise Refusal(f"input {index} of {node.name!r} has many values, so give a list")
    else:
        for element in elements:
            batch.check_fit(element, shape.schema, f"an item of the new input of {node.name!r}")

    def apply() -> None:
        stand_in = Source(kernel, node.spec.inputs[index].source)
        stand_in.end = Item(WHOLE, value=control.value, cause=kernel.cause)
        node.overrides = {**(node.overrides or {}), index: stand_in}
        _redo(batch, node)
        if source and not source.readers:
            source.excused = True

    return apply


def _redo(batch: Batch, source: Source, *, changes_values: bool = True) -> None:
    kernel = batch.kernel
    _generations.resume(kernel, _generations.restart(kernel, [source], ask_again=changes_values and not batch.by_user))
