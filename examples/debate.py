"""A new operator kind, written outside the package: a debate that ends when the two sides agree.

`python examples/debate.py` finds the bug in the first draft, checks the fix, and holds two debates.
"""

from typing import Annotated

from pydantic import Field

import streamgraph as sg
from streamgraph.contract import Draft, Item, Key, Operator, Options, PerItem, Shape
from streamgraph.testing import LawBroken, check_operator, run_graph


class DebateOptions(Options):
    max_turns: Annotated[int, Field(ge=2, le=100)] = 6


class FirstDraft(PerItem):
    """Two agents take turns, each answering the other, until one says what the other has just said."""

    name = "debate"
    options = DebateOptions
    agents = (2, 2)
    inputs = (1, 1)

    last: str = ""

    @classmethod
    def shape(cls, draft: Draft) -> Shape:
        return Shape(origin=draft.paired_origin())  # One debate for each item of its input.

    def on_row(self, op: Operator, key: Key, items: list[Item]) -> None:
        op.run(key, [items[0].value], items)

    def on_step(self, op: Operator, result: Item, step: int) -> None:
        turns = step + 1
        if result.status != "completed" or self.agreed(result.key, op.fingerprint(result.value)):
            op.give(result, turns=turns)
        elif turns == op.options.max_turns:
            op.give(result.failing("no_agreement", f"the sides still differ after {turns} turns"))
        else:
            op.run(result.key, [result.value], [result], step=turns, agent=turns % 2)

    def agreed(self, key: Key, position: str) -> bool:
        previous, self.last = self.last, position
        return position == previous


class Debate(FirstDraft):
    """The draft is right for one debate. With two at once, a side can "agree" with someone in the other."""

    positions: dict[str, str] = {}

    def agreed(self, key: Key, position: str) -> bool:
        previous, self.positions[key.text] = self.positions.get(key.text), position
        return position == previous


async def buyer(price: int) -> int:
    return price if price <= 100 else price - 30


async def seller(price: int) -> int:
    return price if price >= 90 else price + 10


graph = sg.Graph("haggle", input=list[int])
graph.output = graph.operator(Debate, "price", [buyer, seller], graph.input.items, max_turns=8)

if __name__ == "__main__":
    try:
        check_operator(FirstDraft, order_independent=True)
    except LawBroken as broken:
        print(broken)
    check_operator(Debate, order_independent=True)
    print("\nDebate keeps every law. Agreed prices:", run_graph(graph, [110, 70]).result)
