"""Controls over when work may start: pauses, priorities and budgets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from streamgraph.kernel._accounts import RUN, UNITS
from streamgraph.kernel._batch import Action, Batch, Refusal, listing, paused_by_user
from streamgraph.kernel._node import Node
from streamgraph.vocabulary import controls as c


def pause_or_resume(batch: Batch, control: c.PauseSubgraph | c.ResumeSubgraph) -> Action:
    kernel, members, pausing = batch.kernel, _subgraph(batch, control), isinstance(control, c.PauseSubgraph)

    if not pausing and not batch.by_user and any(map(paused_by_user, members())):
        raise Refusal("a user paused part of that, so only a user may resume it")

    def apply() -> None:
        nodes, cause = members(), kernel.cause
        version = control.version or max((node.flow.pause_version for node in nodes), default=0) + 1
        for node in nodes:
            flow, was_paused = node.flow, node.flow.paused_by is not None
            flow.pause_version = version
            flow.paused_by = (flow.paused_by if paused_by_user(node) else batch.actor) if pausing else None
            flow.touch()
            if was_paused != pausing:
                fields = {"data": {"version": version}, "actor": batch.actor}
                kernel.record("OperatorPaused" if pausing else "OperatorResumed", node.name, (cause,), **fields)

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
        batch.check_group(control.group)
    latest = max(batch.pause_version, max((node.flow.pause_version for node in members()), default=0))
    if control.version is not None and control.version <= latest:
        raise Refusal(f"{control.type} has version {control.version}, but {latest} has been applied; send a higher one")
    batch.pause_version = control.version or latest + 1
    return members


def change_priority(batch: Batch, control: c.ChangePriority) -> Action:
    if not batch.is_new(control.operator):
        batch.live_node(control.operator)

    def apply() -> None:
        flow = batch.kernel.nodes[control.operator].flow
        flow.priority = control.priority
        flow.touch()

    return apply


def set_budget(batch: Batch, control: c.SetBudget) -> Action:
    budgets, terms = batch.kernel.budgets, control.budget.model_dump(exclude_unset=True, exclude_none=True)
    scope = f"operator {control.operator}" if control.operator else f"group {control.group}" if control.group else RUN
    if control.operator and control.group:
        raise Refusal("set_budget takes an operator or a group, not both")
    if control.operator and not batch.is_new(control.operator):
        batch.node(control.operator)
    if control.group:
        batch.check_group(control.group)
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


def check_revision(batch: Batch) -> None:
    """Refuse a supervisor's change to the plan if it would get work past a hold, which admission knows nothing of."""
    if batch.by_user or not batch.revised:
        return
    nodes = batch.kernel.nodes
    paused = {name: node for name, node in nodes.items() if paused_by_user(node)}
    agents = {agent for node in paused.values() for agent in node.spec.agents}
    groups = {group for node in paused.values() for group in node.admitted.groups}
    groups -= {group for name, node in nodes.items() if name not in paused for group in node.admitted.groups}
    for name, new in batch.revised.items():
        if any(each and each.spec.finalizer for each in (new, nodes.get(name))):
            raise Refusal(f"no budget or pause holds a finalizer, so only a user may add or change {name!r}; ask one")
        added = new if name not in nodes else None
        if added and batch.needs_consent(added) and all(gate in nodes and nodes[gate].started for gate in added.gates):
            raise Refusal(
                f"gate {min(added.gates)!r} has already asked, and not about {name!r}; put a new gate before it"
            )
        inside = new and (
            len(paused) == len(nodes)
            or groups.intersection(new.groups)
            or agents.intersection(new.spec.agents)
            or any(edge.source in paused for edge in new.spec.inputs)
        )
        if paused and (inside or name in paused):
            raise Refusal(f"a user paused {listing(paused)}, and {name!r} would get around that; ask them to resume")
