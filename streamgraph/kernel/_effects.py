"""The memory of what has been done to the world, by which work that would do it again is held for consent."""

from __future__ import annotations

from typing import TYPE_CHECKING

from streamgraph.kernel._lifecycle import Work

if TYPE_CHECKING:
    from streamgraph.kernel._node import Node


def lineage(agent: str) -> str:
    """Lambdas and namesakes go by `name@operator`, which changes when their operator is renamed."""
    return agent.partition("@")[0]


def note_effect(node: Node, work: Work, label: str | None = None) -> None:
    """With no label, it is the effect that its agent was declared to have, which goes by the operator's name."""
    if not work.effects:
        node.kernel.effects.setdefault((lineage(node.agents[work.agent]), work.arguments), []).append((node, work))
    if label is None:
        work.effects = work.effects or (node.name,)
    else:
        work.effects = (*(earlier for earlier in work.effects[-19:] if earlier != node.name), label)


def effects_with_same_inputs(node: Node, work: Work) -> tuple[str, ...]:
    """Those of the same agent, in a generation that is over or, for work that a supervisor or fork added, anywhere."""
    if not node.agent_count:
        return ()
    for doer, done in node.kernel.effects.get((lineage(node.agents[work.agent]), work.arguments), ()):
        if done.effects and (done.parked if doer is node else node.may_echo):
            return done.effects
    return ()
