"""What admission hands to the kernel."""

from typing import Any

import msgspec

from streamgraph.contract import Kind, Shape
from streamgraph.vocabulary.plans import Effect, FailurePolicy, OperatorSpec, Schema


class Admitted(msgspec.Struct, frozen=True):
    """An operator with everything that it inherits worked out."""

    spec: OperatorSpec
    kind: type[Kind]
    options: Any
    inputs: tuple[Shape, ...]  # As each edge delivers it.
    shape: Shape
    returns: Schema | None  # What its agent's result must fit: `spec.output`, or else what its only agent declares.
    groups: tuple[str, ...]  # Outermost first: ("a", "a/b").
    on_failure: FailurePolicy
    effects: tuple[Effect, ...]  # For each agent, the less safe of the plan's word and the catalog's.
    tools: tuple[tuple[str, ...], ...]  # For each agent.
    branch: str | None  # The route branch that it lies on, up to the first join.
    gates: frozenset[str]  # The gates that must have passed something for it to run or give anything.
