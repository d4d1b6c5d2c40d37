"""`quorum`: the first `k` values that match and agree, in order of arrival. It fails as soon as `k` is out of reach."""

from collections.abc import Sequence
from typing import Any

import msgspec

from streamgraph.contract import (
    WHOLE,
    Draft,
    Input,
    Item,
    Key,
    Operator,
    PositiveCount,
    Predicate,
    Shape,
    list_of,
    one_of,
)
from streamgraph.operators._joins import Join, JoinOptions


class QuorumOptions(JoinOptions):
    k: PositiveCount
    """How many values are needed."""
    where: Predicate | None = None
    """Only values that match count."""
    agree_on: str | None = None
    """A field in which the values must be equal; "" for the whole value."""


class Tally(msgspec.Struct):
    camps: dict[str, list[Item]] = {}  # The values that count, by what they agree on.
    leader: str = ""
    errors: list[str] = []  # The first few, to explain a failure.
    counted: list[int] = []  # With `per_key`: the inputs that have had their say.

    @property
    def best(self) -> list[Item]:
        return self.camps.get(self.leader, [])

    def count(self, op: Operator, item: Item) -> None:
        if item.error and len(self.errors) < 3:
            self.errors.append(str(item.error))
        where, field = op.options.where, op.options.agree_on
        if item.status != "completed" or (where is not None and not op.test(item.value, where)):
            return
        camp = ""
        if field is not None:
            opinion = op.pick(item.value, field)
            if opinion is None:
                return
            camp = op.fingerprint(opinion)
        self.camps.setdefault(camp, []).append(item)
        if len(self.camps[camp]) > len(self.best):
            self.leader = camp

    def decide(self, op: Operator, key: Key, to_come: float) -> bool:
        best, k = self.best, op.options.k
        if len(best) >= k or (op.accepting and best and not to_come):
            op.give(Item(key, value=list_of([item.value for item in best])), best)
            op.release_inputs(key if op.many else None)
        elif len(best) + to_come < k:
            message = f"a quorum of {k} is out of reach, with {len(best)} in hand and {to_come} to come"
            op.give(Item(key).failing("quorum_unreachable", "; ".join([message, *self.errors])))
        else:
            return False
        return True


class Quorum(Join):
    name = "quorum"
    options = QuorumOptions

    tallies: dict[str, Tally] = {}
    left: dict[int, int] = {}  # How many items are still to come, for each input where that is known.
    total_left: int = 0

    @classmethod
    def shape(cls, draft: Draft) -> Shape:
        options, inputs = draft.options, draft.inputs
        for each in inputs:
            draft.check_fields(options.where, each.schema, "where")
            draft.check_fields(options.agree_on, each.schema, "agree_on")
        if options.k > len(inputs) and (options.per_key or not any(each.many for each in inputs)):
            message = f"a quorum of {options.k} cannot be met by {len(inputs)} value(s)"
            draft.reject("quorum_impossible", message, "Lower `k`, add inputs, or take the `items` of a list.", "k")
        return Shape(draft.list_of(*(each.schema for each in inputs)), cls.origin(draft))

    @classmethod
    def annotation(cls, returns: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return list[one_of(inputs)]  # type: ignore[misc]

    def on_start(self, op: Operator) -> None:
        self.left = {source.index: 1 for source in op.inputs if not source.many}
        self.total_left = len(self.left)

    def on_arrival(self, op: Operator, source: Input, item: Item | None) -> None:
        tally = self.tallies.setdefault(WHOLE.text, Tally())
        if news := item or source.unexplained_end():
            tally.count(op, news)
        if source.size is not None:
            left = source.size - len(source.items)
            self.total_left += left - self.left.get(source.index, 0)
            self.left[source.index] = left
        tally.decide(op, WHOLE, self.total_left if len(self.left) == len(op.inputs) else float("inf"))

    def join_row(self, op: Operator, key: Key, cells: list[Item | None]) -> bool:
        tally = self.tallies.setdefault(key.text, Tally())
        for index, cell in enumerate(cells):
            if cell and index not in tally.counted and len(tally.best) < op.options.k:
                tally.counted.append(index)
                tally.count(op, cell)
        # An item that every input skipped was filtered out before any judge saw it, which is no failure.
        if all(cell is None or cell.status == "skipped" for cell in cells):
            if None in cells:
                return False
            op.give(Item(key, "skipped"))
        elif not tally.decide(op, key, cells.count(None)):
            return False
        del self.tallies[key.text]
        return True
