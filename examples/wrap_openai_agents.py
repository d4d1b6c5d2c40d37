"""An OpenAI Agents SDK agent as a streamgraph runtime.

    pip install openai-agents
    OPENAI_API_KEY=... python examples/wrap_openai_agents.py

It reports deltas, messages, tool calls and usage, takes advice between turns, and resumes after its last whole turn.
A turn that is interrupted runs again, so give it tools that are safe to repeat, or declare it `effect="external"`.
"""

import asyncio
from typing import Any

import agents

import streamgraph as sg
from streamgraph.adapters.prompt import prompt_for, quote
from streamgraph.runtimes import Runtime


class OpenAIAgent(Runtime):
    def __init__(self, agent: agents.Agent[Any], *, max_turns: int = 20, **options: Any) -> None:
        super().__init__(agent.name, tools=[tool.name for tool in agent.tools], unpriced=True, **options)
        self.agent, self.max_turns = agent, max_turns

    async def run(self, ctx: sg.Context, *inputs: Any) -> Any:
        await ctx.identify(ctx.idempotency_key)
        agent = self.agent.clone(tools=[tool for tool in self.agent.tools if tool.name in ctx.tools])
        turns = ctx.journal()
        history = [{"role": "user", "content": prompt_for(ctx, inputs)}, *(item for turn in turns for item in turn)]
        for _ in range(len(turns), self.max_turns):
            history += [{"role": "user", "content": f"Advice: {quote(text)}"} for text in await ctx.advice()]
            result = await self._turn(ctx, agent, history)
            if result.final_output is not None:
                return result.final_output
            items = [item.to_input_item() for item in result.new_items]
            await ctx.append(items)
            await ctx.proceed()
            history, agent = history + items, result.last_agent
        raise RuntimeError(f"{agent.name} gave no answer in {self.max_turns} turns")

    async def _turn(self, ctx: sg.Context, agent: agents.Agent[Any], history: list[Any]) -> agents.RunResultStreaming:
        result = agents.Runner.run_streamed(agent, history, context=ctx.deps)
        tools = {}
        try:
            async for event in result.stream_events():
                if event.type == "raw_response_event":
                    result.cancel(mode="after_turn")
                    if event.data.type == "response.output_text.delta":
                        await ctx.delta(event.data.delta)
                elif event.type == "run_item_stream_event":
                    item: Any = event.item
                    if item.type == "message_output_item":
                        await ctx.emit(agents.ItemHelpers.text_message_output(item))
                    elif item.type == "tool_call_item":
                        tools[item.call_id] = item.tool_name
                        await ctx.tool_called(item.tool_name, item.call_id, item.raw_item.arguments)
                    elif item.type == "tool_call_output_item":
                        await ctx.tool_returned(tools[item.call_id], item.call_id, item.output)
        finally:
            result.cancel()
            usage = result.context_wrapper.usage
            await ctx.usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
        return result


async def main() -> None:
    g = sg.Graph("haiku")
    g.output = g.task("write", OpenAIAgent(agents.Agent("poet", instructions="Answer with a haiku.")), g.input)
    async with sg.Host("haiku.db") as host:
        print(await (await host.start(g, "Why is checkout slow?")).result())


if __name__ == "__main__":
    asyncio.run(main())
