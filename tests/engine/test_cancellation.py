"""Cancels, stops, and the permits that must come back after them."""

import asyncio
import contextlib
import random
import threading
from collections import Counter

import pytest
from engine.common import STOP, after, cancel, echo, failure_of, forever, single, statuses, stored, under_way
from support import all_records, commits, now, until

import streamgraph as sg
from streamgraph.testing import virtual_time


async def dawdle(plan):
    """Let a few turns of the loop pass, and perhaps whole commits too."""
    seconds, turns = plan
    await asyncio.sleep(seconds)
    for _ in range(turns):
        await asyncio.sleep(0)
    return "done"


@virtual_time
async def test_a_cancel_and_a_completion_race_to_one_ending(db):
    g = single(dawdle, fed=True)
    g.task("bystander", after(5))

    async def race(host, seed):
        draw = random.Random(seed).randrange
        run = await host.start(g, (draw(2), draw(6)))
        await dawdle((draw(2), draw(6)))
        receipt = await run.control(cancel("work"))
        endings = {"OperatorCompleted", "OperatorCancelled", "OperatorFailed"}
        (ending,) = [each for each in await all_records(run, operator="work") if each.type in endings]
        assert ending.status == ("cancelled" if receipt.applied else "completed")
        assert receipt.applied or f"ended as completed at position {ending.position}" in receipt.reason
        return ending.status

    async with sg.Host(db, limits={"concurrency": 1500}) as host:
        endings = Counter(await asyncio.gather(*(race(host, seed) for seed in range(1000))))
    assert min(endings["completed"], endings["cancelled"]) > 100


async def test_messages_outlive_a_cancel(db):
    emitted = asyncio.Event()

    async def produce(ctx):
        for n in range(100):
            if n == 40:
                emitted.set()
                await forever()
            await ctx.emit(n)

    async with sg.Host(db) as host:
        run = await host.start(single(produce), id="r")
        await emitted.wait()
        await run.control(cancel("work"))
        assert (await failure_of(run)).status == "cancelled"
    assert [each.payload for each in stored(db, "MessageProduced")] == list(range(40))


@virtual_time
async def test_an_agent_that_swallows_its_cancellation_is_abandoned(db):
    fed, over = [], asyncio.Event()

    async def stubborn(ctx):
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        for delay in (10, 90):
            await asyncio.sleep(delay)
            await ctx.emit(delay)
        over.set()
        return "late"

    async def consume(value):
        fed.append(value)

    g = sg.Graph("stubborn")
    work = g.task("work", stubborn)
    g.map("messages", consume, work.messages)
    g.task("result", consume, work)
    async with sg.Host(db, limits={"concurrency": 1}) as host:
        run = await under_way(host, g)
        await run.control(cancel("work"))
        waiter = await host.start(single(echo, fed=True), 1)
        await until(run, "RunEnded")
        await waiter.result()
        assert now() == 30
        await over.wait()
        # Its real end must not return the permit a second time.
        for run in [await host.start(single(after(1))) for _ in range(2)]:
            await run.result()
        assert now() == 102
    assert not fed
    assert not stored(db, "MessageProduced")
    assert [each.data for each in stored(db, "AttemptDiscarded")] == [{"abandoned": True}]


async def test_a_plain_function_learns_of_a_cancel_from_its_context(db):
    running, cancelled, seen = threading.Event(), threading.Event(), []

    def work(ctx):
        running.set()
        cancelled.wait()
        seen.append(ctx.cancelled)
        try:
            ctx.emit("too late")
        except sg.Fenced:
            seen.append("fenced")

    async with sg.Host(db) as host:
        run = await host.start(single(work))
        await asyncio.to_thread(running.wait)
        await run.control(STOP)
        cancelled.set()
        await failure_of(run)
    assert seen == [True, "fenced"]


@virtual_time
async def test_permits_return_from_a_cancelled_holder_and_a_dead_one(db):
    async def dies():
        await asyncio.sleep(1)
        raise RuntimeError

    g = sg.Graph("pool")
    g.task("cancelled", forever, needs={"pool": 1})
    g.task("dies", dies, needs={"pool": 1})
    g.map("waiters", after(10), g.input.items, needs={"pool": 1})
    async with sg.Host(db, limits={"pool": 2}) as host:
        run = await host.start(g, [1, 2, 3], id="r")
        await asyncio.sleep(1)
        assert (await run.snapshot()).operators["waiters"].items == {}
        await run.control(cancel("cancelled"))
        await failure_of(run)
        assert await statuses(run) == {"cancelled": "cancelled", "dies": "failed", "waiters": "completed"}
    assert [each.time - stored(db)[0].time for each in stored(db, "ItemCompleted")] == [11, 11, 21]
    assert stored(db, "ResourceWaiting", "waiters")[0].data["resource"] == "pool"


@virtual_time
async def test_an_agent_that_fails_in_setting_up_frees_its_permit_for_its_siblings(db):
    class Adapter:
        def __call__(self, n):
            if n == 0:
                raise ConnectionRefusedError("no client")
            return echo(n)

    g = sg.Graph("setup")
    g.output = g.all_settled("all", g.map("work", Adapter(), g.input.items, needs={"pool": 1}))
    async with sg.Host(db, limits={"pool": 1}) as host:
        outcomes = await (await host.start(g, [0, 1, 2], id="r")).result()
    assert [(each.status, each.value) for each in outcomes] == [("failed", None), ("completed", 1), ("completed", 2)]
    assert "no client" in outcomes[0].error
    assert "in __call__" in stored(db, "ItemFailed")[0].data["trace"]


@pytest.mark.parametrize(("needs", "code"), [({"gpu": 5}, "impossible_need"), ({"tpu": 1}, "unknown_pool")])
async def test_a_need_that_cannot_be_met_is_rejected_and_nothing_is_stored(db, needs, code):
    async with sg.Host(db, limits={"gpu": 4}) as host:
        with pytest.raises(sg.PlanRejected, match=next(iter(needs))) as raised:
            await host.start(single(forever, needs=needs))
        assert [each.code for each in raised.value.violations] == [code]
        assert await host.runs() == []


async def test_a_control_with_a_known_key_applies_once_and_an_ended_run_takes_none(db):
    async with sg.Host(db) as host:
        run = await host.start(single(forever), id="r")
        first, second = await asyncio.gather(*(run.control(STOP, key="k", actor="ops") for _ in range(2)))
        await failure_of(run)
        count = commits(db, "r")
        late = await run.control(STOP)
        assert first.applied
        assert first == second == await run.control(STOP, key="k")
    assert not late.applied
    assert "ended as cancelled" in late.reason
    assert commits(db, "r") == count
    assert [each.actor for each in stored(db, "ControlApplied")] == [sg.Actor("user", "ops")]


@pytest.mark.parametrize("control", [None, {}, {"type": "explode"}, cancel("nobody"), cancel(7)], ids=str)
async def test_a_bad_control_is_refused_and_the_run_goes_on(db, control):
    async with sg.Host(db, shutdown_grace=0) as host:
        run = await under_way(host, single(forever))
        receipt = await run.control(control)
        assert (receipt.applied, bool(receipt.reason)) == (False, True)
        assert await statuses(run) == {"work": "running"}
