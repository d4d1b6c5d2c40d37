"""Read models: what a run's records say. They need records only, so reading a run never runs anyone's code."""

from streamgraph.projections._artifacts import Artifact
from streamgraph.projections._audit import Decision
from streamgraph.projections._fold import RunProjection
from streamgraph.projections._json import as_json
from streamgraph.projections._records import RecordView, read_records
from streamgraph.projections._results import outcome_of, result_of
from streamgraph.projections._snapshot import (
    Attempt,
    ControlSummary,
    Gate,
    HeldBudget,
    OperatorSnapshot,
    PartialReport,
    Snapshot,
    SupervisorSnapshot,
    Totals,
    UnknownOutcome,
    Wait,
)
from streamgraph.projections._stored import StoredRun, StoredRuns, open_runs

__all__ = [
    "Artifact",
    "Attempt",
    "ControlSummary",
    "Decision",
    "Gate",
    "HeldBudget",
    "OperatorSnapshot",
    "PartialReport",
    "RecordView",
    "RunProjection",
    "Snapshot",
    "StoredRun",
    "StoredRuns",
    "SupervisorSnapshot",
    "Totals",
    "UnknownOutcome",
    "Wait",
    "as_json",
    "open_runs",
    "outcome_of",
    "read_records",
    "result_of",
]
