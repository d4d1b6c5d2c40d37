"""How plans differ: from one revision to the next, or from one run to another."""

from collections.abc import Mapping
from typing import Any

import msgspec

from streamgraph.projections._history import History
from streamgraph.projections._plan import PlanFold
from streamgraph.projections._report import Report
from streamgraph.vocabulary.outcomes import Actor

Data = Mapping[str, Any]


class Change(msgspec.Struct):
    before: Any
    after: Any


class PlanChanges(msgspec.Struct, kw_only=True):
    added: list[str]
    removed: list[str]
    changed: dict[str, dict[str, Change]]
    """By operator, and then by field."""
    settings: dict[str, Change]
    """The plan's own fields, such as its output."""

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.settings)


class PlanRevision(Report, kw_only=True):
    revision: int
    position: int
    time: float
    actor: Actor
    reason: str
    changes: PlanChanges


def plan_changes(before: Mapping[str, Data], after: Mapping[str, Data], settings: tuple[Data, Data]) -> PlanChanges:
    """`before` and `after` are operators by name."""
    return PlanChanges(
        added=[name for name in after if name not in before],
        removed=[name for name in before if name not in after],
        changed={name: it for name in after if name in before and (it := _fields(before[name], after[name]))},
        settings=_fields(*settings),
    )


def revisions_of(history: History) -> list[PlanRevision]:
    plan, revisions = PlanFold(history.fetch), []
    for record in history.of_type("PlanAdmitted", "PlanRevised"):
        change = (record.data or {}).get("change", {})
        touched = [
            *change.get("remove", ()),
            *(it["name"] for part in ("add", "replace") for it in change.get(part, ())),
        ]
        before, settings = {name: plan.operators[name] for name in touched if name in plan.operators}, {**plan.settings}
        plan.apply(record)
        after = {name: plan.operators[name] for name in touched if name in plan.operators} if change else plan.operators
        controls = [it for cause in record.causes for it in (history[cause].data or {}).get("controls", ())]
        revisions.append(
            PlanRevision(
                revision=plan.revision,
                position=record.position,
                time=record.time,
                actor=history.view(record if change else history[1]).actor,
                reason="; ".join({control["reason"]: None for control in controls if control.get("reason")}),
                changes=plan_changes(before, after, (settings or plan.settings, plan.settings)),
            )
        )
    return revisions


def _fields(before: Data, after: Data) -> dict[str, Change]:
    names = (name for name in {**before, **after} if before.get(name) != after.get(name))
    return {name: Change(before.get(name), after.get(name)) for name in names}
