"""What only a user may decide: gates, permissions, repeating an effect, and unknown outcomes.

A question's id holds the position at which it was asked, so an answer can only ever apply to what was shown there.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

import msgspec

from streamgraph.contract import NOTHING, Failure, Ref, list_of
from streamgraph.kernel import _attempts, _work
from streamgraph.kernel._lifecycle import Attempt, Work
from streamgraph.values import stow
from streamgraph.vocabulary.outcomes import POLICY, Actor
from streamgraph.vocabulary.plans import Schema

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel
    from streamgraph.kernel._node import Node


class Terms(msgspec.Struct, frozen=True):
    topic: Literal["gate", "permission", "repeat"]
    prompt: str | None = None
    approvers: tuple[str, ...] = ()
    deadline: float | None = None
    default: Literal["approve", "reject"] | None = None


class Question(msgspec.Struct):
    id: str
    position: int
    node: Node
    work: Work
    subject: Ref
    terms: Terms
    attempt: Attempt | None = None  # The one that asks for permission.

    def repeats(self, other: Question) -> bool:
        return self.work is other.work and (self.subject, self.terms) == (other.subject, other.terms)

    @property
    def schema(self) -> Schema | None:
        """What the value that goes on must fit."""
        return self.node.admitted.shape.schema if self.terms.topic == "gate" else None


class Doubt(msgspec.Struct):
    position: int
    node: Node
    work: Work
    error: Failure


def ask(node: Node, work: Work, terms: Terms) -> None:
    work.move("ask")
    node.started = True
    question = _open(node, work, work.arguments[0], terms, work.causes)
    work.question = question.id
    if terms.deadline:
        work.timer = node.kernel.timers.set(node.kernel.now + terms.deadline, partial(_expire, question))


def ask_to_repeat(node: Node, work: Work, effects: tuple[str, ...]) -> None:
    work.move("ask")
    work.effects, work.exposed = effects, True  # Until consent is given, a further generation must ask too.
    prompt = f"{node.name} has already had effects ({', '.join(effects)}). Run it again on these inputs?"
    subject = stow(list_of(work.arguments), node.kernel.verdicts.blobs)
    question = _open(node, work, subject, Terms("repeat", prompt), work.causes)
    work.question = question.id


def ask_permission(attempt: Attempt, subject: Ref) -> None:
    question = _open(attempt.node, attempt.work, subject, Terms("permission"), (attempt.id,))
    attempt.question, attempt.permitted, question.attempt = question.id, False, attempt


def _open(node: Node, work: Work, subject: Ref, terms: Terms, causes: tuple[int, ...]) -> Question:
    kernel = node.kernel
    opened = kernel.record("GateOpened", node.name, causes, key=work.key.text or None, value=subject)
    question = Question(f"{node.name}@{opened.position}", opened.position, node, work, subject, terms)
    details = {
        "prompt": terms.prompt,
        "approvers": [*terms.approvers],
        "deadline": terms.deadline and kernel.now + terms.deadline,
        "schema": node.spec.output if terms.topic == "gate" else None,
    }
    opened.data = {"gate": question.id, "topic": terms.topic} | {name: it for name, it in details.items() if it}
    kernel.questions[question.id] = question
    return question


def find(kernel: Kernel, id: str) -> Question | None:
    """An open question. A request for permission that was asked again after a restart also goes by its old id."""
    if old := kernel.lapsed.get(id):
        return next((each for each in kernel.questions.values() if each.repeats(old)), None)
    return kernel.questions.get(id)


def withdraw(kernel: Kernel, id: str) -> None:
    if question := kernel.questions.pop(id, None):
        if question.attempt:
            kernel.lapsed[id] = question
        causes, key = (question.position, kernel.cause), question.work.key.text or None
        kernel.record("GateWithdrawn", question.node.name, causes, key=key, data={"gate": id})


def answer(question: Question, decision: str, supplied: Ref | None, actor: Actor) -> None:
    node, work = question.node, question.work
    kernel = node.kernel
    if not kernel.questions.pop(question.id, None):
        return  # An earlier control of the same batch made it moot.
    causes = tuple({question.position: None, kernel.cause: None})
    data = {"gate": question.id, "decision": decision}
    fields = {"key": work.key.text or None, "value": supplied, "data": data, "actor": actor}
    causes = (kernel.record("GateAnswered", node.name, causes, **fields).position,)
    if attempt := question.attempt:
        kernel.lapsed = {id: old for id, old in kernel.lapsed.items() if not question.repeats(old)}
        attempt.question, attempt.permitted = None, decision == "approve"
        _attempts.ask_back(attempt)
    elif question.terms.topic == "repeat" and decision == "approve":
        work.causes, work.exposed = (*work.causes, *causes), False
        _work.requeue(node, work)
    elif decision == "reject":
        _work.settle(node, work, "skipped", NOTHING, None, causes)
    else:
        _work.settle(node, work, "completed", supplied or question.subject, None, causes)


def _expire(question: Question) -> None:
    node, terms = question.node, question.terms
    kernel = node.kernel
    kernel.cause = question.position
    misfit = terms.default == "approve" and kernel.verdicts.misfit(question.subject, node.spec.output)
    if terms.default and not misfit:
        answer(question, terms.default, None, POLICY)
    else:
        error = Failure("gate_deadline", f"nobody answered within {terms.deadline:g} s")
        _work.fail(node, question.work, error, (question.position,), POLICY)


def doubt(node: Node, work: Work, error: Failure, cause: int) -> None:
    """Note that external work ended without a result. That stays open even if the work itself was cancelled."""
    key, data = work.key.text, {"effects": [*work.effects]}
    unknown = node.kernel.record("OutcomeUnknown", node.name, (cause,), key=key or None, error=error, data=data)
    work.exposed, work.reconciling = True, False
    if work.state == "running":
        work.move("doubt")
    node.kernel.doubts[unknown.position] = Doubt(unknown.position, node, work, error)


def resolve(doubt: Doubt, decision: str, value: Ref, actor: Actor) -> None:
    node, work = doubt.node, doubt.work
    kernel = node.kernel
    del kernel.doubts[doubt.position]
    fields = {"key": work.key.text or None, "data": {"decision": decision}, "actor": actor}
    causes = (kernel.record("OutcomeResolved", node.name, (doubt.position, kernel.cause), **fields).position,)
    work.exposed = decision == "completed"
    if work.state != "unknown":
        return
    if decision == "completed":
        _work.settle(node, work, "completed", value, None, causes)
    elif decision == "failed":
        _work.fail(node, work, doubt.error, causes)
    else:
        work.causes = (*work.causes, *causes)
        _work.requeue(node, work)
