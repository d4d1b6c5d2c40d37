"""Permits, rates and fair shares, as the agents of a real host meet them."""

import asyncio
import threading
from itertools import pairwise

import pytest
from service.parts import Gauge, fan, items, waits
from support import all_records, commits, crashed_copy, now, until

import streamgraph as sg
from streamgraph.testing import virtual_time


async def finish(*runs):
    return [await run.result() for run in runs]


@virtual_time
async def test_the_caps_of_host_owner_run_and_operator_are_reached_and_never_passed(db):
    gauge = Gauge()

    async def work(ctx: sg.Context, item):
        with gauge.holding("all", ctx.run_id, ctx.run_id[0]):
            await asyncio.sleep(1)

    async with sg.Host(db, limits={"concurrency": 8, "per_owner": 4, "per_run": 3}) as host:
        sizes = {"a1": 60, "a2": 20, "b1": 20, "c1": 20}
        graphs = {id: fan(work, concurrency=2 if id == "c1" else None) for id in sizes}
        await finish(*[await host.start(graphs[id], items(size), id=id, owner=id[0]) for id, size in sizes.items()])
    assert [gauge.peak[name] for name in ("all", "a", "a1", "c1")] == [8, 4, 3, 2]


@pytest.mark.parametrize(("limits", "needs"), [({"per_store": 3}, None), ({"gpu": 1.5}, {"gpu": 0.5})])
async def test_two_hosts_on_one_store_do_not_multiply_a_limit(db, limits, needs):
    gauge = Gauge()
    g = fan(gauge.agent(0.02), needs=needs)
    async with sg.Host(db, limits=limits) as one, sg.Host(db, limits=limits) as two:
        assert await finish(await one.start(g, items(20)), await two.start(g, items(20))) == [items(20)] * 2
    assert gauge.peak["all"] == 3


@virtual_time
async def test_work_that_waits_for_one_pool_holds_nothing_of_another(db):
    both, single = Gauge(), Gauge()
    async with sg.Host(db, limits={"a": 1, "b": 1}) as host:
        await finish(
            await host.start(fan(Gauge().agent(10), needs={"a": 1}), [0]),
            await host.start(fan(both.agent(), needs={"a": 1, "b": 1}), [0]),
            await host.start(fan(single.agent(), needs={"b": 1}), [0]),
        )
    assert single.starts + both.starts == pytest.approx([0, 10])


async def test_plain_functions_get_as_many_threads_as_permits(db):
    everyone = threading.Barrier(50)

    def meet(ctx: sg.BlockingContext, item):
        ctx.usage(tokens=1)
        return everyone.wait(60)

    async with sg.Host(db, limits={"concurrency": 50}) as host:
        run = await host.start(fan(meet), items(50))
        assert sorted(await run.result()) == items(50)


@virtual_time
async def test_permits_are_held_until_cancelled_work_has_stopped_or_is_abandoned(db):
    async def linger(seconds):
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(seconds)

    for seconds, held in (5, 5), (500, 30):
        gauge = Gauge()
        async with sg.Host(db, limits={"concurrency": 1}) as host:
            holder, began = await host.start(fan(linger), [seconds]), now()
            waiter = await host.start(fan(gauge.agent()), [0])
            await holder.control(sg.Stop())
            await waiter.result()
        assert gauge.starts == pytest.approx([began + held])


@pytest.mark.parametrize("name", ["concurrency", "per_store", "per_owner", "per_run", "model"])
@virtual_time
async def test_a_limit_can_be_raised_and_lowered_while_work_runs(db, name):
    gauge = Gauge()
    async with sg.Host(db, limits={"model": 50, name: 1}) as host:
        run = await host.start(fan(gauge.agent(10), needs={"model": 1}), items(9), owner="a")
        await asyncio.sleep(5)
        host.set_limits({name: 4})
        await asyncio.sleep(1)
        host.set_limits({name: 2})
        assert await run.result() == items(9)
    assert gauge.starts == pytest.approx([0, 5, 5, 5, 15, 15, 25, 25, 35])


@pytest.mark.parametrize("bad", [0, -1, float("inf"), float("nan"), "4", True, {"rps": 1}, {"rpm": 0}])
@pytest.mark.parametrize("name", ["concurrency", "model"])
@virtual_time
async def test_a_bad_limit_is_named_and_changes_nothing(db, name, bad):
    with pytest.raises(sg.BadLimit, match=name):
        sg.Host(db, limits={name: bad})
    gauge = Gauge()
    async with sg.Host(db, limits={"model": 2}) as host:
        with pytest.raises(sg.BadLimit, match=name):
            host.set_limits({"per_run": 1, name: bad})
        await finish(await host.start(fan(gauge.agent(), needs={"model": 1}), items(4)))
    assert gauge.peak["all"] == 2


