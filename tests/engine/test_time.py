"""Retries, timeouts and clocks that misbehave."""

import asyncio
from itertools import pairwise

import pytest
from engine.common import after, failure_of, forever, result_of, single, stored
from support import now

import streamgraph as sg
from streamgraph.testing import virtual_time


def flaky(failures, starts):
    async def work(ctx):
        starts.append(now())
        if ctx.attempt <= failures:
            raise ConnectionError(f"attempt {ctx.attempt}")
        return ctx.attempt

    return work


@pytest.mark.parametrize("retry", [0, 1, 3])
@virtual_time
async def test_retry_counts_extra_attempts(db, retry):
    starts = []
    with pytest.raises(sg.RunFailed, match=f"ConnectionError: attempt {retry + 1}"):
        await result_of(db, single(flaky(99, starts), retry=retry))
    assert len(starts) == retry + 1


@virtual_time
async def test_backoff_grows_up_to_its_cap(db):
    starts, retry = [], sg.Retry(times=4, backoff=10, factor=3, max_backoff=100)
    assert await result_of(db, single(flaky(4, starts), retry=retry)) == 5
    for (earlier, later), full in zip(pairwise(starts), [10, 30, 90, 100], strict=True):
        assert 0.75 * full - 1e-3 <= later - earlier <= full


@virtual_time
async def test_work_that_backs_off_holds_no_permit(db):
    g = sg.Graph("polite")
    g.task("flaky", flaky(1, []), retry=sg.Retry(times=1, backoff=50))
    g.task("other", after(1))
    await result_of(db, g, limits={"concurrency": 1})
    assert [each.operator for each in stored(db, "OperatorStarted")] == ["flaky", "other", "flaky"]


@virtual_time
async def test_retry_after_waits_and_costs_no_retry(db):
    async def limited(ctx):
        if ctx.attempt < 3:
            raise sg.RetryAfter(30)
        return now()

    assert await result_of(db, single(limited)) == pytest.approx(60)


@virtual_time
async def test_a_timeout_is_a_failure_that_is_retried(db):
    async with sg.Host(db) as host:
        run = await host.start(single(forever, timeout=5, retry=sg.Retry(times=1, backoff=0)))
        assert "timed out after 5 s" in str(await failure_of(run))
        work = (await run.snapshot()).operators["work"]
    assert (work.status, work.error.code, work.attempts, now()) == ("failed", "timeout", 2, 10)


@virtual_time
async def test_waiting_for_a_permit_does_not_count_towards_a_timeout(db):
    g = sg.Graph("queue")
    g.output = g.map("work", after(4, "ok"), g.input.items, timeout=5)
    assert await result_of(db, g, [1, 2, 3], limits={"concurrency": 1}) == ["ok"] * 3


@virtual_time
async def test_heartbeats_hold_off_an_idle_timeout_until_they_stop(db):
    async def work(ctx):
        for _ in range(60):
            await asyncio.sleep(10)
            await ctx.heartbeat()
        await forever()

    with pytest.raises(sg.RunFailed, match="no sign of life"):
        await result_of(db, single(work, idle_timeout=30))
    assert now() == 630


@virtual_time
async def test_the_late_result_of_a_timed_out_attempt_is_fenced(db):
    async def work(ctx):
        try:
            await asyncio.sleep(100 if ctx.attempt == 1 else 4)
        except asyncio.CancelledError:
            await asyncio.sleep(1)
        return ctx.attempt

    assert await result_of(db, single(work, timeout=5, retry=1)) == 2
    assert [each.payload for each in stored(db, "AttemptDiscarded")] == [1]


@virtual_time
async def test_a_clock_that_steps_back_changes_no_order_and_fires_no_timer_twice(db):
    error, starts = 0, []

    async def work(ctx):
        nonlocal error
        starts.append(now())
        await ctx.emit(f"before {ctx.attempt}")
        error -= 3600
        await ctx.emit(f"after {ctx.attempt}")
        if ctx.attempt == 1:
            raise ConnectionError

    await result_of(db, single(work, retry=sg.Retry(times=5, backoff=10)), clock=lambda: 1e9 + now() + error)
    assert [each.payload for each in stored(db, "MessageProduced")] == ["before 1", "after 1", "before 2", "after 2"]
    assert starts == [0, pytest.approx(8.75, abs=1.26)]
    times = [each.time for each in stored(db)]
    assert times == sorted(times)


@pytest.mark.parametrize(("error", "earliest", "latest"), [(-86_400, 45, 61), (0, 45, 61), (86_400, 1, 1)])
@virtual_time
async def test_a_backoff_survives_a_restart_under_any_clock(db, error, earliest, latest):
    starts = []
    g = single(flaky(1, starts), retry=sg.Retry(times=5, backoff=60))
    async with sg.Host(db, clock=lambda: 1e9 + now()) as host:
        await host.start(g, id="r")
        await asyncio.sleep(1)
    assert await result_of(db, g, clock=lambda: 1e9 + now() + error) == 2
    assert earliest - 1e-3 <= starts[1] <= latest
    times = [each.time for each in stored(db)]
    assert times == sorted(times)
