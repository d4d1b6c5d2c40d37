import asyncio
from dataclasses import replace
from pathlib import Path

import pytest
from mcp.server import MCPServer
from models.runs import alone, finish, of
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import LocalWorkspace, NativeTool, ProcessHistory
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import MCPServerTool, WebSearchTool
from scripted_model import Reply, calls, rate_limited
from support import all_records, commits, crashed_copy, until

import streamgraph as sg
from streamgraph.adapters.pydantic_ai import PydanticAgent, current_context


@pytest.fixture
def done():
    return []


@pytest.fixture
def tools(done):
    async def look() -> str:
        done.append("look")
        return "seen"

    async def send() -> str:
        done.append("send")
        return "sent"

    return [look, send]


def interrupted_before(turn, replies):
    """A script whose 429 makes a second attempt take over at that turn."""
    return lambda request: rate_limited(0) if request.turn == turn and not request.repeats else replies[request.turn]


async def test_a_tool_is_external_unless_it_is_declared_otherwise(db, serve, tools):
    agent = Agent(serve([calls("look"), calls("send"), "ok"]).model(), tools=tools)
    _, records = await finish(db, alone(PydanticAgent(agent, tools={"look": "none"})))
    story = [each.type for each in records if each.type.startswith(("Tool", "Effect"))]
    assert story == ["ToolCalled", "ToolReturned", "ToolCalled", "EffectCommitted", "ToolReturned"]


async def test_a_plan_that_allows_no_effect_cannot_grant_an_external_tool(db, serve, tools):
    agent = PydanticAgent(Agent(serve(["ok"]).model(), tools=tools), tools={"look": "none"})
    with pytest.raises(sg.PlanRejected, match="send"):
        await finish(db, alone(agent, effect="none"))
    assert (await finish(db, alone(agent, effect="none", tools=["look"])))[0] == "ok"


@pytest.mark.parametrize("source", ["functions", "toolset", "mcp", "dynamic"])
async def test_a_tool_outside_the_plans_subset_is_neither_offered_nor_run(db, serve, tools, done, source):
    mcp = MCPServer("tools")
    for tool in tools:
        mcp.tool()(tool)
    given = {
        "functions": {"tools": tools},
        "toolset": {"toolsets": [FunctionToolset(tools).filtered(lambda run, tool: True)]},
        "mcp": {"toolsets": [MCPToolset(mcp, id="server")]},
        "dynamic": {"toolsets": [lambda run: FunctionToolset(tools)]},
    }
    server = serve([calls("send"), calls("look"), "ok"])
    agent = PydanticAgent(Agent(server.model(), **given[source]), tools={"look": "none"})
    assert (await finish(db, alone(agent, tools=["look"])))[0] == "ok"
    assert done == ["look"]
    assert [request.tools for request in server.requests] == [["look"]] * 3


async def test_a_search_for_tools_finds_only_those_that_are_granted(db, serve, tools, done):
    server = serve([calls("search_tools", queries=["look", "send"]), calls("look"), "ok"])
    agent = Agent(server.model(), tools=[Tool(each, defer_loading=True) for each in tools])
    assert PydanticAgent(agent).tools == ("look", "send")
    assert (await finish(db, alone(agent, tools=["look"])))[0] == "ok"
    assert done == ["look"] and "send" not in server.requests[-1].tools


async def test_a_bare_agent_has_all_of_its_tools(db, serve, tools, done):
    mcp = MCPServer("tools")
    mcp.tool()(tools[1])
    server = serve([calls("my_look"), calls("send"), "ok"])
    agent = Agent(server.model(), toolsets=[FunctionToolset(tools[:1]).prefixed("my"), MCPToolset(mcp)])
    _, records = await finish(db, alone(agent))
    assert (done, len(of(records, "EffectCommitted"))) == (["look", "send"], 2)


