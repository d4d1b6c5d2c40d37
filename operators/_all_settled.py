"""`all_settled`: a list of outcomes, in input then item order, once every input has ended in any way."""

from collections.abc import Sequence
from typing import Any

from streamgraph.contract import WHOLE, Draft, Input, Item, Key, Operator, Outcome, Shape, list_of, one_of
from streamgraph.operators._joins import Join, JoinOptions


class AllSettled(Join):
    name = "all_settled"
    options = JoinOptions
    waits_for_all = True

    @classmethod
    def shape(cls, draft: Draft) -> Shape:
        return Shape(draft.list_of(draft.outcome_of(*(each.schema for each in draft.inputs))), cls.origin(draft))

    @classmethod
    def annotation(cls, returns: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return list[Outcome[one_of(inputs)]]  # type: ignore[misc]

    def on_arrival(self, op: Operator, source: Input, item: Item | None) -> None:
        if op.open_inputs:
            return
        outcomes = []
        for each in op.inputs:
            # A stream that broke off before it had items must not pass for an empty one.
            end = each.unexplained_end()
            outcomes += [item.outcome(each.source) for item in each.in_order() + ([end] if end else [])]
        op.give(Item(WHOLE, value=list_of(outcomes)), [each.end for each in op.inputs if each.end])

    def join_row(self, op: Operator, key: Key, cells: list[Item | None]) -> bool:
        items = [cell for cell in cells if cell]
        if len(items) < len(cells):
            return False
        outcomes = [item.outcome(source.source) for item, source in zip(items, op.inputs, strict=True)]
        op.give(Item(key, value=list_of(outcomes)), items)
        return True
