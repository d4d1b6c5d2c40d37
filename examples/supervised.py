"""Three investigations, two of which disagree. The supervisor has that checked, cancels the third, and finishes.

streamgraph run supervised.py --id checkout
streamgraph audit checkout
"""

import asyncio
from dataclasses import dataclass

import streamgraph as sg

# Milliseconds for each part of a checkout, before and after the slowdown.
TIMINGS = {"database": (40, 55), "cache": (5, 480), "network": (20, 22)}


@dataclass
class Finding:
    cause: str
    because: str


async def read_logs() -> Finding:
    await asyncio.sleep(0.1)
    return Finding("database", "the slow-query log has doubled")


async def read_metrics() -> Finding:
    await asyncio.sleep(0.2)
    return Finding("cache", "its hit rate fell at the last deploy")


async def read_history() -> Finding:
    await asyncio.sleep(600)
    return Finding("cache", "the last deploy changed its keys")


async def measure(*claims: Finding) -> Finding:
    added = {claim.cause: TIMINGS[claim.cause][1] - TIMINGS[claim.cause][0] for claim in claims}
    cause = max(added, key=lambda each: added[each])
    return Finding(cause, f"it accounts for {added[cause]} ms of the slowdown")


async def supervisor(turn: sg.Turn) -> None:
    logs, metrics, check = [await turn.outcome(name) for name in ("logs", "metrics", "check")]
    if check:
        reason = f"measuring shows that the {check.payload['cause']} is the cause"
        await turn.control(sg.Finish(results=["check"], reason=reason, evidence=[check.position]))
    elif logs and metrics and logs.payload["cause"] != metrics.payload["cause"]:
        evidence = [logs.position, metrics.position]
        await turn.control(
            sg.AddOperator(
                operator={"name": "check", "kind": "task", "agent": "measure", "inputs": ["logs", "metrics"]},
                reason=f"logs blame the {logs.payload['cause']}, but metrics blame the {metrics.payload['cause']}",
                evidence=evidence,
            )
        )
        await turn.control(
            sg.CancelOperator(operator="history", reason="a third opinion adds nothing to a check", evidence=evidence)
        )


graph = sg.Graph("checkout", objective="Find out why checkout is slow.")
graph.task("logs", read_logs)
graph.task("metrics", read_metrics)
graph.task("history", read_history)
graph.supervise(supervisor)

agents = {"measure": measure}  # What the supervisor may use beyond the graph's own functions.
