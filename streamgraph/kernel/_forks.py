"""A fork's side of the kernel.

A fork's log begins with its parent's facts, given again. From `Held` to the first `Resumed` the run cannot close, so
that a fork from the very end can still be changed, and a revision may then redefine finished work too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from streamgraph.admission import Admitted
from streamgraph.kernel import _attempts, _questions, _work
from streamgraph.kernel._effects import lineage
from streamgraph.kernel._lifecycle import Work
from streamgraph.vocabulary import facts

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel
    from streamgraph.kernel._node import Node


def on_held(kernel: Kernel, fact: facts.Held) -> None:
    kernel.holding = True


def on_forked(kernel: Kernel, fact: facts.Forked) -> None:
    kernel.holding = True
    # A fork goes on as if no time had passed, or every deadline of an old run would be long gone.
    kernel.timers.postpone(fact.pause)
    for account in kernel.budgets.accounts.values():
        if account.opened is not None:
            account.opened += fact.pause
    kernel.topology = topology = kernel.topology.copy()
    agents, pools = topology.grants.agents | fact.agents, topology.grants.pools | fact.pools
    topology.grants = replace(topology.grants, agents=agents, pools=pools)
    data = {"parent": fact.parent, "position": kernel.position} | ({"reason": fact.reason} if fact.reason else {})
    kernel.cause = kernel.record("RunForked", None, (kernel.position,), data=data, actor=fact.actor).position
    _attempts.lose_all(kernel, "forked")
    if fact.repeat_effects:
        kernel.parents_effects.clear()
        for node in kernel.nodes.values():
            for work in [*_work.select(node, None), *(node.history.works() if node.history else ())]:
                if not work.open:
                    work.effects, work.exposed = (), False
    for operator, key, labels in fact.effects:
        kernel.parents_effects[operator, key] = labels
    for name in {operator: None for operator, _, _ in fact.effects if operator in kernel.nodes}:
        node = kernel.nodes[name]
        for work in _work.select(node, None):
            hold_if_repeated(node, work)


def hold_if_repeated(node: Node, work: Work) -> None:
    """For work that was declared before the fork, and is about to run."""
    if work.state in ("queued", "backoff") and (labels := parents_effects(node, work)):
        _work.let_go(node, work)
        if work.state == "queued":
            node.flow.dequeue()
        _questions.ask_to_repeat(node, work, labels)


def pass_on_effects(kernel: Kernel, defined: list[Admitted]) -> None:
    """An operator that takes up an agent must not repeat what the parent did with it under another name."""
    for name, labels in {name: labels for (name, _), labels in kernel.parents_effects.items()}.items():
        agents = set(map(lineage, kernel.nodes[name].agents)) if name in kernel.nodes else set()
        for heir in defined:
            if heir.spec.name != name and not agents.isdisjoint(map(lineage, heir.spec.agents)):
                kernel.parents_effects[heir.spec.name, None] = labels


def distrust_keys(kernel: Kernel, restarted: list[Node]) -> None:
    """In a new generation, any item may be one that the parent had under another key."""
    names, effects = {node.name for node in restarted}, kernel.parents_effects
    effects |= {(name, None): labels for (name, _), labels in effects.items() if name in names}


def parents_effects(node: Node, work: Work) -> tuple[str, ...]:
    """What the parent went on to do there after the fork point, which this work would do again."""
    effects = node.kernel.parents_effects
    return (effects.get((node.name, work.key.text)) or effects.get((node.name, None), ())) if effects else ()