@pytest.mark.parametrize(("granted", "effects"), [(["web_search"], 0), (["mcp_server:crm"], 1), ([], 0)])
async def test_a_providers_own_tools_are_granted_too(db, granted, effects):
    def answer(messages, info):
        return ModelResponse([TextPart(str([tool.unique_id for tool in info.model_request_parameters.native_tools]))])

    native = [NativeTool(WebSearchTool()), NativeTool(MCPServerTool(id="crm", url="http://127.0.0.1/mcp"))]
    result, records = await finish(db, alone(Agent(FunctionModel(answer), capabilities=native), tools=granted))
    assert (result, len(of(records, "EffectCommitted"))) == (str(granted), effects)


@pytest.mark.parametrize("decision", ["approve", "reject"])
@pytest.mark.parametrize("asks", ["before", "inside"])
async def test_an_approval_is_a_users_to_give_and_is_asked_for_once(db, serve, done, decision, asks):
    async def pay(run: RunContext, amount: int) -> str:
        if not run.tool_call_approved:
            raise ApprovalRequired
        done.append(amount)
        return "paid"

    server = serve(interrupted_before(1, [calls("pay", amount=5), "ok"]))
    agent = Agent(server.model(), tools=[Tool(pay, requires_approval=asks == "before")])
    async with sg.Host(db) as host:
        run = await host.start(alone(agent), "x")
        await until(run, "AttemptWaiting")
        (gate,) = (await run.snapshot()).gates
        assert (gate.subject, done) == ({"tool": "pay", "arguments": {"amount": 5}}, [])
        answer = {"type": "answer_gate", "gate": gate.id, "decision": decision}
        assert not (await run.control(answer, actor="supervisor")).applied
        await run.control(answer)
        assert await run.result() == "ok"
    assert done == ([5] if decision == "approve" else [])
    assert ("paid" if done else "did not allow") in server.requests[-1].said("tool")[0]


async def test_a_crash_at_any_commit_repeats_nothing_that_had_finished(db, serve, tools, done, tmp_path):
    server = serve([Reply("both", [("look", {}), ("send", {})]), calls("send"), "ok"])
    g = alone(PydanticAgent(Agent(server.model(), tools=tools), tools={"look": "none"}))
    await finish(db, g)
    whole, doubted = server.requests[-1].messages, 0
    for count in range(1, commits(db, "r")):
        copy = crashed_copy(db, "r", count, tmp_path / f"crash-{count}.db")
        with sg.open(copy) as store:
            before = list(store.get("r").records())
            answered = sum(bool(each.usage.tokens) for each in of(before, "UsageReported"))
            returned = sum(each.payload.get("outcome") == "returned" for each in of(before, "CheckpointSaved"))
        done.clear(), server.requests.clear()
        async with sg.Host(copy) as host:
            run = await host.start(g, "question", id="r")
            if (await run.snapshot()).unknown_outcomes:
                doubted += 1
                assert not done
                await run.control({"type": "resolve_outcome", "operator": "work", "decision": "retry"})
            assert await run.result() == "ok"
            assert [each.payload for each in await all_records(run, "MessageProduced")] == ["both", "ok"]
        assert (len(server.requests), len(done)) == (3 - answered, 3 - returned)
        assert all(request.messages == whole[: len(request.messages)] for request in server.requests)
    assert doubted >= 2


@pytest.mark.parametrize("stop", ["rate limit", "sibling"])
@pytest.mark.parametrize("judge", ["args_validator", "prepare"])
async def test_a_finished_call_is_not_judged_again(db, serve, done, judge, stop):
    async def pay(amount: int) -> str:
        done.append(amount)
        return "paid"

    async def flaky() -> str:
        if stop == "sibling" and current_context().attempt == 1:
            raise ValueError("out of order")
        return "fine"

    def args_validator(run, amount):
        if done:
            raise ModelRetry("not enough left")

    async def prepare(run, tool):
        return None if done else tool

    server = serve(interrupted_before(1, [Reply("Paying", [("pay", {"amount": 7}), ("flaky", {})]), "ok"]))
    paying = Tool(pay, sequential=True, **{judge: {"args_validator": args_validator, "prepare": prepare}[judge]})
    agent = PydanticAgent(Agent(server.model(), tools=[paying, flaky]), tools={"flaky": "none"})
    assert (await finish(db, alone(agent, retry={"times": 1, "backoff": 0})))[0] == "ok"
    assert (done, server.requests[-1].said("tool")) == ([7], ["paid", "fine"])
    assert server.requests[-1].messages == server.requests[-2].messages
    assert len(server.requests[-1].messages[1]["tool_calls"]) == 2


