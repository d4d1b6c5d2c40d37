import asyncio
import logging

import pytest
from support import until

import streamgraph as sg
from streamgraph.testing import virtual_time

PLAN = "name: echo\noutput: a\noperators:\n  - {name: a, kind: task, agent: echo, inputs: [input]}\n"


def spender():
    async def spend(ctx, item):
        await asyncio.sleep(1)
        await ctx.usage(tokens=5)

    g = sg.Graph("spender")
    g.map("spend", spend, g.input.items, reserve={"tokens": 5}, concurrency=1)
    return g


@virtual_time
async def test_another_budget_holds_from_the_moment_that_a_run_is_started_again(db):
    async with sg.Host(db) as host:
        await host.start(spender(), list(range(100)), id="r")
    async with sg.Host(db) as host:
        run = await host.start(spender(), list(range(100)), id="r", budget={"tokens": 10})
        with pytest.raises(sg.RunFailed, match="exhausted"):
            await run.result()
        assert (await run.snapshot()).usage.tokens == 10


@virtual_time
async def test_a_repeated_start_does_not_undo_a_later_change_of_budget(db):
    terms = {"tokens": 10, "on_exhausted": "hold"}
    async with sg.Host(db) as host:
        run = await host.start(spender(), list(range(6)), id="r", budget=terms)
        await until(run, "BudgetExhausted")
        await run.control({"type": "set_budget", "budget": {"tokens": 30}})
        await (await host.start(spender(), list(range(6)), id="r", budget=terms)).result()
        assert (await run.snapshot()).usage.tokens == 30


async def test_a_plan_can_be_given_as_text_or_by_its_path(db, tmp_path):
    (path := tmp_path / "plan.yaml").write_text(PLAN)
    async with sg.Host(db, agents={"echo": lambda value: value}) as host:
        assert [await (await host.start(source, 7)).result() for source in (PLAN, path)] == [7, 7]


@pytest.mark.parametrize("actor", ["policy", "mechanism", "Supervisor", "supervisor:gpt"])
async def test_no_name_of_a_kind_of_actor_passes_for_a_user(db, actor):
    g = sg.Graph("gated")
    g.output = g.gate("ask", g.input)
    async with sg.Host(db) as host:
        run = await host.start(g, 1)
        answer = {"type": "answer_gate", "gate": (await run.snapshot()).gates[0].id, "decision": "approve"}
        if actor in ("policy", "mechanism"):
            with pytest.raises(sg.BadValue):
                await run.control(answer, actor=actor)
        else:
            assert not (await run.control(answer, actor=actor)).applied
        assert (await run.snapshot()).gates


def test_a_graph_that_is_to_be_adopted_needs_a_name(db):
    g = sg.Graph()
    g.task("a", lambda: 1)
    with pytest.raises(sg.BadValue, match="name"):
        sg.Host(db, graphs=[g])


@virtual_time
async def test_old_runs_can_be_found_and_deleted(db):
    async with sg.Host(db) as host:
        for id in ("old", "new"):
            await (await host.start(spender(), [0], id=id)).result()
        new, _ = await host.runs()
        await host.delete(info.id for info in await host.runs(ended_before=new.ended))
        assert [info.id for info in await host.runs()] == ["new"]


@virtual_time
async def test_leaving_warns_of_external_work_that_it_interrupts(db, caplog):
    async def pay():
        await asyncio.sleep(60)

    g = sg.Graph("pay")
    g.task("pay", pay, effect="external")
    with caplog.at_level(logging.WARNING, "streamgraph"):
        async with sg.Host(db) as host:
            await host.start(g, id="r")
    assert "'pay' in run 'r'" in caplog.text
