"""Controls that only a user may send."""

from __future__ import annotations

from functools import partial

from streamgraph.contract import NOTHING
from streamgraph.kernel import _questions
from streamgraph.kernel._batch import Action, Batch, Refusal, listing
from streamgraph.vocabulary import controls as c


def answer_gate(batch: Batch, control: c.AnswerGate) -> Action:
    questions = batch.kernel.questions
    if not (question := _questions.find(batch.kernel, control.gate)):
        if (old := batch.kernel.lapsed.get(control.gate)) and old.work.open:
            raise Refusal(f"the attempt that asked {old.id} was interrupted; answer once it has asked again")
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
