"""What an item costs in each kind of operator, when all arrive at once. Each takes the map's place in a fan-out."""

from collections.abc import Callable
from typing import Any

import streamgraph as sg
from benchmarks import Case, Figure, Trial, expect, graphs, jobs
from benchmarks.workloads.headline import chain, fan_out, loop, ours

ANSWERS_AT_ONCE = 1000  # The most that one batch of controls holds.


async def choose(value: int) -> str:
    return "on"


async def judge(value: int) -> sg.Verdict:
    return sg.Verdict("pass")


async def leaf(value: int) -> dict[str, Any]:
    return {"value": value, "more": []}


# How to add each kind, and how to find the number in what it gives for an item.
KINDS: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any], int]]] = {
    "accumulate, a call for each item": (lambda g, items: g.accumulate("it", graphs.add_up, items, count=1), int),
    "route by a predicate": (lambda g, items: g.route("it", items, branches={"on": sg.field("") >= 0})["on"], int),
    "route by an agent": (lambda g, items: g.route("it", choose, items, branches=["on", "off"])["on"], int),
    "loop of one round": (lambda g, items: g.loop("it", graphs.echo, items, until=sg.field("") >= 0), int),
    "verify": (lambda g, items: g.verify("it", judge, items), lambda it: it["artifact"]),
    "gate, answered in batches": (lambda g, items: g.gate("it", items), int),
    "quorum per key": (lambda g, items: g.quorum("it", items, items, k=2, per_key=True, agree_on=""), max),
    "all_settled per key": (
        lambda g, items: g.all_settled("it", items, items, per_key=True),
        lambda it: it[1]["value"],
    ),
    "map that may expand": (lambda g, items: g.map("it", leaf, items, expand="more"), lambda it: it["value"]),
}


async def items(trial: Trial, kind: str, n: int) -> None:
    add, number_in = KINDS[kind]

    async def join(values: list[Any]) -> int:
        return sum(map(number_in, values))

    g: sg.Graph[Any] = sg.Graph("kinds")
    g.output = g.task("join", join, add(g, g.task("numbers", graphs.numbers, g.input).items))
    async with sg.Host(trial.db) as host:
        with trial.timed(n):
            run = await host.start(g, n)
            if kind.startswith("gate"):
                await _approve(run, n)
            expect(await run.result(), jobs.total(n))


async def _approve(run: sg.Run[Any], n: int) -> None:
    opened = (record async for record in run.records() if record.type == "GateOpened")
    for done in range(0, n, ANSWERS_AT_ONCE):
        answers = [graphs.approval(await anext(opened)) for _ in range(min(ANSWERS_AT_ONCE, n - done))]
        expect((await run.control(answers)).applied, True)


_MAP_ITEM = ours(fan_out)["step_us"]

BENCHMARKS = {
    "kinds": [
        Figure("a loop's round over a chain's step", ours(loop)["step_us"], over=ours(chain)["step_us"], at_most=2),
        Figure("a map's item, of 10,000", _MAP_ITEM),
        *(
            Figure(f"over that: {kind}", Case.of(items, kind=kind, n=10_000)["step_us"], over=_MAP_ITEM, at_most=2)
            for kind in KINDS
        ),
    ]
}
