"""What a run held and spent over time, in a fixed number of steps. Time in which it was suspended is left out."""

from collections import defaultdict
from itertools import accumulate

import msgspec

from streamgraph.projections import Cost, History, Report, stopwatch

STEPS = 200
POOLS = 20

Change = tuple[float, float]  # At this time, by this much.


class Pool(msgspec.Struct):
    """The run's own share of a pool: the most that it held, and the most attempts that waited for it, in each step."""

    name: str
    held: list[float]
    waiting: list[float]


class Spent(msgspec.Struct):
    unit: str
    limit: float | None
    spent: list[float]
    """In all, by the end of each step."""


class UsageOverTime(Report, kw_only=True):
    seconds: float | None
    """What the steps divide evenly; null for a recording without times."""
    pools: list[Pool]
    budgets: list[Spent]
    cost: Cost


def usage_of(history: History, cost: Cost) -> UsageOverTime:
    if not history.timed:
        return UsageOverTime(seconds=None, pools=[], budgets=[], cost=cost)
    held: defaultdict[str, list[Change]] = defaultdict(list)
    waiting: defaultdict[str, list[Change]] = defaultdict(list)
    for span in history.spans.values():
        if span.attempt is None:
            continue
        edges = [span.started, *(time for pause in span.pauses for time in pause), span.ended]
        for pool, amount in {"concurrency": 1, **(history.specs.get(span.operator, {}).get("needs") or {})}.items():
            held[pool] += [(time, -amount if index % 2 else amount) for index, time in enumerate(edges)]
        if span.waited_for and (pool := span.waited_for.partition(" ")[2]) in held:
            waiting[pool] += [(span.ready, 1), (span.started, -1)]
    reports = [(it.time, it.usage) for it in history.dated if it.type == "UsageReported" and it.usage]
    spent = {unit: [(time, getattr(it, unit)) for time, it in reports] for unit in ("tokens", "usd", "tool_calls")}
    budget = history.snapshot.budget
    return UsageOverTime(
        seconds=history.active_seconds,
        pools=[Pool(name, _peaks(history, held[name]), _peaks(history, waiting[name])) for name in list(held)[:POOLS]],
        budgets=[
            Spent(unit, budget.get(unit), _peaks(history, changes))
            for unit, changes in spent.items()
            if budget.get(unit) or any(amount for _, amount in changes)
        ],
        cost=cost,
    )


def _peaks(history: History, changes: list[Change]) -> list[float]:
    """The highest running total in each step. At one instant, what ends is counted before what begins."""
    elapsed, scale = stopwatch(history.started, history.suspensions), STEPS / (history.active_seconds or 1)
    changes.sort()
    peaks, level = [0.0], 0.0
    for (time, _), total in zip(changes, accumulate(amount for _, amount in changes), strict=True):
        step = min(int(elapsed(time) * scale), STEPS - 1)
        peaks += [level] * (step + 1 - len(peaks))
        peaks[-1], level = max(peaks[-1], total), total
    return [round(peak, 6) for peak in peaks + [level] * (STEPS - len(peaks))]
