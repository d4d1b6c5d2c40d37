"""What a grant costs in the scheduler alone, and that it does not grow with the number of waiters."""

from collections import deque
from collections.abc import Callable
from timeit import repeat
from typing import Any

from benchmarks import Case, Figure, Reading, Trial
from streamgraph.scheduler import Lane, Limits, Scheduler

Step = Callable[[], object]
ENDLESS = 10**9


async def cost(trial: Trial, layout: str, n: int, calls: int) -> None:
    """The best of several rounds, since a step is too short to average out a busy machine."""
    step = (SINGLES | CROWDS)[layout](n)
    trial.readings["step_us"] = min(repeat(step, number=calls, repeat=15)) / calls * 1e6


def chain() -> Step:
    scheduler = Scheduler(Limits.parse({}))

    def step() -> None:
        lane = scheduler.lane(None, run="run", owner=None, operator="step", needs={})
        scheduler.demand(lane, 1, 0)
        scheduler.grant(0)
        scheduler.release(lane)
        scheduler.drop(lane)

    return step


def fan_out() -> Step:
    scheduler = Scheduler(Limits.parse({}))
    lane = scheduler.lane(None, run="run", owner=None, operator="map", needs={})
    scheduler.demand(lane, ENDLESS, 0)

    def step() -> None:
        scheduler.grant(0)
        scheduler.waits(0)
        scheduler.release(lane, 64)

    return step


def idle() -> Step:
    scheduler = Scheduler(Limits.parse({}))
    return lambda: (scheduler.grant(0), scheduler.waits(0))


def steady(waiters: int, lanes: int, runs: int, blocked: bool = False) -> Step:
    """One attempt ends, another arrives and one is granted, so the number of waiters stays the same."""
    scheduler = Scheduler(Limits.parse({"pool": 1}))

    def wait(index: int, count: int, needs: dict[str, float]) -> None:
        lane = scheduler.lane(None, run=f"run{index % runs}", owner=None, operator=f"op{index}", needs=needs)
        scheduler.demand(lane, count, 0)

    for index in range(lanes):
        wait(index, waiters // lanes, {"pool": 1} if blocked else {})
    if blocked:
        wait(0, 100, {})
    running: deque[Lane[Any]] = deque()
    for lane, count in scheduler.grant(0):
        running.extend([] if lane.pools else [lane] * count)
    scheduler.waits(0)

    def step() -> None:
        lane = running.popleft()
        scheduler.release(lane)
        scheduler.demand(lane, lane.demand + 1, 0)
        running.append(scheduler.grant(0)[0][0])
        scheduler.waits(0)

    return step


SINGLES: dict[str, Callable[[int], Step]] = {
    "a chain's step: lane, demand, grant, release, drop": lambda _: chain(),
    "a fan-out's grant and release of 64": lambda _: fan_out(),
    "one grant, with 200 runs for 64 permits": lambda _: steady(2000, 200, 200),
    "nothing to grant": lambda _: idle(),
}
CROWDS: dict[str, Callable[[int], Step]] = {
    "in one lane": lambda waiters: steady(waiters, 1, 1),
    "in a lane each": lambda waiters: steady(waiters, waiters, 1),
    "ten lanes to a run": lambda waiters: steady(waiters, waiters, waiters // 10),
    "ten lanes to a run, blocked": lambda waiters: steady(waiters, waiters, waiters // 10, blocked=True),
}


def _cost(layout: str, waiters: int = 100) -> Reading:
    return Case.of(cost, layout=layout, n=waiters, calls=1000)["step_us"]


BENCHMARKS = {
    "grants": [
        *(Figure(layout, _cost(layout)) for layout in SINGLES),
        *(Figure(f"one grant, 100 waiters {layout}", _cost(layout)) for layout in CROWDS),
        *(
            Figure(f"100,000 waiters over 100, {layout}", _cost(layout, 100_000), over=_cost(layout), at_most=2)
            for layout in CROWDS
        ),
    ]
}
