"""Several real processes on one store."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from service.parts import answer
from support import all_records, until

import streamgraph as sg


@pytest.fixture
def workers(db):
    """Starts a worker for each list of run ids."""
    with ExitStack() as stack:

        def start(*lists):
            command = [sys.executable, Path(__file__).with_name("worker.py"), db]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            started = [stack.enter_context(subprocess.Popen([*command, *ids], **pipes)) for ids in lists]
            assert [each.stdout.readline() for each in started] == [b"started\n"] * len(started)
            return started

        yield start


async def test_four_workers_share_a_pool_and_one_adopts_each_run_of_a_killed_one(db, workers):
    victim, *survivors = workers("abc", "d", "e", "f")
    async with sg.Host(db) as host:
        runs = {id: await host.get(id) for id in "abcdef"}
        await asyncio.gather(*map(answer, runs.values()))
        await until(runs["a"], "OperatorStarted", "work")
        victim.kill()
        for id, run in runs.items():
            pids = await run.result()
            assert len(pids) == 8 and len(set(pids) - {victim.pid}) <= 1
            ended_in_time = set(pids) == {victim.pid}
            assert len(await all_records(run, "RunResumed")) == (id in "abc" and not ended_in_time)
        assert any([await all_records(runs[id], "RunResumed") for id in "abc"])
    assert [each.poll() for each in survivors] == [None] * 3


async def test_a_control_reaches_the_coordinator_from_another_process_and_applies_once(db, workers):
    (worker,) = workers("a")
    async with sg.Host(db) as one, sg.Host(db) as two:
        runs = [await one.get("a"), await two.get("a")]
        (gate,) = (await runs[0].snapshot()).gates
        refusal = await runs[0].control(sg.AnswerGate(gate="no such gate", decision="approve"))
        assert not refusal.applied and "no such gate" in refusal.reason
        approval = sg.AnswerGate(gate=gate.id, decision="approve")
        first, second = await asyncio.gather(*(run.control(approval, key="k", actor="reviewer") for run in runs))
        assert first.applied and first == second
        assert await runs[1].result() == [worker.pid] * 8
        assert [each.actor.name for each in await all_records(runs[0], "ControlApplied")] == ["reviewer"]


async def test_a_control_is_applied_though_its_coordinator_has_just_been_killed(db, workers):
    (worker,) = workers("a")
    async with sg.Host(db) as host:
        run = await host.get("a")
        worker.kill()
        assert (await run.control(sg.Stop())).applied
        assert (await run.snapshot()).status == "cancelled"
