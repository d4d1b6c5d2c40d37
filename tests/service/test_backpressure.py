"""Full buffers withhold permits upstream, and attempts that wait lend theirs back."""

import asyncio

import pytest
from service.parts import Gauge, answer, failure_of, fan, items, waits
from support import all_records, now, until

import streamgraph as sg
from streamgraph.testing import virtual_time


def producer(count, sent=None):
    async def produce(ctx: sg.Context):
        for index in range(count):
            await ctx.emit(index)
            if sent is not None:
                sent.append(index)

    return produce


def stream(produce, consume, source=None, **options):
    g = sg.Graph("stream")
    g.output = g.map("work", consume, g.task("produce", produce, **source or {}).messages, **options)
    return g


async def largest_backlog(run, type, source, reader):
    backlog = largest = 0
    for record in await all_records(run):
        backlog += (record.type, record.operator) == (type, source)
        backlog -= (record.type, record.operator) == ("OperatorStarted", reader)
        largest = max(largest, backlog)
    return largest


@virtual_time
async def test_a_producer_and_its_reader_share_one_permit(db):
    async with sg.Host(db, limits={"concurrency": 1}) as host:
        run = await host.start(stream(producer(1000), Gauge().agent(0), buffer=8))
        assert await run.result() == items(1000)
        assert await largest_backlog(run, "MessageProduced", "produce", "work") == 8
        signals = [each for each in await all_records(run) if each.type.startswith("Backpressure")]
        assert [each.data["version"] for each in signals] == items(len(signals) + 1)[1:]
        assert {each.type for each in signals[::2]} == {"BackpressureApplied"}


async def test_a_plain_function_waits_in_emit_too(db):
    def produce(ctx: sg.BlockingContext):
        for index in range(50):
            ctx.emit(index)

    async with sg.Host(db, limits={"concurrency": 1}) as host:
        run = await host.start(stream(produce, lambda item: item, buffer=4))
        assert await run.result() == items(50)
        assert await largest_backlog(run, "MessageProduced", "produce", "work") == 4


@virtual_time
async def test_pressure_travels_up_through_every_stage(db):
    sent, g = [], sg.Graph("stages")
    flow = g.task("produce", producer(100, sent)).messages
    for name in "first", "second":
        flow = g.map(name, Gauge().agent(0), flow, buffer=4, concurrency=2)
    g.output = g.map("slow", Gauge().agent(10), flow, buffer=4, concurrency=1)
    async with sg.Host(db) as host:
        run = await host.start(g)
        await asyncio.sleep(5)
        assert len(sent) <= 3 * (4 + 2)
        assert await run.result() == items(100)
        assert await largest_backlog(run, "ItemCompleted", "second", "slow") <= 4 + 2
        assert "backpressure" in {each["reason"] for each in await waits(run, "first")}


@virtual_time
async def test_pressure_passes_through_an_operator_that_has_no_agent(db):
    g = sg.Graph("routed")
    routed = g.route("route", g.task("produce", producer(60)).messages, branches={"all": None}, default="all")
    g.output = g.map("work", Gauge().agent(), routed["all"], buffer=4, concurrency=1)
    async with sg.Host(db) as host:
        run = await host.start(g)
        assert await run.result() == items(60)
        assert await largest_backlog(run, "MessageProduced", "produce", "work") == 4


@virtual_time
async def test_items_held_for_a_pairing_or_an_order_exert_no_pressure(db):
    async def first_is_slow(item):
        await asyncio.sleep(100 if item == 0 else 1)
        return item

    async def add(a, b):
        return a + b

    g = sg.Graph("held")
    fast, slow = g.map("fast", Gauge().agent(), g.input.items), g.map("slow", first_is_slow, g.input.items)
    g.output = g.map("add", add, fast, slow.ordered, buffer=2)
    async with sg.Host(db, limits={"concurrency": 4}) as host:
        run = await host.start(g, items(30))
        await asyncio.sleep(99)
        assert (await run.snapshot()).operators["fast"].status == "completed"
        assert await run.result() == [2 * item for item in items(30)]


