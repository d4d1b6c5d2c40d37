"""What a slow supervisor costs the work, and how soon a control takes effect."""

import asyncio
import json
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

import streamgraph as sg
from benchmarks import Case, Figure, Trial, expect, graphs, jobs
from streamgraph.supervisor import tools_for

SLEEPERS = 40
PAUSE_SECONDS = 0.01


async def watched(trial: Trial, n: int, turn_seconds: float | None) -> None:
    """A fan-out, timed until its join has the sum, since a supervised run then stays open for a last turn."""
    joined: asyncio.Future[int] = asyncio.Future()
    woken = asyncio.Event()

    async def join(values: list[int]) -> None:
        joined.set_result(sum(values))

    async def supervisor(turn: sg.Turn) -> None:
        woken.set()
        await asyncio.sleep(turn_seconds or 0)

    g = graphs.scatter(graphs.echo, join=join)
    if turn_seconds:
        g.supervise(supervisor)
    async with sg.Host(trial.db) as host:
        with trial.timed(n):
            run = await host.start(g, n)
            expect(await joined, jobs.total(n))
        if turn_seconds:
            await woken.wait()
            expect((await graphs.first_record(run, "SupervisorWoken")).position < n, True)  # Early in the work.
        view = await tools_for(run)["view_graph"]()
        expect(view.get("error"), None)
        trial.readings["view_bytes"] = len(json.dumps(view).encode())
        await run.control(sg.Stop())


async def controlled(trial: Trial, load: int, remote: bool) -> None:
    """Cancel sleeping tasks one by one, beside a fan-out of `load` in the same run, for as long as that lasts."""
    interrupted = {f"sleeper{index}": asyncio.Event() for index in range(SLEEPERS)}
    asleep, joined = asyncio.Barrier(SLEEPERS + 1), asyncio.Event()

    async def sleep(ctx: sg.Context) -> None:
        try:
            await asleep.wait()
            await asyncio.Future()
        finally:
            interrupted[ctx.operator].set()

    async def join(values: list[int]) -> int:
        joined.set()
        return sum(values)

    g = graphs.scatter(graphs.echo, join=join)
    for name in interrupted:
        g.task(name, sleep)
    async with sg.Host(trial.db, limits={"concurrency": 64 + SLEEPERS}) as host:
        run = await host.start(g, load, id="controlled")
        await asleep.wait()
        if remote:
            trial.readings.update(await trial.in_another_process(Case.of(from_outside)))
        else:
            await _cancel_sleepers(trial, run, interrupted, until=lambda: load > 0 and joined.is_set())
        await joined.wait()
        await run.control(sg.Stop())


async def from_outside(trial: Trial) -> None:
    async with sg.Host(trial.db) as host:
        await _cancel_sleepers(trial, await host.get("controlled"), {}, until=lambda: False)


async def _cancel_sleepers(
    trial: Trial, run: sg.Run[Any], interrupted: dict[str, asyncio.Event], until: Callable[[], bool]
) -> None:
    """Each is timed from when it was due, so a busy event loop counts, until its receipt and the agent's interrupt."""
    latencies = []
    for name in (f"sleeper{index}" for index in range(SLEEPERS)):
        due = perf_counter() + PAUSE_SECONDS
        await asyncio.sleep(PAUSE_SECONDS)
        expect((await run.control(sg.CancelOperator(operator=name))).applied, True)
        if interrupted:
            await interrupted[name].wait()
        latencies.append((perf_counter() - due) * 1000)
        if until():
            break
    trial.readings.update(median_ms=median(latencies), worst_ms=max(latencies))


_ALONE, _WATCHED = (Case.of(watched, n=10_000, turn_seconds=seconds) for seconds in (None, 5))
_CONTROLS = {
    "on an idle host": (Case.of(controlled, load=0, remote=False), 10),
    "during a fan-out of 10,000": (Case.of(controlled, load=10_000, remote=False), 100),
    "from another process, there and back": (Case.of(controlled, load=0, remote=True), 100),
}

BENCHMARKS = {
    "supervised": [
        Figure("a fan-out of 10,000", _ALONE["wall_s"]),
        Figure("with turns of 5 s, over that", _WATCHED["wall_s"], over=_ALONE["wall_s"], at_most=1.1),
        Figure("its default view, as JSON", _WATCHED["view_bytes"], at_most=8000),
    ],
    "controls": [
        Figure(f"{where}: {which}", case[f"{which}_ms"], at_most=most_ms)
        for where, (case, most_ms) in _CONTROLS.items()
        for which in ("median", "worst")
    ],
}
