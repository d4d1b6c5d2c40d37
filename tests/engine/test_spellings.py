"""What a user would naturally write either works, or is refused before the run starts."""

import functools
import json
from dataclasses import dataclass

import pytest
from engine.common import chain, echo, single
from support import all_records, check_replays

import streamgraph as sg
from streamgraph.contract import PerItem


async def last(value, ctx: sg.Context):
    return [value, ctx.operator]


async def by_keyword(value, *, ctx: sg.Context):
    return [value, ctx.operator]


async def after_a_default(value, unused=None, ctx: sg.Context | None = None):
    return [value, ctx.operator]


def blocking(*values, ctx: sg.BlockingContext):
    ctx.heartbeat()
    return [*values, ctx.operator]


def bound(value, ctx="work"):
    return [value, ctx]


@pytest.mark.parametrize(
    "agent", [last, by_keyword, after_a_default, blocking, bound, lambda value, ctx: [value, ctx.operator]]
)
async def test_the_context_may_be_any_parameter(db, agent):
    async with sg.Host(db) as host:
        assert await (await host.start(single(agent, fed=True), 7)).result() == [7, "work"]


async def test_a_keyword_that_nothing_would_fill_is_refused_at_the_start(db):
    def tuned(*, model):
        return model

    async with sg.Host(db) as host:
        with pytest.raises(sg.StreamgraphError, match="keyword-only parameter 'model'"):
            await host.start(single(tuned))
        assert await host.runs() == []
        assert await (await host.start(single(functools.partial(tuned, model="m")))).result() == "m"


async def test_a_verifier_without_room_for_the_rubric_is_told_so(db):
    g = sg.Graph()
    g.verify("check", lambda artifact: "pass", g.input, rubric="Be brief")
    async with sg.Host(db) as host:
        with pytest.raises(sg.PlanRejected, match=r"Give it 2 parameter.*`rubric`"):
            await host.start(g, "text")


@pytest.mark.parametrize(
    ("parts", "keywords", "expected"),
    [
        ((0.5, "half"), {}, {"done": 0.5, "message": "half"}),
        (("x",), {"done": 1}, {"done": 1, "message": "x"}),
        (("x", 1, 2), {}, {"done": 1, "total": 2, "message": "x"}),
        ((None, 2, None), {}, {"total": 2}),
        (({"step": 1, "done": 3},), {"file": "a"}, {"step": "1", "done": 3, "file": "a"}),
    ],
)
async def test_progress_takes_its_parts_in_any_order(db, parts, keywords, expected):
    async def work(ctx):
        await ctx.progress(*parts, **keywords)

    async with sg.Host(db) as host:
        run = await host.start(single(work))
        await run.result()
        assert (await run.snapshot()).operators["work"].progress == expected


async def test_a_message_is_found_by_the_key_that_it_was_given(db):
    async def work(ctx):
        if ctx.attempt == 1:
            await ctx.emit("three", key=3)
            raise ConnectionError
        return [3 in ctx.emitted, "3" in ctx.emitted, 4 in ctx.emitted, ctx.emitted[3], ctx.emitted.get(3), ctx.emitted]

    async with sg.Host(db) as host:
        run = await host.start(single(work, retry={"times": 1, "backoff": 0}))
        assert await run.result() == [True, True, False, "three", "three", {"3": "three"}]


async def test_a_conflict_does_not_blame_the_plan(db):
    async with sg.Host(db) as host:
        await host.start(single(echo, fed=True), 1, id="a")
        with pytest.raises(sg.RunConflict, match=r"^run 'a' .*another input\. Use another id"):
            await host.start(single(echo, fed=True), 2, id="a")


async def test_an_exhausted_budget_is_named_once_with_the_way_on(db):
    async with sg.Host(db) as host:
        run = await host.start(chain(echo, 3), 1, budget={"activations": 1})
        with pytest.raises(sg.RunFailed, match=r"^the run exhausted its budget: \d.*fork it with a larger `budget`"):
            await run.result()


async def test_all_that_a_host_gives_turns_into_json(db):
    g = sg.Graph()
    g.output = g.gate("review", g.task("make", lambda: b"\xff"))
    async with sg.Host(db) as host:
        run = await host.start(g, id="r")
        async for record in run.records():
            if record.type == "GateOpened":
                snapshot = await run.snapshot()
                receipt = await run.control(sg.AnswerGate(gate=snapshot.gates[0].id, decision="approve"))
        outcomes, records = [each async for each in run.outcomes("make")], await all_records(run)
        things = [snapshot, snapshot.gates, receipt, outcomes, records, await host.runs()]
    whole, gates, answer, made, log, infos = json.loads(json.dumps(sg.as_json(things), allow_nan=False))
    assert whole == snapshot.as_json() and gates == whole["gates"]
    assert log == [record.as_json() for record in records]
    assert (answer["applied"], made[0]["status"], infos[0]["id"]) == (True, "completed", "r")


@dataclass
class Row:
    number: int


async def test_a_class_is_an_agent_that_gives_its_instances(db):
    g = sg.Graph("rows")
    g.output = g.map("row", Row, g.map("number", int, g.input.items))
    async with sg.Host(db) as host:
        assert await (await host.start(g, ["1"])).result() == [Row(1)]


async def test_a_control_takes_a_number_as_a_key_and_says_how_long_a_batch_may_be(db):
    g = sg.Graph("asked")
    g.output = g.gate("ask", g.input.items)
    async with sg.Host(db) as host:
        run = await host.start(g, ["a", "b"])
        assert (await run.control({"type": "cancel_operator", "operator": "ask", "key": 1})).applied
        for batch in ([], [sg.Stop()] * 1001):
            assert "1 to 1,000 controls" in (await run.control(batch)).reason


async def test_a_kind_for_each_item_needs_only_on_row(db):
    class Each(PerItem):
        name = "each"

        def on_row(self, op, key, items):
            op.run(key, [item.value for item in items], items)

    g = sg.Graph("own")
    g.output = g.operator(Each, "double", lambda number: 2 * number, g.input.items)
    async with sg.Host(tmp := db.with_name("own.db")) as host:
        assert await (await host.start(g, [1, 2, 3])).result() == [2, 4, 6]
    check_replays(tmp, [Each])
