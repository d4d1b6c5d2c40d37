"""A compiled LangGraph graph as a streamgraph runtime.

    pip install langgraph
    python examples/wrap_langgraph.py

Each node's update is a message, and an `interrupt` is a request for a user's permission. The work's id is LangGraph's
thread id, so a later attempt goes on from LangGraph's own checkpoint: use a durable checkpointer to survive a crash.
"""

import asyncio
from typing import Any, TypedDict

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

import streamgraph as sg
from streamgraph.runtimes import Runtime


class LangGraph(Runtime):
    def __init__(self, name: str, graph: Any, **options: Any) -> None:
        super().__init__(name, **options)
        self.graph = graph

    async def run(self, ctx: sg.Context, *inputs: Any) -> Any:
        await ctx.identify(ctx.idempotency_key)
        config = {"configurable": {"thread_id": ctx.runtime_id}}
        begun = (await self.graph.aget_state(config)).created_at
        given = None if begun else inputs[0]
        while True:
            async for updates in self.graph.astream(given, config, stream_mode="updates", durability="sync"):
                for node, update in updates.items():
                    if not node.startswith("__"):
                        await ctx.emit({"node": node, "update": update})
            state = await self.graph.aget_state(config)
            if not state.interrupts:
                return state.values
            given = Command(resume={each.id: await ctx.ask_permission(each.value) for each in state.interrupts})


class Note(TypedDict):
    text: str


def trim(state: Note) -> Note:
    return {"text": state["text"].strip()}


def title(state: Note) -> Note:
    return {"text": state["text"].title()}


async def main() -> None:
    steps = StateGraph(Note).add_sequence([trim, title])
    steps.add_edge(START, "trim")
    g = sg.Graph("notes")
    g.output = g.task("tidy", LangGraph("tidy", steps.compile(InMemorySaver())), g.input)
    async with sg.Host("notes.db") as host:
        print(await (await host.start(g, {"text": "  slow checkout "})).result())


if __name__ == "__main__":
    asyncio.run(main())