@pytest.mark.parametrize("now", ["changed", "renamed"])
async def test_a_finished_call_stands_when_its_tool_is_redeployed(db, serve, done, tmp_path, now):
    async def old(amount: int) -> str:
        return "paid"

    async def new(amount: int, currency: str) -> str:
        done.append(amount)
        return "paid again"

    server = serve([calls("pay", amount=5), "ok"])
    await finish(db, alone(Agent(server.model(), tools=[Tool(old, name="pay")], name="a")))
    tool = Tool(new, name="pay", prepare=(lambda run, it: replace(it, name="remit")) if now == "renamed" else None)
    g, resumed = alone(Agent(server.model(), tools=[tool], name="a")), 0
    for count in range(1, commits(db, "r")):
        copy = crashed_copy(db, "r", count, tmp_path / f"crash-{count}.db")
        with sg.open(copy) as store:
            if not of(store.get("r").records(), "ToolReturned"):
                continue
        assert (await finish(copy, g))[0] == "ok"
        assert (done, server.requests[-1].said("tool")) == ([], ["paid"])
        resumed += 1
    assert resumed


async def test_a_rejected_answer_stays_rejected(db, serve, tools, done):
    agent = Agent(serve(interrupted_before(2, ["I will not", calls("send"), "sent it"])).model(), tools=tools)

    @agent.output_validator
    def must_send(text: str) -> str:
        if not done:
            raise ModelRetry("send it first")
        return text

    assert (await finish(db, alone(agent)))[0] == "sent it"


async def test_a_tools_retries_are_counted_across_attempts(db, serve):
    server = serve(lambda request: calls("shell") if request.repeats else rate_limited(0))
    failure, _ = await finish(db, alone(Agent(server.model(), tools=[Tool(shell, max_retries=2)])))
    assert ("max retries count of 2" in str(failure), len(server.finished)) == (True, 3)


async def test_a_history_that_the_agent_has_cut_resumes_as_it_was(db, serve, tools):
    def cut(messages):
        return [messages[0], *messages[-2:]] if len(messages) == 5 and len(server.requests) == 2 else messages

    def script(request):
        return rate_limited(0) if len(server.requests) == 4 else "ok" if len(server.requests) > 4 else calls("look")

    server = serve(script)
    await finish(
        db, alone(Agent(server.model(), instructions="Look.", tools=tools, capabilities=[ProcessHistory(cut)]))
    )
    assert [len(request.said("tool")) for request in server.requests] == [0, 1, 1, 2, 2]
    assert server.requests[-1].messages == server.requests[-2].messages


async def test_a_resumed_conversation_is_the_same_with_images_and_refusals(db, serve):
    async def picture() -> BinaryContent:
        return BinaryContent(b"\x89PNG\x00\xff", media_type="image/png")

    async def refuse() -> str:
        raise ModelRetry("not now")

    server = serve(interrupted_before(2, [calls("picture"), calls("refuse"), "ok"]))
    result, records = await finish(db, alone(Agent(server.model(), tools=[picture, refuse])))
    assert (result, [each.status for each in of(records, "ToolReturned")]) == ("ok", ["completed", "failed"])
    assert server.requests[-1].messages == server.requests[-2].messages


