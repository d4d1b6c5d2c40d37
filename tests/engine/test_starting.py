"""`start` with a known id resumes, attaches or gives the old outcome."""

import asyncio
import contextvars
import itertools
import subprocess

import pytest
from engine.common import (
    CHILD_ENVIRONMENT,
    STOP,
    after,
    echo,
    failure_of,
    forever,
    python,
    result_of,
    second_time,
    single,
    stored,
    under_way,
)
from support import commits, now

import streamgraph as sg
from streamgraph.testing import virtual_time


def counting(calls, release=None):
    async def work(value):
        calls.append(value)
        if release:
            await release.wait()
        return value

    return single(work, fed=True)


def reprioritise(priority):
    return {"type": "change_priority", "operator": "work", "priority": priority}


async def test_each_start_without_an_id_is_a_new_run(db):
    calls = []
    async with sg.Host(db) as host:
        runs = [await host.start(counting(calls), 1) for _ in range(2)]
    assert runs[0].id != runs[1].id
    assert calls == [1, 1]


async def test_concurrent_starts_on_two_hosts_make_one_run(db):
    calls, release = [], asyncio.Event()
    g = counting(calls, release)
    async with sg.Host(db) as one, sg.Host(db) as other:
        runs = await asyncio.gather(*(host.start(g, 7, id="r") for host in [one, other] * 5))
        release.set()
        assert [await run.result() for run in runs] == [7] * 10
    assert calls == [7]


async def test_an_ended_run_gives_its_old_outcome_whatever_the_code(db):
    first, second = [], []
    await result_of(db, counting(first), {"a": 1, "b": 2})
    count = commits(db, "r")
    assert await result_of(db, counting(second), {"b": 2, "a": 1}) == {"a": 1, "b": 2}
    assert (len(first), second, commits(db, "r")) == (1, [], count)


@virtual_time
async def test_asking_for_an_old_outcome_spends_no_rate(db):
    g = single(after(0), needs={"api": 1})
    async with sg.Host(db, limits={"api": {"rpm": 1}}) as host:
        await (await host.start(g, id="r")).result()
        await asyncio.sleep(600)
        await host.start(g, id="r")
        await (await host.start(g)).result()
    assert now() == 600


@pytest.mark.parametrize("restart", [False, True])
@virtual_time
async def test_a_changed_join_is_refused_and_the_original_still_finishes(db, restart):
    def joined(k):
        g = sg.Graph("join")
        g.output = g.quorum("both", g.task("quick", after(1, "a")), g.task("slow", after(60, "b")), k=k)
        return g

    async def refuse(host):
        count = commits(db, "r")
        with pytest.raises(sg.RunConflict, match=r"operator 'both' \(k\)"):
            await host.start(joined(1), id="r")
        with pytest.raises(sg.PlanRejected, match="another input"):
            await host.start(joined(2), "other", id="r")
        assert commits(db, "r") == count

    async with sg.Host(db, shutdown_grace=0) as host:
        await host.start(joined(2), id="r")
        await asyncio.sleep(2)
        if not restart:
            await refuse(host)
    async with sg.Host(db) as host:
        await refuse(host)
        assert await (await host.start(joined(2), id="r")).result() == ["a", "b"]


async def test_an_attached_host_takes_over_when_the_other_leaves(db):
    g = single(second_time)
    async with sg.Host(db) as heir:
        async with sg.Host(db, shutdown_grace=0) as first:
            await under_way(first, g)
            run = await heir.start(g, id="r")
            assert (await run.snapshot()).operators["work"].attempts == 1
        assert await run.result() == 2