@virtual_time
async def test_timeouts_stand_still_in_emit(db):
    g = stream(producer(10), Gauge().agent(100), {"timeout": 5, "idle_timeout": 2}, buffer=2, concurrency=1)
    async with sg.Host(db) as host:
        assert await (await host.start(g)).result() == items(10)


@virtual_time
async def test_an_attempt_that_waits_for_a_person_lends_its_permits_and_stops_its_clock(db):
    async def ask(ctx: sg.Context, item):
        await asyncio.sleep(3)
        await ctx.ask_permission("go on?")
        resumed.append(now())
        await asyncio.sleep(3)

    resumed = []
    async with sg.Host(db, limits={"concurrency": 1, "model": 1}) as host:
        run = await host.start(fan(ask, needs={"model": 1}, timeout=5, idle_timeout=4), [0])
        await host.start(fan(Gauge().agent(1000), needs={"model": 1}), [0])
        await asyncio.sleep(500)
        await answer(run)
        assert "timed out after 5 s" in str(await failure_of(run))
        assert [*resumed, now()] == pytest.approx([1003, 1005])


@virtual_time
async def test_a_stalled_producer_goes_on_after_a_restart_and_repeats_nothing(db):
    gauge = Gauge()
    g = stream(producer(30), gauge.agent(), buffer=4, concurrency=1)
    async with sg.Host(db) as host:
        await host.start(g, id="r")
        await asyncio.sleep(10.5)
    async with sg.Host(db, graphs=[g]) as host:
        assert await (await host.get("r")).result() == items(30)
    assert len(gauge.starts) == 30


@pytest.mark.parametrize("control", [sg.Stop(), sg.CancelOperator(operator="produce")])
@virtual_time
async def test_cancelling_a_lender_returns_no_permit_twice(db, control):
    gauge = Gauge()
    async with sg.Host(db, limits={"concurrency": 2}) as host:
        run = await host.start(stream(producer(100), Gauge().agent(), buffer=4))
        await until(run, "AttemptWaiting")
        await run.control(control)
        await all_records(run)
        await (await host.start(fan(gauge.agent()), items(6))).result()
    assert gauge.peak["all"] == 2


@virtual_time
async def test_a_reader_that_is_cancelled_presses_no_more(db):
    g = sg.Graph("two readers")
    messages = g.task("produce", producer(30)).messages
    g.map("stuck", Gauge().agent(10**6), messages, buffer=2, concurrency=1)
    g.output = g.map("work", Gauge().agent(), messages)
    async with sg.Host(db) as host:
        run = await host.start(g)
        await asyncio.sleep(10)
        await run.control(sg.CancelOperator(operator="stuck"))
        assert await run.result() == items(30)


@virtual_time
async def test_a_paused_reader_holds_its_producer_and_loses_nothing(db):
    sent = []
    async with sg.Host(db) as host:
        run = await host.start(stream(producer(40, sent), Gauge().agent(), buffer=4, concurrency=1))
        assert (await run.control(sg.PauseSubgraph(operator="work", version=5))).applied
        await asyncio.sleep(3600)
        assert len(sent) <= 5 and (await run.snapshot()).status == "running"
        assert not (await run.control(sg.ResumeSubgraph(operator="work", version=4))).applied
        assert (await run.control(sg.ResumeSubgraph(operator="work", version=6))).applied
        assert await run.result() == items(40)


@virtual_time
async def test_a_new_generation_is_neither_stuck_nor_unbounded(db):
    sent = []
    async with sg.Host(db) as host:
        run = await host.start(stream(producer(40, sent), Gauge().agent(), buffer=4, concurrency=1))
        await asyncio.sleep(2.5)
        receipt = await run.control(sg.InvalidateResult(operator="work"))
        assert receipt.applied, receipt.reason
        await asyncio.sleep(1)
        assert len(sent) < 25
        assert await run.result() == items(40)


@virtual_time
async def test_work_that_waits_to_be_retried_fills_the_buffer(db):
    async def throttled(item):
        if now() < 50:
            raise sg.RetryAfter(60)
        return item

    sent = []
    async with sg.Host(db) as host:
        run = await host.start(stream(producer(300, sent), throttled, buffer=8, concurrency=2))
        await asyncio.sleep(30)
        assert len(sent) <= 2 * 8
        assert await run.result() == items(300)
