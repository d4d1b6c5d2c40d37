"""The rule for each control. A rule changes nothing: it raises `Refusal`, or returns the action that applies it.

An action may find that an earlier one of its batch has already ended its target, and then does nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from streamgraph.contract import NOTHING, WHOLE, Failure, Item, record_of
from streamgraph.kernel import _attempts, _closing, _generations, _questions, _work
from streamgraph.kernel._advice import Advice
from streamgraph.kernel._batch import Action, Batch, Refusal, listing
from streamgraph.kernel._budgets import RUN, UNITS
from streamgraph.kernel._node import Node, Source
from streamgraph.values import stow
from streamgraph.vocabulary import controls as c
from streamgraph.vocabulary.plans import INPUT


def _why(batch: Batch, control: c.Control, verb: str) -> str:
    return f"{verb} by {batch.actor}" + (f": {control.reason}" if control.reason else "")


def _interrupt_external(batch: Batch, node: Node | None, key: str | None = None) -> None:
    for attempt in batch.kernel.attempts.values():
        if attempt.fenced and node in (None, attempt.node) and key in (None, attempt.work.key.text):
            _attempts.interrupt(attempt)


def _redo(batch: Batch, source: Source, *, changes_values: bool = True) -> None:
    kernel = batch.kernel
    _generations.resume(kernel, _generations.restart(kernel, [source], ask_again=changes_values and not batch.by_user))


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
        why = _why(batch, control, "cancelled")
        if key is None:
            node.cancel(why, batch.actor)
        else:
            _work.cancel(node, _work.select(node, key), why, batch.actor)
        if control.force:
            _interrupt_external(batch, node, key)

    return apply


def _subgraph(batch: Batch, control: c.SubgraphControl) -> Callable[[], list[Node]]:
    nodes = batch.kernel.nodes

    def members() -> list[Node]:
        if control.operator is None:
            return [node for node in nodes.values() if control.group in (None, *node.admitted.groups)]
        found = [nodes[control.operator]] if control.operator in nodes else []
        known = set(found)
        for node in found:
            readers = {port.node: None for port in node.readers if port.node not in known}
            known.update(readers)
            found += readers
        return found

    if control.operator and control.group:
        raise Refusal(f"{control.type} takes an operator or a group, not both")
    if control.operator and not batch.is_new(control.operator):
        batch.node(control.operator)
    if control.group:
        _check_group(batch, control.group)
    latest = max((node.flow.pause_version for node in members()), default=0)
    if control.version is not None and control.version <= latest:
        raise Refusal(f"{control.type} has version {control.version}, but {latest} has been applied; send a higher one")
    return members


def _check_group(batch: Batch, group: str) -> None:
    operators = [*batch.kernel.topology.operators.values(), *filter(None, batch.revised.values())]
    groups = {name: None for admitted in operators for name in admitted.groups}
    if group not in groups:
        raise Refusal(f"there is no group {group!r}; there are {listing(groups)}")


def pause_or_resume(batch: Batch, control: c.PauseSubgraph | c.ResumeSubgraph) -> Action:
    kernel, members, pausing = batch.kernel, _subgraph(batch, control), isinstance(control, c.PauseSubgraph)

    def by_user(node: Node) -> bool:
        return node.flow.paused_by is not None and node.flow.paused_by.kind == "user"

    if not pausing and not batch.by_user and any(map(by_user, members())):
        raise Refusal("a user paused part of that, so only a user may resume it")

    def apply() -> None:
        nodes, cause = members(), kernel.cause
        version = control.version or max((node.flow.pause_version for node in nodes), default=0) + 1
        for node in nodes:
            flow, was_paused = node.flow, node.flow.paused_by is not None
            flow.pause_version = version
            flow.paused_by = (flow.paused_by if by_user(node) else batch.actor) if pausing else None
            flow.touch()
            if was_paused != pausing:
                fields = {"data": {"version": version}, "actor": batch.actor}
                kernel.record("OperatorPaused" if pausing else "OperatorResumed", node.name, (cause,), **fields)

    return apply


def change_priority(batch: Batch, control: c.ChangePriority) -> Action:
    if not batch.is_new(control.operator):
        batch.live_node(control.operator)

    def apply() -> None:
        flow = batch.kernel.nodes[control.operator].flow
        flow.priority = control.priority
        flow.touch()

    return apply


def _add_advice(batch: Batch, control: c.Advise | c.RequestMoreEvidence) -> None:
    batch.kernel.nodes[control.operator].advice += (Advice(control.text, control.key, batch.kernel.cause),)


def _with_agent(node: Node) -> Node:
    if not node.agent_count:
        raise Refusal(f"{node.name!r} has no agent to read that; name an operator that has one")
    return node


def advise(batch: Batch, control: c.Advise) -> Action:
    if not batch.is_new(control.operator):
        _with_agent(batch.live_node(control.operator))
    return partial(_add_advice, batch, control)


def request_more_evidence(batch: Batch, control: c.RequestMoreEvidence) -> Action:
    node = _with_agent(batch.node(control.operator))
    batch.works(node, control.key)

    def apply() -> None:
        _add_advice(batch, control)
        works = [work for work in _work.select(node, control.key) if work.attempts]
        for work in works:
            if not work.open:
                work.invalid = True
            elif work.state == "running":
                _work.withdraw(node, work)
        if works or node.end:
            _redo(batch, node)

    return apply


def invalidate_result(batch: Batch, control: c.InvalidateResult) -> Action:
    node = batch.node(control.operator)
    if not any(not work.open for work in batch.works(node, control.key)) and not (node.end and control.key is None):
        raise Refusal(f"{node.name!r} has no such result yet; advise or cancel_operator reach work under way")

    def apply() -> None:
        for work in _work.select(node, control.key):
            work.invalid = work.invalid or not work.open
        _redo(batch, node)

    return apply


def retry_operator(batch: Batch, control: c.RetryOperator) -> Action:
    node, key = batch.node(control.operator), control.key

    def split() -> tuple[list[Any], list[Any], bool]:
        works = _work.select(node, key)
        waiting = [work for work in works if work.state in ("escalated", "backoff")]
        broken = [work for work in works if not work.open and (work.result is None or work.result.broken)]
        return waiting, broken, bool(key is None and node.end and node.end.status in ("failed", "cancelled"))

    batch.works(node, key)
    if not any(split()) and node.name not in batch.cancelled:
        raise Refusal(f"nothing there has failed or been cancelled; invalidate_result redoes {node.name!r} regardless")

    def apply() -> None:
        waiting, broken, ended = split()
        for work in waiting:
            work.failures, work.causes = 0, (*work.causes, batch.kernel.cause)
            _work.requeue(node, work)
        for work in broken:
            work.result = None
        if ended and not broken:  # Its kind found fault with results that were good in themselves.
            for work in _work.select(node, key):
                work.invalid = not node.many or node.outputs.get(work.key.text, Item(WHOLE)).status == "failed"
        if broken or ended:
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
    if index >= len(node.spec.inputs):
        raise Refusal(f"{node.name!r} has {len(node.spec.inputs)} input(s), so there is none at index {index}")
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


def accept_partial_result(batch: Batch, control: c.AcceptPartialResult) -> Action:
    kernel, node = batch.kernel, batch.node(control.operator)
    if node.end and not node.end.broken:
        raise Refusal(f"{node.name!r} ended as {node.end.status} at position {node.end.cause}: nothing is missing")
    if node.spec.finalizer:
        raise Refusal(f"{node.name!r} is a finalizer, and has nothing before the run closes")
    batch.spare_gate(node)

    def apply() -> None:
        cause, why = kernel.cause, _why(batch, control, "left out")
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


def set_budget(batch: Batch, control: c.SetBudget) -> Action:
    budgets, terms = batch.kernel.budgets, control.budget.model_dump(exclude_unset=True, exclude_none=True)
    scope = f"operator {control.operator}" if control.operator else f"group {control.group}" if control.group else RUN
    if control.operator and control.group:
        raise Refusal("set_budget takes an operator or a group, not both")
    if control.operator and not batch.is_new(control.operator):
        batch.node(control.operator)
    if control.group:
        _check_group(batch, control.group)
    if not terms or (scope != RUN and "activations" in terms):
        raise Refusal(f"give at least one of {', '.join(UNITS)} or seconds, or activations for the run")
    if "usd" in terms:
        topology = batch.kernel.topology
        for agent in {name: None for each in topology.operators.values() for name in each.spec.agents}:
            if topology.grants.agents[agent].unpriced:
                raise Refusal(f"agent {agent!r} has no known price, so no money budget can hold; limit tokens")
    for unit, amount in terms.items():
        limit = budgets.run.terms.get(unit)
        if unit == "on_exhausted":
            if not batch.by_user and (scope == RUN or amount == "hold"):
                raise Refusal("only a user may decide that work waits for a user; leave out on_exhausted")
        elif limit is not None and amount > limit and not (scope == RUN and batch.by_user):
            raise Refusal(f"the run's budget is {limit} {unit}, and only a user may raise that")
    return partial(budgets.set, scope, control.budget)


def answer_gate(batch: Batch, control: c.AnswerGate) -> Action:
    questions = batch.kernel.questions
    if not (question := questions.get(control.gate)):
        raise Refusal(f"no gate {control.gate!r} is open; the open ones are: {listing(questions)}")
    batch.claim(question.id, f"gate {question.id}")
    approvers, supplying = question.terms.approvers, control.decision == "supply"
    if approvers and batch.actor.name not in approvers:
        raise Refusal(f"only {listing(approvers)} may answer {question.id}, and this is {batch.actor}")
    if supplying != (control.value is not None) or (supplying and question.terms.topic != "gate"):
        raise Refusal("a value goes with the decision `supply`, which only a gate operator takes")
    if supplying:
        batch.check_fit(control.value, question.schema, "the supplied value")
    elif control.decision == "approve" and question.terms.topic == "gate":
        batch.check_fit(question.subject, question.node.spec.output, "the gate wants a value supplied, as its subject")
    return partial(_questions.answer, question, control.decision, control.value, batch.actor)


def resolve_outcome(batch: Batch, control: c.ResolveOutcome) -> Action:
    node, doubts = batch.node(control.operator), batch.kernel.doubts.values()
    found = [each for each in doubts if each.node is node and control.key in (None, each.work.key.text)]
    if len({each.work.key.text for each in found}) != 1:
        names = (f"{each.node.name}[{key}]" if (key := each.work.key.text) else each.node.name for each in doubts)
        raise Refusal(f"name exactly one unknown outcome by operator and key; they are: {listing(names)}")
    doubt, value = found[0], control.value or NOTHING
    batch.claim(doubt.position, f"the outcome of {node.name}")
    if control.decision == "completed" and doubt.work.open:
        batch.check_fit(value, node.admitted.returns, f"the result given for {node.name!r}")
    return partial(_questions.resolve, doubt, control.decision, value, batch.actor)


def tell_supervisor(batch: Batch, control: c.TellSupervisor) -> Action:
    if not batch.kernel.supervision or batch.kernel.supervision.retired:
        raise Refusal("this run has no supervisor to tell; advise reaches an operator's agent")
    return lambda: None


def finish(batch: Batch, control: c.Finish) -> Action:
    kernel, output = batch.kernel, batch.kernel.topology.output
    nodes = [batch.node(name) for name in control.results or ([output] if output else [])]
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
        error = Failure("cancelled", _why(batch, control, "stopped"))
        if kernel.conclusion:
            for node in kernel.nodes.values():
                node.abandon(error.message, batch.actor)
        _closing.close(kernel, _closing.Conclusion("cancelled", error=error), batch.actor)
        if control.force:
            _interrupt_external(batch, None)

    return apply


RULES: dict[type[c.Control], Callable[[Batch, Any], Action]] = {
    c.CancelOperator: cancel_operator,
    c.PauseSubgraph: pause_or_resume,
    c.ResumeSubgraph: pause_or_resume,
    c.ChangePriority: change_priority,
    c.Advise: advise,
    c.RequestMoreEvidence: request_more_evidence,
    c.ReplaceInput: replace_input,
    c.InvalidateResult: invalidate_result,
    c.RetryOperator: retry_operator,
    c.AcceptPartialResult: accept_partial_result,
    c.TellSupervisor: tell_supervisor,
    c.SetBudget: set_budget,
    c.AnswerGate: answer_gate,
    c.ResolveOutcome: resolve_outcome,
    c.Finish: finish,
    c.Stop: stop,
}
