import runpy
from pathlib import Path

import agents
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from models.runs import alone, following
from openai import AsyncOpenAI
from support import until

import streamgraph as sg
from streamgraph.testing import check_runtime

EXAMPLES = Path(__file__).parents[2] / "examples"
OPENAI = runpy.run_path(str(EXAMPLES / "wrap_openai_agents.py"))
LANGGRAPH = runpy.run_path(str(EXAMPLES / "wrap_langgraph.py"))

agents.set_tracing_disabled(True)


def chain(*nodes):
    steps = StateGraph(str)
    steps.add_sequence(nodes)
    steps.add_edge(START, nodes[0].__name__)
    return LANGGRAPH["LangGraph"]("chain", steps.compile(InMemorySaver()))


async def test_the_openai_agents_wrapper_keeps_the_runtime_contract(serve):
    def make(script):
        model = agents.OpenAIChatCompletionsModel(
            "scripted", AsyncOpenAI(base_url=serve(following(script)).url, api_key="none")
        )
        tools = [agents.function_tool(script.step), agents.function_tool(script.wait)]
        return OPENAI["OpenAIAgent"](agents.Agent("worker", model=model, tools=tools))

    await check_runtime(make)


async def test_the_langgraph_wrapper_keeps_the_contract_but_for_advice_and_usage():
    def make(script):
        async def step(text):
            if script.behaviour == "fail":
                raise RuntimeError(script.ERROR)
            script.step()
            return text

        async def wait(text):
            if script.behaviour == "wait":
                await script.wait()
            return text

        return chain(step, wait)

    await check_runtime(make, checks=["start", "cancel", "failure", "resume", "identity"])


async def test_a_langgraph_interrupt_is_a_request_for_permission(db):
    def ask(text):
        return f"{text}: {interrupt('Publish?')}"

    async with sg.Host(db) as host:
        run = await host.start(alone(chain(ask)), "draft")
        await until(run, "AttemptWaiting")
        (gate,) = (await run.snapshot()).gates
        await run.control({"type": "answer_gate", "gate": gate.id, "decision": "approve"})
        assert (gate.subject, await run.result()) == ("Publish?", "draft: True")
        assert (await until(run, "MessageProduced")).payload == {"node": "ask", "update": "draft: True"}


async def test_the_langgraph_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    await LANGGRAPH["main"]()
    assert capsys.readouterr().out == "{'text': 'Slow Checkout'}\n"