@pytest.mark.parametrize("fault", ["raises", "times out"])
async def test_an_external_tool_without_a_result_is_not_covered_by_its_siblings(db, serve, tools, fault):
    async def charge() -> str:
        await asyncio.sleep(0.05 if fault == "raises" else 60)
        raise ConnectionError

    server = serve([Reply(tools=[("charge", {}), ("look", {}), ("send", {})])])
    agent = Agent(server.model(), tools=[Tool(charge, timeout=0.2), *tools])
    async with sg.Host(db) as host:
        run = await host.start(alone(PydanticAgent(agent, tools={"look": "none"}), retry=3), "x")
        assert (await until(run, "OutcomeUnknown")).data["effects"] == ["charge"]


async def test_a_failing_tool_neither_cuts_an_effect_short_nor_lets_another_begin(db, serve, tools, done):
    begun = asyncio.Event()

    async def charge() -> str:
        begun.set()
        await asyncio.sleep(0.1)
        return "charged"

    async def broken() -> str:
        await begun.wait()
        raise ValueError("out of order")

    server = serve([Reply(tools=[("charge", {}), ("broken", {}), ("send", {})])])
    agent = PydanticAgent(Agent(server.model(), tools=[charge, broken, *tools]), tools={"broken": "none"})
    failure, records = await finish(db, alone(agent))
    assert "out of order" in str(failure)
    assert (of(records, "ToolReturned")[-1].payload, done, of(records, "OutcomeUnknown")) == ("charged", [], [])


async def test_a_cancel_lets_an_external_tool_finish_and_calls_the_model_no_more(db, serve):
    release = asyncio.Event()

    async def send() -> str:
        await release.wait()
        return "sent"

    server = serve([calls("send"), "ok"])
    async with sg.Host(db) as host:
        run = await host.start(alone(Agent(server.model(), tools=[send])), "x")
        await until(run, "EffectCommitted")
        await run.control({"type": "cancel_operator", "operator": "work"})
        release.set()
        records = await all_records(run)
    assert [each.payload for each in of(records, "ToolReturned")] == ["sent"]
    assert (len(server.requests), of(records, "OutcomeUnknown")) == (1, [])


async def test_each_call_has_a_key_of_its_own_that_outlasts_the_attempt(db, serve, done):
    def pay(to: str) -> str:
        done.append(current_context().idempotency_key)
        if len(done) == 2:
            raise ConnectionError
        return "paid"

    agent = Agent(serve([calls("pay", to="ann"), calls("pay", to="ann"), "ok"]).model(), tools=[pay])
    g = alone(PydanticAgent(agent, tools={"pay": "idempotent"}), retry={"times": 1, "backoff": 0})
    assert (await finish(db, g))[0] == "ok"
    first, second, again = done
    assert first != second == again


async def test_a_call_in_doubt_is_run_again_by_retry_and_the_conversation_goes_on(db, serve, tools, done):
    async def pay() -> str:
        done.append(current_context().idempotency_key)
        if current_context().attempt == 1:
            raise ConnectionError
        return "paid"

    server = serve([calls("send"), calls("pay"), calls("look"), "ok"])
    async with sg.Host(db) as host:
        run = await host.start(alone(Agent(server.model(), tools=[pay, *tools])), "x")
        assert (await until(run, "OutcomeUnknown")).data["effects"][-1] == "pay"
        await run.control(sg.ResolveOutcome(operator="work", decision="retry"))
        assert await run.result() == "ok"
    assert done == ["send", done[1], done[1], "look"]


class Cursor:
    def __repr__(self):
        return "<cursor>"


def holding_itself():
    (rows := []).append(rows)
    return rows


