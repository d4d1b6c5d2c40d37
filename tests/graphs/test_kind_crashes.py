"""A host may die after any commit, whatever the kind: the result is the same, and no finished step runs again."""

import asyncio
from collections import Counter

import pytest
from graphs.helpers import after, apply, broken, failing_on, gather, later, recorded, result_of, running, same, sleepy
from support import check_replays, commits, crashed_copy

import streamgraph as sg
from streamgraph import field
from streamgraph.testing import virtual_time


async def halves(number):
    await asyncio.sleep(number)
    return [number - 1] if number > 1 else []


async def talk(ctx, numbers):
    for number in numbers:
        await ctx.emit(number)
        await asyncio.sleep(1)


async def parity(number):
    return "odd" if number % 2 else "even"


async def judge(number):
    return sg.Verdict("pass" if number > 1 else "fail")


async def total(numbers):
    return sum(numbers)


def waits(g, name="wait"):
    return g.map(name, sleepy, g.input.items)


GRAPHS = {
    "task": lambda g: g.task("sum", total, g.task("copy", same, g.input)),
    "paired map": lambda g: g.map("pair", gather, waits(g).ordered, g.input.items.when(field("") != 2)),
    "expanding map": lambda g: g.map("down", halves, g.input.items.when(field("") == 3), expand=""),
    "messages": lambda g: g.map("hear", same, g.task("talk", talk, g.input).messages),
    "all_settled": lambda g: g.all_settled("all", g.map("pick", failing_on(2), g.input.items)),
    "quorum": lambda g: g.quorum("two", waits(g), k=2),
    "quorum per key": lambda g: g.quorum("two", waits(g, "a"), waits(g, "b"), k=2, agree_on="", per_key=True),
    "accumulate": lambda g: g.accumulate("sum", total, waits(g), count=2, quiet=60),
    "route": lambda g: g.map("odd", same, g.route("route", parity, waits(g), branches=["odd", "even"])["odd"]),
    "loop": lambda g: g.loop("loop", [after(1), gather], g.input, max_rounds=2),
    "verify": lambda g: g.verify("check", judge, waits(g)),
    "gate": lambda g: g.gate("ask", waits(g), deadline=5, default="approve"),
    "failure edge": lambda g: g.task("mend", same, g.task("bad", broken, retry=1).failure),
    "finalizer": lambda g: [g.task("tidy", after(1, 1), finalizer=True), g.task("main", same, g.input)][1],
}


def work_done(db):
    """How often each operator had a result from its agent, asked a question, or sent a message."""
    records = recorded(db)
    done = [each for each in records if each["attempt"] and each["status"] == "completed"]
    said = [each for each in records if each["type"] in ("GateOpened", "MessageProduced")]
    return Counter((each["operator"], each["key"], each["type"]) for each in done + said)


@pytest.mark.parametrize("name", GRAPHS)
@virtual_time
async def test_a_crash_after_any_commit_changes_nothing(db, name):
    g = sg.Graph("g")
    g.output = GRAPHS[name](g)
    expected = await result_of(db, g, [3, 1, 2])
    for count in range(1, commits(db, "r")):
        copy = crashed_copy(db, "r", count, db.with_name(f"{count}.db"))
        assert await result_of(copy, g, [3, 1, 2]) == expected, count
        assert work_done(copy) == work_done(db), count
        check_replays(copy)


@virtual_time
async def test_no_crash_makes_approved_external_work_happen_twice(db):
    async def pay(ctx, amount):
        ledger.append(amount)
        await asyncio.sleep(1)
        return amount

    async def look_up(amount):
        if amount not in ledger:
            raise sg.NotPerformed
        return amount

    async def approve_all(path):
        async with running(path, g, [1, 2]) as run:
            for gate in (await later(run)).gates:
                await apply(run, sg.AnswerGate(gate=gate.id, decision="approve"))
            return await run.result()

    g, ledger = sg.Graph("g"), []
    g.output = g.map("pay", sg.agent(pay, effect="external", reconcile=look_up), g.gate("ask", g.input.items))
    await approve_all(db)
    for count in range(1, commits(db, "r")):
        for reached_the_bank in (False, True):
            copy = crashed_copy(db, "r", count, db.with_name(f"{count} {reached_the_bank}.db"))
            known = recorded(copy, "OperatorStarted" if reached_the_bank else "ItemCompleted", "pay")
            ledger[:] = [int(each["key"]) + 1 for each in known]
            assert await approve_all(copy) == sorted(ledger) == [1, 2], count
