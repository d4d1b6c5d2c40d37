"""Deciding a batch of controls: all are checked before any is applied, so it applies whole or not at all.

Each is checked against the run as it stood before the batch, plus the operators that the batch adds. Changes to the
plan are admitted together and applied first; the rest follow in order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from streamgraph.kernel import _revisions
from streamgraph.kernel._batch import Batch, Refusal
from streamgraph.kernel._steering import RULES, check_revision
from streamgraph.vocabulary import controls, facts
from streamgraph.vocabulary.outcomes import Receipt

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel

_ENDINGS = (controls.Finish, controls.Stop)
_REPLANS = (
    controls.AddOperator,
    controls.Revise,
    controls.ReplaceInput,
    controls.InvalidateResult,
    controls.RequestMoreEvidence,
    controls.RetryOperator,
)


def on_controlled(kernel: Kernel, fact: facts.Controlled) -> None:
    supervision = kernel.supervision
    # A turn that is over leaves no trace, or one that will not stop could fill the log.
    if fact.key in kernel.receipts or (fact.wake and not (supervision and supervision.listens_to(fact.wake))):
        return
    data: dict[str, Any] = {"key": fact.key, "controls": fact.controls}
    batch = Batch(kernel, fact.actor)
    try:
        if fact.problem:
            raise Refusal(fact.problem)
        given = controls.batch_adapter().validate_python(fact.controls)
        _check_standing(batch, given)
        revise = _revisions.prepare(batch, given)
        check_revision(batch)
        actions = [revise, *(RULES[type(each)](batch, each) for each in given if type(each) in RULES)]
    except Refusal as refusal:
        data["refusal"] = refusal.reason
        if refusal.violations:
            data["violations"] = refusal.violations
        refused = kernel.record("ControlRefused", data=data, actor=fact.actor)
        kernel.receipts[fact.key] = Receipt(False, refusal.reason, refused.position)
        return
    evidence = tuple({position: None for control in given for position in control.evidence})
    position = kernel.record("ControlApplied", None, evidence, data=data, actor=fact.actor).position
    kernel.receipts[fact.key] = Receipt(True, "", position)
    if supervision:
        supervision.replans += not batch.by_user and any(isinstance(control, _REPLANS) for control in given)
        if not all(isinstance(control, controls.TellSupervisor | controls.AnswerGate) for control in given):
            supervision.on_steered()
    conclusion = kernel.conclusion
    for action in actions:
        if kernel.conclusion is not conclusion:  # A failure policy has closed the run, which makes the rest moot.
            break
        kernel.cause = position
        action()
        kernel.drain()


def _check_standing(batch: Batch, given: list[Any]) -> None:
    """Check what does not depend on a control's target: the phase, the actor's authority, and staleness."""
    kernel = batch.kernel
    revision, supervision, closing = kernel.topology.revision, kernel.supervision, kernel.conclusion
    for control in given:
        name, force = control.type, getattr(control, "force", False)
        if not batch.by_user and (isinstance(control, controls.FOR_USERS) or force):
            raise Refusal(f"only a user may {'force' if force else 'send'} {name}; ask one")
        if closing and not isinstance(control, controls.AnswerGate | controls.ResolveOutcome) and not force:
            raise Refusal(
                f"the run has been closing as {closing.status} since position {closing.position}, so {name} comes "
                "too late; only a user's forced stop can still cut the rest short"
            )
        if control.expected_revision not in (None, revision):
            raise Refusal(
                f"{name} expects revision {control.expected_revision}, but the plan is at {revision}; "
                "look at the run again, and expect that one"
            )
        if max(control.evidence, default=0) > kernel.position:
            raise Refusal(f"{name} cites position {max(control.evidence)}; cite records from 1 to {kernel.position}")
        if isinstance(control, _ENDINGS) and control is not given[-1]:
            raise Refusal(f"{name} ends the run, so it must come last in its batch")
        replanning = supervision and not batch.by_user and isinstance(control, _REPLANS)
        if supervision and replanning and supervision.replans >= supervision.settings.max_replans:
            raise Refusal(f"all {supervision.replans} replans are used; finish with what there is, or ask a user")