@virtual_time
async def test_a_pool_must_exist_and_can_be_added_later(db):
    g = fan(Gauge().agent(), needs={"model": 2})
    async with sg.Host(db) as host:
        for size in 1, 2:
            with pytest.raises(sg.PlanRejected, match="model"):
                await host.start(g, [0])
            host.set_limits({"model": size})
        assert await finish(await host.start(g, [0])) == [[0]]


def most_in_a_minute(starts):
    return max(sum(start <= other < start + 60 for other in starts) for start in starts)


@virtual_time
async def test_requests_per_minute_hold_across_runs_and_a_restart(db):
    gauge, limits = Gauge(), {"model": {"rpm": 30}}
    g = fan(gauge.agent(0), needs={"model": 1})
    async with sg.Host(db, limits=limits) as host:
        runs = [await host.start(g, items(40)) for _ in range(2)]
        await asyncio.sleep(70)
    async with sg.Host(db, limits=limits, graphs=[g]) as host:
        await finish(*[await host.get(run.id) for run in runs])
    assert min(later - earlier for earlier, later in pairwise(gauge.starts)) >= 2
    assert gauge.starts[-1] <= 79 * 2 / 0.95


@pytest.mark.parametrize("reserve", [None, {"tokens": 100}, {"tokens": 300}])
@virtual_time
async def test_tokens_per_minute_are_settled_from_real_usage(db, reserve):
    gauge = Gauge()
    async with sg.Host(db, limits={"model": {"tpm": 2000}}) as host:
        await finish(await host.start(fan(gauge.agent(tokens=100), needs={"model": 1}, reserve=reserve), items(60)))
    assert 17 <= most_in_a_minute(gauge.starts) <= 20


@pytest.mark.parametrize("restart", [False, True])
@virtual_time
async def test_retry_after_cools_its_whole_pool_and_no_other(db, restart):
    cooled, other, limits = Gauge(), Gauge(), {"hot": 1, "other": 1}

    async def call(ctx: sg.Context, item):
        if (item, ctx.attempt) == (0, 1):
            raise sg.RetryAfter(30)
        with cooled.holding():
            return item

    g = fan(call, needs={"hot": 1})
    g.map("elsewhere", other.agent(0.1), g.input.items, needs={"other": 1})
    async with sg.Host(db, limits=limits) as host:
        run = await host.start(g, items(30), id="r")
        await (asyncio.sleep(10) if restart else run.result())
    async with sg.Host(db, limits=limits) as host:
        run = await host.resume("r", g)
        assert await run.result() == items(30)
        wait = next(each for each in await waits(run, "work") if each["reason"] == "cooldown")
        assert (wait["resource"], wait["until"]) == ("hot", pytest.approx((await run.snapshot()).started + 30, abs=0.1))
    assert cooled.starts[0] == pytest.approx(30) and cooled.starts[1] > 30.1
    assert other.starts[-1] < 3


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "soon", None])
@virtual_time
async def test_a_nonsense_retry_after_shuts_no_pool(db, seconds):
    async def call(item):
        if item == 0:
            raise sg.RetryAfter(seconds)
        return item

    async with sg.Host(db, limits={"model": 1}) as host:
        run = await host.start(fan(call, needs={"model": 1}, on_failure="partial"), items(3))
        assert await asyncio.wait_for(run.result(), 60) == [1, 2]


@virtual_time
async def test_urgent_work_goes_next_and_the_rest_still_gets_turns(db):
    order = []

    async def work(ctx: sg.Context, item):
        order.append(ctx.operator)
        await asyncio.sleep(1)

    async def later():
        await asyncio.sleep(5.5)
        return items(200)

    g = fan(work, needs={"model": 1})
    g.map("urgent", work, g.task("later", later).items, needs={"model": 1}, priority=10)
    async with sg.Host(db, limits={"model": 1}) as host:
        await finish(await host.start(g, items(100)))
    assert order.index("urgent") == 6
    assert 10 <= order[6:206].count("work") <= 40


@virtual_time
async def test_owners_share_evenly_however_many_runs_they_have(db):
    gauge = Gauge()
    g = fan(gauge.agent())
    async with sg.Host(db, limits={"concurrency": 8}) as host:
        for id in "a1", "a2", "a3", "a4", "b1":
            await host.start(g, items(100), id=id, owner=id[0])
        await asyncio.sleep(4.5)
        assert [gauge.held[id] for id in ("a1", "a2", "a3", "a4", "b1")] == [1, 1, 1, 1, 4]


