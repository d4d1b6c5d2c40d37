"""Very large fan-outs: the cost of a task, the peak memory, and the time to go on after a crash near the end."""

import os
from time import perf_counter

import streamgraph as sg
from benchmarks import Case, Figure, Trial, expect, graphs, jobs
from benchmarks.workloads.headline import fan_out, ours


async def resume(trial: Trial, n: int, left: int) -> None:
    calls: list[float] = []

    async def task(value: int) -> int:
        calls.append(perf_counter())
        return value

    await trial.in_another_process(Case.of(crash, n=n, at=n - left))
    with trial.timed():
        began = perf_counter()
        async with sg.Host(trial.db, agents={"task": task}) as host:
            expect(await graphs.result_of(host, graphs.scatter("task"), n, id="crashed"), jobs.total(n))
    expect(left <= len(calls) <= left + 1000, True)  # Only what was in flight is done twice.
    trial.readings["first_task_s"] = calls[0] - began


async def crash(trial: Trial, n: int, at: int) -> None:
    async def task(value: int) -> int:
        if value == at:
            os._exit(0)
        return value

    async with sg.Host(trial.db, agents={"task": task}) as host:
        await graphs.result_of(host, graphs.scatter("task"), n, id="crashed")


def _figures(n: int, most_mb: float, resume_s: float | None) -> list[Figure]:
    large, resumed = Case.of(fan_out, n=n), Case.of(resume, n=n, left=100)
    return [
        Figure(f"a task of {n:,}", large["step_us"]),
        Figure("over a task of 10,000", large["step_us"], over=ours(fan_out)["step_us"], at_most=1.3),
        Figure("peak memory", large["peak_mb"], at_most=most_mb),
        Figure("resuming 100 tasks from the end: until one runs", resumed["first_task_s"], at_most=resume_s),
        Figure("resuming 100 tasks from the end: until the result", resumed["wall_s"], at_most=resume_s),
        Figure("resuming: peak memory", resumed["peak_mb"], at_most=most_mb),
    ]


BENCHMARKS = {"hundred_thousand": _figures(100_000, 300, None), "million": _figures(1_000_000, 1000, 3)}
