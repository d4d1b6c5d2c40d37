"""The rule for each control. A rule changes nothing: it raises `Refusal`, or returns the action that applies it.

An action may find that an earlier one of its batch has already ended its target, and then does nothing.
"""

from collections.abc import Callable
from typing import Any

from streamgraph.kernel._batch import Action, Batch
from streamgraph.kernel._steering import _answering, _ending, _holding, _redoing
from streamgraph.kernel._steering._holding import check_revision
from streamgraph.vocabulary import controls as c

__all__ = ["RULES", "check_revision"]

RULES: dict[type[c.Control], Callable[[Batch, Any], Action]] = {
    c.CancelOperator: _ending.cancel_operator,
    c.PauseSubgraph: _holding.pause_or_resume,
    c.ResumeSubgraph: _holding.pause_or_resume,
    c.ChangePriority: _holding.change_priority,
    c.Advise: _redoing.advise,
    c.RequestMoreEvidence: _redoing.request_more_evidence,
    c.ReplaceInput: _redoing.replace_input,
    c.InvalidateResult: _redoing.invalidate_result,
    c.ReplaceResult: _redoing.replace_result,
    c.RetryOperator: _redoing.retry_operator,
    c.AcceptPartialResult: _ending.accept_partial_result,
    c.TellSupervisor: _answering.tell_supervisor,
    c.SetBudget: _holding.set_budget,
    c.AnswerGate: _answering.answer_gate,
    c.ResolveOutcome: _answering.resolve_outcome,
    c.Finish: _ending.finish,
    c.Stop: _ending.stop,
}