@virtual_time
async def test_neither_a_small_run_nor_a_wide_request_waits_for_a_backlog(db):
    async def uneven(item):
        await asyncio.sleep(1 + item % 4 / 4)

    async with sg.Host(db, limits={"gpu": 4}) as host:
        await host.start(fan(uneven, needs={"gpu": 1}), items(2000))
        await finish(await host.start(fan(uneven, needs={"gpu": 1}), items(5)))
        assert now() < 6
        await finish(await host.start(fan(uneven, needs={"gpu": 4}), [0]))
        assert now() < 10


@virtual_time
async def test_a_wait_is_recorded_once_with_its_reason_and_holders(db):
    async with sg.Host(db, limits={"model": 1}) as host:
        await host.start(fan(Gauge().agent(100), needs={"model": 1}), [0], id="holder")
        run = await host.start(fan(Gauge().agent(), needs={"model": 1}), items(50))
        await until(run, "ResourceWaiting")
        before = commits(db, run.id)
        await finish(await host.start(fan(Gauge().agent(), concurrency=1), items(50)))
        assert commits(db, run.id) == before
        wait = (await run.snapshot()).operators["work"].wait
        assert (wait.reason, wait.resource, wait.holders) == ("permit", "model", ("holder/work",))
        assert len(await all_records(run, "ResourceWaiting")) == 1


@virtual_time
async def test_a_wait_for_budget_is_not_recorded_again_for_each_item(db):
    async with sg.Host(db) as host:
        g = fan(Gauge().agent(tokens=1), reserve={"tokens": 600})
        run = await host.start(g, items(50), budget={"tokens": 1000})
        assert len(await waits(run)) == 1


@virtual_time
async def test_a_wait_is_recorded_again_when_its_reason_changes(db):
    async with sg.Host(db, limits={"model": 1}) as host:
        await host.start(fan(Gauge().agent(100), needs={"model": 1}), [0])
        run = await host.start(fan(Gauge().agent(), needs={"model": 1}), [0])
        for control in sg.PauseSubgraph(), sg.ResumeSubgraph():
            await asyncio.sleep(10)
            await run.control(control)
        assert [each["reason"] for each in await waits(run)] == ["permit", "paused", "permit"]


@pytest.mark.parametrize("pool", [{"rpm": 60}, {"tpm": 6000}])
@virtual_time
async def test_owners_share_a_rate_evenly_however_long_their_calls_take(db, pool):
    quick, slow = Gauge(), Gauge()
    async with sg.Host(db, limits={"model": pool}) as host:
        for owner, agent in {"a": quick.agent(0.1, tokens=100), "b": slow.agent(30, tokens=100)}.items():
            await host.start(fan(agent, needs={"model": 1}, reserve={"tokens": 100}), items(200), owner=owner)
        await asyncio.sleep(120)
    assert abs(len(quick.starts) - len(slow.starts)) <= 2


@virtual_time
async def test_long_calls_do_not_crowd_quick_ones_out_of_a_pool_that_also_has_a_rate(db):
    quick, slow = Gauge(), Gauge()
    async with sg.Host(db, limits={"model": {"concurrency": 4, "rpm": 600}}) as host:
        for owner, agent in {"a": slow.agent(30), "b": quick.agent(1)}.items():
            await host.start(fan(agent, needs={"model": 1}), items(400), owner=owner)
        await asyncio.sleep(120)
    assert slow.peak["all"] == 2 and len(quick.starts) > 200


@virtual_time
async def test_a_cool_down_survives_a_crash_just_after_the_refusal(db, tmp_path):
    gauge = Gauge()

    async def call(ctx: sg.Context, item):
        if (item, ctx.attempt) == (0, 1):
            raise sg.RetryAfter(30)
        with gauge.holding():
            return item

    g, limits = fan(call, needs={"model": 1}), {"model": 1}
    async with sg.Host(db, limits=limits) as host:
        await until(await host.start(g, items(5), id="r"), "AttemptFailed")
        copy = crashed_copy(db, "r", commits(db, "r"), tmp_path / "crashed.db")
    async with sg.Host(copy, limits=limits, graphs=[g]) as host:
        assert await finish(await host.get("r")) == [items(5)]
    assert gauge.starts[0] == pytest.approx(30, abs=0.01)