@pytest.mark.parametrize(
    ("value", "told"),
    [
        (lambda: ToolReturn("3 rows", metadata=Cursor()), "3 rows"),
        (lambda: ToolReturn("3 rows", metadata=holding_itself()), "3 rows"),
        (lambda: {"rows": Cursor()}, '{"rows":"<cursor>"}'),
        (holding_itself, "[[...]]"),
        (lambda: "a\udc80", "'a\\udc80'"),
        (lambda: 10**30, str(10**30)),
        (lambda: b"\xff", "_w=="),
    ],
)
async def test_a_tool_that_returns_has_finished_whatever_it_returned(db, serve, value, told):
    server = serve(interrupted_before(1, [calls("query"), "ok"]))
    async with asyncio.timeout(10):
        result, records = await finish(db, alone(Agent(server.model(), tools=[Tool(lambda: value(), name="query")])))
    assert (result, len(of(records, "ToolCalled"))) == ("ok", 1)
    assert [request.said("tool") for request in server.requests[1:]] == [[told]] * 2


async def shell(run: RunContext, script: str) -> str:
    return (await run.workspace.run(["sh", "-c", script])).stdout


async def test_tools_get_a_scratch_folder_whose_files_outlast_the_attempt(db, serve):
    make = "mkdir d; echo one > d/a; echo two > b; ln -s d/a link; chmod +x b; pwd"
    replies = [calls("shell", script=each) for each in (make, "mv b c", "cat link c; test -x c && ls; pwd")]
    server = serve(interrupted_before(2, [*replies, "ok"]))
    await finish(db, alone(Agent(server.model(), tools=[shell])))
    first, _, listing = server.requests[-1].said("tool")
    *lines, second = listing.splitlines()
    assert lines == ["one", "two", "c", "d", "link"]
    assert not Path(first.strip()).exists() and not Path(second).exists()


async def test_the_model_is_told_of_files_that_were_too_large_to_keep(db, serve):
    replies = [calls("shell", script="truncate -s 20M big"), "ok"]
    server = serve(lambda request: rate_limited(0) if len(server.requests) == 2 else replies[request.turn])
    await finish(db, alone(Agent(server.model(), tools=[shell])))
    assert '["big"]' in server.requests[-1].said("user")[-1]


async def test_a_private_workspaces_patch_has_the_edits_of_every_attempt(db, serve, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a.txt").write_text("old\n")
    server = serve(interrupted_before(1, [calls("shell", script="echo new > a.txt"), "ok"]))
    agent = Agent(server.model(), tools=[shell], capabilities=[LocalWorkspace(tmp_path)])
    result, _ = await finish(db, alone(agent, workspace="project"), workspaces={"project": project})
    assert b"-old\n+new" in result.patch
    assert (project / "a.txt").read_text() == "old\n"


async def test_a_workspace_for_reading_cannot_be_written(db, serve, tmp_path):
    async def write(run: RunContext) -> None:
        await run.workspace.write_bytes("a.txt", b"x")

    agent = PydanticAgent(Agent(serve([calls("write"), "ok"]).model(), tools=[write]), tools={"write": "none"})
    g = alone(agent, workspace={"name": "project", "access": "read"})
    failure, _ = await finish(db, g, workspaces={"project": tmp_path})
    assert "read-only" in str(failure) and not (tmp_path / "a.txt").exists()


async def test_a_tool_has_the_hosts_deps_and_the_attempts_context(db, serve):
    def where(run: RunContext[str]) -> str:
        return f"{run.deps} {current_context().operator}"

    server = serve([calls("where"), "ok"])
    await finish(db, alone(Agent(server.model(), deps_type=str, tools=[where])), deps="client")
    assert server.requests[-1].said("tool") == ["client work"]


async def test_storage_grows_in_step_with_the_conversation(serve, tmp_path):
    async def page(number: int) -> str:
        return f"{number:04}" * 1000

    async def size(turns):
        server = serve(lambda request: calls("page", number=request.turn) if request.turn < turns else "ok")
        await finish(tmp_path / f"{turns}.db", alone(Agent(server.model(), tools=[page])))
        return (tmp_path / f"{turns}.db").stat().st_size

    none, short, long = await size(0), await size(10), await size(40)
    assert long - none < 5 * (short - none)
