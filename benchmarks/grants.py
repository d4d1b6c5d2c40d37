"""What a grant costs, and that it does not grow with the number of waiters: `python benchmarks/grants.py`."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from streamgraph.scheduler import Lane, Limits, Scheduler

Step = Callable[[], object]
ENDLESS = 10**9


def microseconds(*steps: Step, repeats: int = 2000) -> list[float]:
    """The best of several rounds for each step. Rounds alternate, so that a busy machine slows all alike."""
    best = [float("inf")] * len(steps)
    for _ in range(15):
        for index, step in enumerate(steps):
            began = perf_counter()
            for _ in range(repeats):
                step()
            best[index] = min(best[index], (perf_counter() - began) / repeats * 1e6)
    return best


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


def main() -> None:
    singles = {
        "chain step: lane, demand, grant, release, drop": chain(),
        "fan-out: grant and release 64": fan_out(),
        "200 runs for 64 permits: one grant": steady(2000, 200, 200),
        "grant and waits with nothing to do": idle(),
    }
    for name, cost in zip(singles, microseconds(*singles.values()), strict=True):
        print(f"{name:48}{cost:8.1f} µs")
    print(f"\n{'release, demand, grant and waits, with waiters':48}{'100':>8}   {'100,000':>8}   {'ratio':>7}")
    layouts: dict[str, Callable[[int], Step]] = {
        "in one lane": lambda waiters: steady(waiters, 1, 1),
        "in a lane each": lambda waiters: steady(waiters, waiters, 1),
        "ten lanes to a run": lambda waiters: steady(waiters, waiters, waiters // 10),
        "the same, blocked on a full pool": lambda waiters: steady(waiters, waiters, waiters // 10, blocked=True),
    }
    for name, layout in layouts.items():
        small, large = microseconds(layout(100), layout(100_000), repeats=500)
        print(f"{name:48}{small:8.1f} µs{large:8.1f} µs{large / small:7.2f}")


if __name__ == "__main__":
    main()
