"""The cost of admitting a plan, and of revising one."""

import asyncio
from time import perf_counter

import streamgraph as sg
from benchmarks import Case, Figure, Trial, expect, graphs


async def admission(trial: Trial, n: int) -> None:
    """On a star, whose tasks share their syncs and so are the quickest to run."""
    g = graphs.star(n)
    async with sg.Host(trial.db) as host:
        began = perf_counter()
        run = await host.start(g, 1)
        trial.readings["start_s"] = perf_counter() - began
        with trial.timed(n):
            expect(await run.result(), n)


async def revision(trial: Trial, n: int, revisions: int) -> None:
    """Each revision puts a new task before the last of a chain, whose first is held until all have been admitted."""
    revised = asyncio.Event()

    async def held(value: int) -> int:
        await revised.wait()
        return value + 1

    async def insert(index: int) -> None:
        task = {"kind": "task", "agent": "increment"}
        new = {**task, "name": f"new{index}", "inputs": [f"new{index - 1}" if index else f"step{n - 2}"]}
        last = {**task, "name": f"step{n - 1}", "inputs": [new["name"]]}
        receipt = await run.control({"type": "revise", "add": [new], "replace": [last]})
        expect((receipt.applied, receipt.reason), (True, ""))

    async with sg.Host(trial.db) as host:
        run = await host.start(graphs.line(n, first=held), 0)
        await insert(0)  # A process's first control builds its validator, which would hide what grows with the plan.
        with trial.timed(revisions):
            for index in range(revisions):
                await insert(index + 1)
        revised.set()
        expect(await run.result(), n + 1 + revisions)


_ADMISSION = Case.of(admission, n=10_000)
_SMALL, _LARGE = (Case.of(revision, n=n, revisions=200)["step_us"] for n in (100, 10_000))

BENCHMARKS = {
    "admission": [
        Figure("`host.start` with 10,000 operators", _ADMISSION["start_s"]),
        Figure("over then running them", _ADMISSION["start_s"], over=_ADMISSION["wall_s"], at_most=1),
    ],
    "revision": [
        Figure("inserting a task among 100", _SMALL),
        Figure("inserting a task among 10,000", _LARGE),
        Figure("large over small", _LARGE, over=_SMALL, at_most=2),
    ],
}
