"""What holds for any graph, in any order of events."""

import asyncio
import subprocess
import tempfile
from pathlib import Path

from engine.common import CHILD_ENVIRONMENT, python, stored
from hypothesis import given, settings
from hypothesis import strategies as st
from support import all_records, check_replays, commits, crashed_copy

import streamgraph as sg
from streamgraph.testing import virtual_time


async def pause(ctx):
    """Let the test's delays decide the order in which work ends."""
    place = f"{ctx.operator}{ctx.key}"
    await asyncio.sleep(ctx.deps[sum(place.encode()) % len(ctx.deps)])


async def gather(ctx, *inputs):
    for n in range(2):
        await pause(ctx)
        await ctx.emit(n)
    return [len(repr(inputs)), len(inputs)]


async def vary(ctx, value):
    await pause(ctx)
    if value == 3:
        raise ValueError("three")
    return len(repr(value)) + 1


AGENTS = {"gather": gather, "vary": vary}
delays = st.lists(st.integers(0, 4), min_size=1, max_size=7)
inputs = st.lists(st.integers(0, 5), max_size=4)


@st.composite
def plans(draw, kinds=("task", "map", "all_settled")):
    operators, many, whole = [], [{"from": "input", "take": "items"}], []
    for index in range(draw(st.integers(2, 6))):
        name, kind = f"op{index}", draw(st.sampled_from(kinds))
        edges = st.lists(st.sampled_from(many + whole), min_size=1, max_size=3, unique_by=repr)
        operator = {"name": name, "kind": kind, "inputs": draw(edges)}
        if kind == "map":
            policy = draw(st.sampled_from(["block", "partial"]))
            operator |= {"agent": "vary", "inputs": [draw(st.sampled_from(many))], "on_failure": policy}
        elif kind == "task":
            operator["agent"] = "gather"
            many += [{"from": name, "take": "items"}, {"from": name, "take": "messages"}]
        elif kind == "quorum":
            operator["k"] = draw(st.integers(1, len(operator["inputs"])))
        (many if kind == "map" else whole).append(name)
        operators.append(operator)
    return {"name": "drawn", "output": name, "operators": operators}


@virtual_time
async def finish(db, plan, input, delays, concurrency=64, id="r"):
    """The run's status and output, and each operator's outcomes by key."""
    async with sg.Host(db, agents=AGENTS, deps=delays, limits={"concurrency": concurrency}) as host:
        run = await host.start(plan, input, id=id)
        assert await all_records(run) == stored(db, run=id)
        snapshot = await run.snapshot()
        outcomes = {
            name: (operator.status, {each.key: (each.status, each.value) async for each in run.outcomes(name)})
            for name, operator in snapshot.operators.items()
        }
    return snapshot.status, snapshot.output, outcomes


def settled_once(db):
    endings = [(each.operator, each.key) for each in stored(db) if each.operator and each.status]
    return len(endings) == len(set(endings))


@settings(max_examples=50)
@given(plans(), inputs, delays, delays, st.integers(1, 3))
def test_any_order_of_arrival_gives_the_same_joins(plan, input, some, others, concurrency):
    with tempfile.TemporaryDirectory() as folder:
        one, other = Path(folder, "one.db"), Path(folder, "other.db")
        assert finish(one, plan, input, some) == finish(other, plan, input, others, concurrency)
        assert settled_once(other)


@settings(max_examples=25)
@given(st.permutations(range(1, 6)), st.integers(1, 5))
@virtual_time
async def test_a_quorum_takes_the_first_to_arrive(order, k):
    g = sg.Graph("race")
    g.output = g.quorum("first", g.map("wait", lambda n: asyncio.sleep(n, n), g.input.items), k=k)
    with tempfile.TemporaryDirectory() as folder:
        async with sg.Host(Path(folder, "runs.db")) as host:
            assert await (await host.start(g, order)).result() == list(range(1, k + 1))


@settings(max_examples=15)
@given(plans(), inputs, delays)
def test_a_crash_after_any_commit_changes_no_result(plan, input, delays):
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "runs.db")
        undisturbed = finish(db, plan, input, delays)
        for count in range(1, commits(db, "r")):
            crashed = crashed_copy(db, "r", count, Path(folder, f"{count}.db"))
            assert finish(crashed, plan, input, delays) == undisturbed
            assert settled_once(crashed)
            check_replays(crashed)


def test_replay_equals_the_live_run_under_any_hash_seed(db):
    recorded = []

    @settings(max_examples=50)
    @given(plans(("task", "map", "all_settled", "quorum")), inputs, delays, st.integers(1, 3))
    def record(plan, input, delays, concurrency):
        id = str(len(recorded))
        finish(db, plan, input, delays, concurrency, id)
        recorded.append(len(stored(db, run=id)))

    record()
    for seed in ("1", "2"):
        environment = {**CHILD_ENVIRONMENT, "PYTHONHASHSEED": seed}
        assert int(subprocess.check_output(python("child", "replay_all", db), env=environment)) == sum(recorded)
