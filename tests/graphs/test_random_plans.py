"""Whatever admission lets through comes to an end, under random controls and across a restart."""

import asyncio
import random
import tempfile
from pathlib import Path

from graphs.helpers import later, recorded, statuses
from hypothesis import given, settings
from hypothesis import strategies as st
from support import check_replays

import streamgraph as sg
from streamgraph.testing import virtual_time

LONG = {"field": "size", "op": ">", "value": 1}
KINDS = {
    "task": [{}],
    "map": [{}, {}, {"expand": "", "max_depth": 1, "max_items": 6, "agent": "spread"}],
    "all_settled": [{}, {"per_key": True}],
    "quorum": [{"k": 1}, {"k": 2, "where": LONG}, {"k": 2, "agree_on": "size"}, {"k": 1, "per_key": True}],
    "accumulate": [{}, {"count": 2}, {"quiet": 1}, {"until": LONG}],
    "route": [{"branches": {"a": LONG}, "default": "b", "agent": None}, {"branches": ["a", "b"], "agent": "choose"}],
    "loop": [{"max_rounds": 2}, {"until": LONG, "max_rounds": 2, "on_max_rounds": "fail"}],
    "verify": [{"agent": "judge"}],
    "gate": [{}, {"deadline": 2}, {"deadline": 2, "default": "approve"}],
}
SETTINGS = [
    *({"on_failure": policy} for policy in ("partial", "partial", "fail_fast")),
    *({"retry": 1}, {"timeout": 1.5}, {"max_failures": 1}, {"effect": "external"}, {"effect": "idempotent"}),
    *({"detached": True}, {"finalizer": True}, {}, {}, {}, {}, {}),
]
INPUT = [{"size": 1}, {"size": 2}, {"size": 3}]


async def work(ctx, *values):
    luck = random.Random(f"{ctx.operator} {ctx.key} {ctx.attempt} {ctx.round} {values}")
    for size in range(luck.randrange(4)):
        await ctx.emit({"size": size})
    await asyncio.sleep(luck.randrange(3))
    if luck.random() < 0.1:
        raise luck.choice([RuntimeError, sg.NotPerformed])
    return {"size": luck.randrange(4)}


async def spread(ctx, *values):
    return [{"size": size} for size in range((await work(ctx, *values))["size"])]


async def choose(ctx, *values):
    return "abac"[(await work(ctx, *values))["size"]]


async def judge(ctx, value):
    return {"verdict": "pass", **await work(ctx, value)}


AGENTS = {"work": work, "spread": spread, "choose": choose, "judge": judge}


def random_operator(luck, name, earlier):
    kind = luck.choice([*KINDS, "task", "map", "map"])
    edges = []
    for _ in range(1 if kind in ("verify", "gate") else luck.choice([1, 1, 2, 3])):
        source = luck.choice([{"name": "input", "kind": None, "agent": "spread"}, *earlier, *earlier[-2:]])
        takes = ["results", "results", "messages", "failure"] + ["items"] * (4 if source["agent"] == "spread" else 0)
        edge = {"from": source["name"], "take": luck.choice(takes)}
        if source["kind"] == "route" and edge["take"] == "results":
            edge["branch"] = luck.choice("ab")
        edges.append(edge | luck.choice([{}, {}, {}, {"when": LONG}, {"ordered": True}, {"key": "size"}]))
    agent = None if kind in ("all_settled", "quorum", "gate") else luck.choice(["work", "work", "spread"])
    spec = {"name": name, "kind": kind, "agent": agent, "inputs": edges, "buffer": luck.choice([1, 2])}
    return spec | luck.choice(KINDS[kind]) | luck.choice(SETTINGS)


async def start_random_plan(host, luck):
    """Draw operators, and draw again those that admission objects to."""
    operators = []
    while True:
        while len(operators) < 7:
            operators.append(random_operator(luck, f"op{len(operators)}", operators))
        try:
            return await host.start({"name": "g", "operators": operators}, INPUT, id="r"), operators
        except sg.PlanRejected as rejection:
            faulty = [index for index in range(7) for each in rejection.violations if concerns(each, index)]
            del operators[min(faulty, default=0) :]


def concerns(violation, index):
    return f"op{index}" in violation.path or f"operators[{index}]" in violation.path


async def attend(run, luck):
    """Answer whatever a user is asked, until the run ends."""
    for _ in range(300):
        now = await later(run, 3)
        if now.ended:
            return now
        for gate in now.gates:
            await run.control(sg.AnswerGate(gate=gate.id, decision=luck.choice(["approve", "approve", "reject"])))
        for each in now.unknown_outcomes:
            decision = luck.choice(["completed", "failed", "retry"])
            await run.control(sg.ResolveOutcome(operator=each.operator, key=each.key, decision=decision))
        assert not now.suspended, now.parked
    raise AssertionError(f"the run hangs: {statuses(now)}")


def random_control(luck, operators, serial):
    index = luck.randrange(len(operators))
    name, key = operators[index]["name"], luck.choice([None, None, "0", "1"])
    return luck.choice(
        [
            {"type": "add_operator", "operator": random_operator(luck, f"new{serial}", operators)},
            {"type": "revise", "replace": [random_operator(luck, name, operators[:index])]},
            {"type": "revise", "remove": [name]},
            {"type": "revise", "output": name},
            {"type": "replace_input", "value": luck.sample(INPUT, 2)},
            {"type": "replace_input", "operator": name, "value": luck.sample(INPUT, 2)},
            {"type": "invalidate_result", "operator": name, "key": key},
            {"type": "retry_operator", "operator": name, "key": key},
            {"type": "cancel_operator", "operator": name, "key": key},
            {"type": "accept_partial_result", "operator": name},
        ]
    )


@virtual_time
async def run_random_plan(seed, controls):
    luck = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "runs.db")
        host = sg.Host(db, agents=AGENTS, limits={"concurrency": luck.choice([1, 1, 4])}, shutdown_grace=0)
        async with host:
            run, operators = await start_random_plan(host, luck)
            for serial in range(controls):
                await asyncio.sleep(luck.choice([0, 0.5, 2]))
                await run.control(random_control(luck, operators, serial), actor=luck.choice(["user", "supervisor"]))
            await asyncio.sleep(luck.choice([0, 1, 3]))
        async with host:
            end = await attend(await host.resume("r"), luck)
        assert not end.error or end.error.code != "stuck", end.error
        assert all(operator.ended for operator in end.operators.values())
        assert not [each for each in recorded(db, "OperatorCancelled") if "nothing can move" in str(each["error"])]
        check_no_external_work_reran_unasked(recorded(db))
        check_replays(db)


def check_no_external_work_reran_unasked(records):
    in_doubt = set()
    for record in records:
        work = (record["operator"], record["key"])
        if record["type"] == "OutcomeUnknown":
            in_doubt.add(work)
        elif record["type"] in ("OutcomeResolved", "GateAnswered"):
            in_doubt.discard(work)
        elif record["type"] == "OperatorStarted":
            assert work not in in_doubt, record


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_no_admitted_plan_deadlocks(seed):
    run_random_plan(seed, controls=0)


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_no_revision_or_generation_makes_a_plan_deadlock(seed):
    run_random_plan(seed, controls=12)
