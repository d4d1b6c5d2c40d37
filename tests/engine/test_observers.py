"""Records, outcomes and snapshots: only what is committed, from anywhere, at the reader's own pace."""

import asyncio
import contextlib
import gc

import pytest
from engine.common import after, chain, echo, failure_of, forever, mapped, result_of, single, stored, under_way
from support import all_records, commits, now, until

import streamgraph as sg
from streamgraph.testing import virtual_time


async def halve(n: int) -> int:
    if n % 2:
        raise ValueError(f"{n} is odd")
    return n // 2


async def chatter(ctx, count):
    for n in range(count):
        await ctx.emit(n)


async def view(run):
    records = await all_records(run)
    outcomes = [(each.status, each.value) async for each in run.outcomes("work")]
    return records, outcomes, await run.snapshot(), str(await failure_of(run))


async def test_a_run_looks_the_same_live_afterwards_and_from_another_host(db):
    release = asyncio.Event()

    async def work(n: int) -> int:
        await release.wait()
        return await halve(n)

    async with sg.Host(db) as host, sg.Host(db) as other:
        run = await under_way(host, mapped(work), [2, 3, 4])
        remote = await other.get("r")
        for handle in (run, remote):
            snapshot = await handle.snapshot()
            assert (snapshot.status, snapshot.suspended) == ("running", False)
            assert len(snapshot.operators["work"].running) == 3
        views = asyncio.gather(view(run), view(remote))
        await remote.snapshot()
        release.set()
        live, from_afar = await views
        assert live == from_afar == await view(run)
    assert live == await view(run) == await view(remote)
    records, outcomes, snapshot, _ = live
    assert records == stored(db)
    assert [each.position for each in records] == list(range(1, snapshot.position + 1))
    assert all(cause < each.position for each in records for cause in each.causes)
    assert outcomes == [("completed", 1), ("failed", None), ("completed", 2)]


def test_a_handle_outlives_its_event_loop(db):
    async def finish():
        async with sg.Host(db) as host:
            run = await host.start(mapped(halve), [2, 3], id="r")
            return run, await view(run)

    run, live = asyncio.run(finish())
    assert asyncio.run(view(run)) == live


@virtual_time
async def test_outcomes_arrive_as_they_settle_and_end_with_their_operator(db):
    async def wait(seconds: int) -> int:
        await asyncio.sleep(seconds)
        return seconds

    g = mapped(wait)
    g.task("bystander", after(100))
    async with sg.Host(db) as host:
        run = await host.start(g, [3, 1, 2])
        assert [(each.value, now()) async for each in run.outcomes("work")] == [(1, 1), (2, 2), (3, 3)]
        assert now() == 3
        position = (await until(run, "ItemCompleted")).position
        assert [each.value async for each in run.outcomes("work", after=position)] == [2, 3]
        with pytest.raises(sg.StreamgraphError, match="no operator 'wrok'"):
            await anext(run.outcomes("wrok"))


@virtual_time
async def test_a_reader_that_returns_gets_exactly_what_it_missed(db):
    async with sg.Host(db) as host:
        run = await host.start(single(chatter, fed=True), 1000)
        async for last in run.records():
            if last.position == 400:
                break
        rest = [each async for each in (await host.get(run.id)).records(after=400)]
        assert [each async for each in run.records(after=rest[-1].position)] == []
        assert [each async for each in run.records(after=10**30)] == []
    assert [each.position for each in rest] == list(range(401, rest[-1].position + 1))
    assert rest[-1].position > 1000
    assert {each.time for each in rest} == {last.time}


@pytest.mark.parametrize("position", [-1, "3", 1.5, None])
async def test_a_bad_position_is_refused(db, position):
    async with sg.Host(db) as host:
        run = await host.start(single(after(0)))
        for stream in (run.records(position), run.outcomes("work", position)):
            with pytest.raises(sg.BadValue, match="log position"):
                await anext(stream)


def records_in_memory():
    gc.collect()
    lists = (each for each in gc.get_objects() if type(each) is list and each)
    return sum(len(each) for each in lists if type(each[0]).__name__ in ("Record", "RecordView"))


async def test_a_reader_that_stalls_or_raises_holds_nothing_back(db):
    release = asyncio.Event()

    async def work(ctx):
        await release.wait()
        for n in range(20_000):
            await ctx.progress(n)
        await ctx.milestone("reported")
        await forever()

    async def raises(run):
        async for _ in run.records():
            raise KeyError

    async with sg.Host(db, shutdown_grace=0) as host:
        run = await under_way(host, single(work))
        async with contextlib.aclosing(run.records()) as stalled:
            first = await anext(stalled)
            with pytest.raises(KeyError):
                await raises(run)
            before = records_in_memory()
            release.set()
            await until(run, "MilestoneReached")
            assert records_in_memory() - before < 5000
            assert (await anext(stalled)).position == first.position + 1


async def test_giving_up_on_a_result_does_not_touch_the_run(db):
    release = asyncio.Event()

    async def work():
        return await release.wait()

    async with sg.Host(db) as host:
        run = await host.start(single(work))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.result(), 0.01)
        release.set()
        assert await run.result() is True


async def test_a_reader_of_a_suspended_run_gets_all_that_there_is_and_is_then_told(db):
    seen = []

    async def read(run):
        async for record in run.records():
            seen.append(record)

    async with sg.Host(db, shutdown_grace=0) as host:
        reading = asyncio.create_task(read(await under_way(host, single(forever))))
    with pytest.raises(sg.RunSuspended):
        await reading
    assert seen == stored(db)


async def test_nothing_starts_and_nothing_is_seen_before_it_is_committed(db):
    async def step(ctx, n):
        assert stored(db, "OperatorStarted")[-1].operator == ctx.operator
        assert len(stored(db, "OperatorCompleted")) == n
        return n + 1

    async with sg.Host(db) as host:
        run = await host.start(chain(step, 10), 0, id="r")
        async for record in run.records():
            assert record in stored(db)
        assert await run.result() == 10


async def test_a_step_of_a_chain_takes_one_commit(db):
    await result_of(db, chain(echo, 200), 0)
    assert commits(db, "r") <= 200 + 2