async def test_an_attached_host_takes_over_when_the_other_is_killed(db):
    with subprocess.Popen(python("child", "hold", db), env=CHILD_ENVIRONMENT, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"holding\n"
            async with sg.Host(db) as heir:
                run = await heir.start(single(second_time), id="r")
                assert not stored(db, "RunResumed")
                child.kill()
                assert await run.result() == 2
        finally:
            child.kill()
    assert [each.data for each in stored(db, "AttemptLost")] == [{"reason": "crash"}]


async def test_a_run_that_is_taken_over_sees_the_context_variables_of_its_own_start(db):
    tenant = contextvars.ContextVar("tenant", default=None)

    async def work(ctx):
        await second_time(ctx)
        return tenant.get()

    async def attach(host, id):
        tenant.set(id)
        return await under_way(host, g, id=id)

    g = single(work)
    async with sg.Host(db) as heir:
        async with sg.Host(db, shutdown_grace=0) as first:
            await asyncio.gather(attach(first, "x"), attach(first, "y"))
            runs = await asyncio.gather(attach(heir, "x"), attach(heir, "y"))
        assert [await run.result() for run in runs] == ["x", "y"]


async def test_a_missing_agent_parks_a_run_until_it_is_back(db):
    plan = {"name": "p", "output": "work", "operators": [{"name": "work", "kind": "task", "agent": "worker"}]}
    async with sg.Host(db, agents={"worker": second_time}, shutdown_grace=0) as host:
        await under_way(host, plan)
    async with sg.Host(db) as host:
        with pytest.raises(sg.RunSuspended, match="needs agent 'worker'"):
            await host.resume("r")
    async with sg.Host(db, agents={"worker": second_time}) as host:
        assert await (await host.resume("r")).result() == 2


async def test_a_suspended_run_can_be_stopped_without_its_code(db):
    async with sg.Host(db, shutdown_grace=0) as host:
        await host.start(single(forever), id="r")
    async with sg.Host(db) as host:
        run = await host.get("r")
        assert (await run.control(STOP)).applied
        assert (await failure_of(run)).status == "cancelled"


async def test_overlapping_controls_to_a_suspended_run_each_get_a_receipt(db):
    async def send(run, delay):
        for _ in range(delay):
            await run.snapshot()
        return await run.control(reprioritise(delay))

    async with sg.Host(db, shutdown_grace=0) as host:
        await host.start(single(forever), id="r")
    async with sg.Host(db) as host:
        run = await host.get("r")
        receipts = await asyncio.gather(*(send(run, delay) for delay in range(30)))
    assert all(each.applied for each in receipts)
    assert len(stored(db, "ControlApplied")) == 30


async def test_a_control_sent_while_its_host_attaches_gets_a_receipt(db):
    g = single(forever)
    async with sg.Host(db, shutdown_grace=0) as first, sg.Host(db, shutdown_grace=0) as other:
        await under_way(first, g)
        run = await other.get("r")
        _, receipt = await asyncio.gather(other.start(g, id="r"), run.control(reprioritise(1)))
    assert receipt.applied


async def test_a_start_whose_caller_is_cancelled_can_be_repeated(db):
    calls = []
    g = counting(calls)
    async with sg.Host(db) as host:
        for turns in range(8):
            starting = asyncio.create_task(host.start(g, turns, id=str(turns)))
            for _ in range(turns):
                await asyncio.sleep(0)
            starting.cancel()
            assert await (await host.start(g, turns, id=str(turns))).result() == turns
    assert calls == list(range(8))


async def test_calls_that_overlap_leaving_the_host_all_return(db):
    g = single(forever)
    async with sg.Host(db, shutdown_grace=0) as host:
        await under_way(host, g)
    for reads, turns in itertools.product(range(10), range(4)):
        async with sg.Host(db, shutdown_grace=0) as host:
            run = await host.get("r")
            calls = [host.start(g, id="r"), host.start(g), run.control(reprioritise(1))]
            answers = asyncio.gather(*calls, return_exceptions=True)
            for _ in range(turns):
                await asyncio.sleep(0)
            for _ in range(reads):
                await host.runs()
        for answer in await asyncio.wait_for(answers, 20):
            assert isinstance(answer, sg.Run | sg.Receipt | sg.StreamgraphError)


async def test_runs_are_found_by_status_owner_and_labels(db):
    async with sg.Host(db, shutdown_grace=0) as host:
        await (await host.start(single(after(0)), id="done", owner="a", labels={"env": "test"})).result()
        await host.start(single(forever), id="live", owner="b", labels={"env": "test", "team": "x"})

        async def ids(**filters):
            return [each.id for each in await host.runs(**filters)]

        assert await ids() == await ids(labels={"env": "test"}) == ["live", "done"]
        assert await ids(status="completed") == await ids(owner="a") == ["done"]
        assert await ids(status="running", labels={"team": "x"}) == ["live"]
        with pytest.raises(sg.RunNotFound, match="'gone'"):
            await host.get("gone")


BAD_STARTS = [
    {"id": ""},
    {"id": 7},
    {"id": "a\nb"},
    {"owner": 0},
    {"owner": []},
    {"labels": {"a": 0}},
    {"labels": {"a": None}},
    {"labels": ["a"]},
    {"source": 5},
    {"context": ["a"]},
    {"author": "nobody"},
    {"budget": {"tokens": -1}},
    {"budget": {"dollars": 1}},
    {"input": print},
]


@pytest.mark.parametrize("arguments", BAD_STARTS, ids=str)
async def test_a_bad_start_is_refused_and_harms_nothing(db, arguments):
    g = single(echo, fed=True)
    async with asyncio.timeout(20), sg.Host(db, shutdown_grace=0) as host:
        with pytest.raises((sg.BadValue, sg.PlanRejected)):
            await host.start(g, **arguments)
        assert await host.runs() == []
        assert await (await host.start(g, 1)).result() == 1


@pytest.mark.parametrize("id", [5, None, ""])
async def test_a_bad_id_finds_no_run(db, id):
    await result_of(db, single(after(0)))
    async with sg.Host(db) as host:
        with pytest.raises((sg.BadValue, sg.RunNotFound), match=repr(id)):
            await host.get(id)


async def test_a_host_must_be_entered_and_only_once(db):
    host = sg.Host(db)
    with pytest.raises(sg.StreamgraphError, match="async with"):
        await host.start(single(forever))
    async with host:
        with pytest.raises(sg.StreamgraphError, match="already open"):
            await host.__aenter__()


async def test_a_file_that_is_not_a_store_is_left_as_it_was(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes\n" * 100)
    with pytest.raises(sg.StoreError, match=r"notes\.txt"):
        await result_of(path, single(forever))
    assert path.read_text() == "my notes\n" * 100
