"""Changing a live run's plan. Admission decides; this carries the decision out, at the cost of what it changes."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from streamgraph.admission import Reviewed
from streamgraph.kernel import _forks, _generations
from streamgraph.kernel._accounts import Account
from streamgraph.kernel._batch import Action, Batch, Refusal
from streamgraph.kernel._node import Node
from streamgraph.vocabulary.controls import AddOperator, Revise
from streamgraph.vocabulary.errors import PlanRejected
from streamgraph.vocabulary.plans import Budget, OperatorSpec, Revision

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel


def prepare(batch: Batch, given: list[Any]) -> Action:
    parts = [Revision(add=(each.operator,)) if isinstance(each, AddOperator) else each for each in given]
    parts = [each for each in parts if isinstance(each, Revision | Revise)]
    if not parts:
        return lambda: None
    change = Revision(
        add=tuple(spec for part in parts for spec in part.add),
        replace=tuple(spec for part in parts for spec in part.replace),
        remove=tuple(name for part in parts for name in part.remove),
        output=next((part.output for part in reversed(parts) if part.output), None),
    )
    kernel = batch.kernel

    def started(name: str) -> bool:
        node = kernel.nodes[name]
        done = "completed" in node.counts or bool(node.end and node.end.status == "completed")
        return (node.started or done) and not kernel.holding

    budget = Budget.model_validate(kernel.budgets.run.terms)
    review = partial(kernel.topology.review, change, by_user=batch.by_user, started=started, budget=budget)

    def violations() -> list[list[str]]:
        try:
            review()
        except PlanRejected as rejection:
            return [[str(each), *msgspec.structs.astuple(each)] for each in rejection.violations[:50]]
        return []

    # The verdict is logged, so that a rule which is tightened later cannot change what an old run did.
    if found := kernel.verdicts.ask(violations):
        details = [dict(zip(("code", "path", "message", "fix"), each[1:], strict=True)) for each in found]
        raise Refusal("the revision was rejected: " + " ".join(each[0] for each in found), details)
    reviewed = review(check=False)
    redefined = {spec.name for spec in (*change.add, *change.replace)}
    batch.revised = {each.spec.name: each for each in reviewed.operators if each.spec.name in redefined}
    batch.revised |= dict.fromkeys(reviewed.removed)
    return partial(_apply, batch, change, reviewed)


def _apply(batch: Batch, change: Revision, reviewed: Reviewed) -> None:
    kernel = batch.kernel
    nodes, old_output = kernel.nodes, kernel.topology.output
    if kernel.topology.revision == 1:
        kernel.topology = kernel.topology.copy()  # Until now it was shared with every run of the same plan.
    kernel.topology.apply(reviewed)
    data = {"revision": kernel.topology.revision, "change": change.as_data()}
    kernel.cause = kernel.record("PlanRevised", None, (kernel.cause,), data=data, actor=batch.actor).position

    touched = [nodes[name] for name in batch.revised if name in nodes]
    abandoned = [port.upstream for node in touched for port in node.inputs]
    _forks.pass_on_effects(kernel, [each for each in batch.revised.values() if each])
    for name in reviewed.removed:
        _remove(kernel, nodes[name], batch)
    added, changed = [], []
    for admitted in reviewed.operators:
        node = nodes.get(name := admitted.spec.name)
        if node is None or name in batch.revised:
            _reopen_account(kernel, node, admitted.spec)
        if node is None:
            nodes[name] = node = Node(kernel, name, admitted=admitted)
            node.opened_by = kernel.cause
            added.append(node)
        elif name in batch.revised or _contours(admitted) != _contours(node.admitted):
            changed.append(node)
        else:
            node.admitted = admitted
    for name, definition in batch.revised.items():
        if definition:
            nodes[name].may_echo = kernel.holding or not batch.by_user
    wanted = [*added, *([nodes[reviewed.output]] if reviewed.output else [])]
    revived = _generations.revivals(kernel, added) + [node for node in wanted if node.unneeded]
    _generations.resume(kernel, _generations.restart(kernel, [*changed, *revived], revising=not kernel.holding) + added)
    if old_output != kernel.topology.output and old_output in nodes:
        abandoned.append(nodes[old_output])
    for source in abandoned:
        if isinstance(source, Node) and not source.readers:
            source.excused = True


def _reopen_account(kernel: Kernel, node: Node | None, spec: OperatorSpec) -> None:
    """Terms that a control set stand unless the plan's change. What was spent counts while the results are kept."""
    old = kernel.budgets.accounts.pop(f"operator {spec.name}", None)
    if old and node:
        terms = old.terms if spec.budget == node.spec.budget else spec.budget and spec.budget.as_data()
        if terms:
            kernel.budgets.accounts[old.scope] = account = Account(old.scope, terms)
            if _generations.substance(spec) == _generations.substance(node.spec):
                account.spent |= old.spent


def _contours(admitted: Any) -> list[bool]:
    return [shape.many for shape in (admitted.shape, *admitted.inputs)]


def _remove(kernel: Kernel, node: Node, batch: Batch) -> None:
    node.readers.clear()  # They are removed or rewired by the same revision, and must hear nothing of this.
    node.abandon("it was removed from the plan", batch.actor)
    _generations.detach(node)
    del kernel.nodes[node.name]
