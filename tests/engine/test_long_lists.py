"""A long list reaches each of its readers as that one has room, and never keeps a run from its end."""

import asyncio

import pytest
from engine.common import echo, forever
from support import all_records, until

import streamgraph as sg
from streamgraph.testing import virtual_time

LONG = list(range(16_000))


async def count(values: list[int]) -> int:
    return len(values)


@virtual_time
async def test_a_stuck_reader_holds_no_other_up_and_a_stop_cancels_only_what_it_was_given(db):
    g = sg.Graph("two readers")
    g.map("stuck", forever, g.input.items, concurrency=1)
    g.task("count", count, g.map("quick", echo, g.input.items))
    async with sg.Host(db) as host:
        run = await host.start(g, LONG)
        assert (await until(run, "OperatorCompleted", "count")).payload == len(LONG)
        await run.control(sg.Stop())
        assert 10_000 <= len(await all_records(run, "ItemCancelled", "stuck")) <= 12_000


@pytest.mark.parametrize("background", [False, True])
@virtual_time
async def test_a_budget_ends_the_run_with_much_of_the_list_to_go(db, background):
    async def call(ctx, value):
        await ctx.usage(tokens=1)

    g = sg.Graph("costly")
    g.map("call", call, g.input.items, reserve={"tokens": 1})
    if background:
        g.task("watch", forever, g.input, detached=True)
    async with sg.Host(db) as host:
        run = await host.start(g, LONG, budget={"tokens": 10})
        with pytest.raises(sg.RunFailed) as failure:
            await asyncio.wait_for(run.result(), 60)
    assert failure.value.status == "budget_exhausted"


@virtual_time
async def test_the_rest_arrives_after_a_restart(db):
    def graph(agent):
        g = sg.Graph("long")
        g.output = g.task("count", count, g.map("each", agent, g.input.items))
        return g

    async with sg.Host(db, agents={"work": forever}, shutdown_grace=0) as host:
        await until(await host.start(graph("work"), LONG, id="r"), "OperatorStarted")
    async with sg.Host(db, agents={"work": echo}) as host:
        assert await (await host.start(graph("work"), LONG, id="r")).result() == len(LONG)


@pytest.mark.parametrize("ending", ["cancel", "max_failures"])
@virtual_time
async def test_a_map_that_ends_early_leaves_an_outcome_for_every_item(db, ending):
    async def work(value):
        if ending == "cancel":
            await forever()
        raise ValueError(value)

    g = sg.Graph("cut short")
    g.output = g.all_settled("all", g.map("each", work, g.input.items, max_failures=1))
    async with sg.Host(db) as host:
        run = await host.start(g, LONG)
        if ending == "cancel":
            await run.control(sg.CancelOperator(operator="each"))
        assert [outcome.key for outcome in await run.result()] == [str(index) for index in LONG]
