"""Whatever the mix of runs, limits and budgets: no limit is passed, no budget overspent, and no work left behind."""

import asyncio
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from service.parts import Gauge, fan
from support import check_replays

import streamgraph as sg
from streamgraph.testing import virtual_time

caps = st.none() | st.integers(1, 4)
limit_sets = st.fixed_dictionaries(
    {
        "concurrency": st.integers(1, 6),
        "per_store": caps,
        "per_owner": caps,
        "per_run": caps,
        "gpu": st.integers(2, 4),
        "model": st.fixed_dictionaries(
            {"concurrency": st.integers(2, 4), "rpm": st.sampled_from([None, 30]), "tpm": st.sampled_from([None, 900])}
        ),
    }
)
behaviours = st.sampled_from(["return", "return", "fail", "refuse", "ask", "hang"])
stages = st.fixed_dictionaries(
    {
        "needs": st.dictionaries(st.sampled_from(["gpu", "model"]), st.sampled_from([0.5, 1, 2])),
        "concurrency": caps,
        "priority": st.integers(0, 2),
        "buffer": st.integers(1, 3),
        "reserve": st.fixed_dictionaries({"tokens": st.integers(10, 100)}),
    }
)
jobs = st.lists(st.tuples(behaviours, st.integers(0, 3), st.integers(0, 100)), min_size=1, max_size=6)
pipelines = st.lists(stages, min_size=1, max_size=3)
stops = st.sampled_from([None, None, None, 1, 4])


def pipeline(gauge, stages, owner=None, group_budget=None):
    """Maps in a row, each fed by the messages of the last. A job says how its first attempts behave."""

    def agent(needs, reserve, **_):
        async def work(ctx: sg.Context, job):
            behaviour, seconds, percent = job if ctx.attempt == 1 else ("return", *job[1:])
            names = "all", ctx.run_id, (ctx.run_id, ctx.operator), owner
            with gauge.holding(*names, **needs):
                await asyncio.sleep(1000 if behaviour == "hang" else seconds)
                await ctx.usage(tokens=reserve["tokens"] * percent // 100)
            if behaviour in ("fail", "refuse"):
                raise ValueError("once") if behaviour == "fail" else sg.RetryAfter(seconds + 1)
            if behaviour == "ask":
                await ctx.ask_permission("go on?")
            await ctx.emit(job)
            with gauge.holding(*names, **needs):
                await asyncio.sleep(0.5)
            return job

        return work

    g = sg.Graph("pipeline")
    flow = g.input.items
    with g.group("team", budget=group_budget):
        for index, stage in enumerate(stages):
            g.output = last = g.map(f"stage {index}", agent(**stage), flow, retry=1, timeout=20, **stage)
            flow = last.messages
    return g


async def attend(run):
    """Approve each request after a while, until the run ends."""
    async for record in run.records():
        if record.type == "GateOpened":
            await asyncio.sleep(2)
            await run.control(sg.AnswerGate(gate=record.data["gate"], decision="approve"))
    return await run.snapshot()


@settings(max_examples=60)
@given(
    limit_sets, st.lists(st.tuples(st.sampled_from([None, "a", "b"]), pipelines, jobs, stops), min_size=1, max_size=4)
)
@virtual_time
async def test_no_limit_is_passed_and_all_work_that_is_not_stopped_finishes(limits, runs):
    async def see_through(id, owner, stages, work, stop_after):
        run = await host.start(pipeline(gauge, stages, owner), work, id=id, owner=owner)
        if stop_after:
            await asyncio.sleep(stop_after)
            await run.control(sg.Stop())
        else:
            await attend(run)
            assert sorted(map(tuple, await run.result())) == sorted(work)
        for index, stage in enumerate(stages):
            assert gauge.peak[id, f"stage {index}"] <= (stage["concurrency"] or 99)
        assert gauge.peak[id] <= (limits["per_run"] or 99)

    gauge = Gauge()
    with tempfile.TemporaryDirectory() as folder:
        async with sg.Host(Path(folder, "runs.db"), limits=limits) as host, asyncio.timeout(10**5):
            await asyncio.gather(*(see_through(f"run {index}", *each) for index, each in enumerate(runs)))
            # Every permit has come back: a request for the whole of both pools starts.
            everything = {"gpu": limits["gpu"], "model": limits["model"]["concurrency"]}
            await (await host.start(fan(Gauge().agent(), needs=everything), [0])).result()
        check_replays(Path(folder, "runs.db"))
    assert gauge.peak["all"] <= min(limits["concurrency"], limits["per_store"] or 99)
    assert max(gauge.peak["a"], gauge.peak["b"]) <= (limits["per_owner"] or 99)
    assert gauge.peak["gpu"] <= limits["gpu"] and gauge.peak["model"] <= limits["model"]["concurrency"]


@settings(max_examples=80)
@given(pipelines, jobs, st.integers(100, 900), st.sampled_from(["run", "group"]), st.integers(1, 6))
@virtual_time
async def test_honest_reservations_never_overspend_and_a_run_gives_up_only_when_work_cannot_fit(
    stages, work, tokens, scope, concurrency
):
    budgets = {scope: {"tokens": tokens}}
    with tempfile.TemporaryDirectory() as folder:
        limits = {"concurrency": concurrency, "gpu": 4, "model": 4}
        async with sg.Host(Path(folder, "runs.db"), limits=limits) as host, asyncio.timeout(10**5):
            g = pipeline(Gauge(), stages, group_budget=budgets.get("group"))
            end = await attend(await host.start(g, work, budget=budgets.get("run")))
        check_replays(Path(folder, "runs.db"))
    assert end.usage.tokens <= tokens
    if end.status != "completed":
        assert end.status == "budget_exhausted"
        assert end.usage.tokens + max(stage["reserve"]["tokens"] for stage in stages) > tokens
