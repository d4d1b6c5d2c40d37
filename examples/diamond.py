"""Look into an incident three ways, verify each finding, and publish a report once a person approves.

streamgraph run diamond.py checkout --id incident    # waits at the gate, and shows the gate's id
streamgraph control incident approve GATE            # from another terminal, now or next week
"""

from dataclasses import dataclass
from pathlib import Path

import streamgraph as sg

# What a monitoring system would know. In real use, each investigator is a model with tools.
EVENTS = {
    "checkout": {
        "deploys": ["09:12 v214 lowered the database pool from 50 to 5"],
        "metrics": ["09:13 the wait for a connection rose to 1.8 s", "09:14 p99 latency rose to 2.3 s"],
        "vendors": [],
    },
}


@dataclass
class Finding:
    claim: str
    evidence: list[str]


async def scope(service: str | None) -> dict[str, list[str]]:
    return EVENTS[service or "checkout"]


async def deploys(events: dict[str, list[str]]) -> Finding:
    return Finding("A deploy came just before the slowdown", events["deploys"])


async def metrics(events: dict[str, list[str]]) -> Finding:
    return Finding("Requests are queueing for the database", events["metrics"])


async def vendors(events: dict[str, list[str]]) -> Finding:
    return Finding("The payment provider is slow", events["vendors"])


async def check(finding: Finding) -> sg.Verdict:
    return sg.Verdict("pass") if finding.evidence else sg.Verdict("fail", ["it cites no evidence"])


async def write(outcomes: list[sg.Outcome[sg.Verified[Finding]]]) -> str:
    lines = []
    for outcome in outcomes:
        match outcome.value:
            case sg.Verified(verdict="pass", artifact=finding):
                lines += [f"Confirmed: {finding.claim}", *(f"  {event}" for event in finding.evidence)]
            case sg.Verified(artifact=finding, findings=doubts):
                lines.append(f"Not confirmed: {finding.claim} ({'; '.join(doubts)})")
            case None:
                lines.append(f"Not finished: {outcome.error}")
    return "\n".join(lines)


@sg.agent(effect="external", requires_gate=True)
def publish(report: str) -> str:
    """Add the report to the status page. Doing that twice would show it twice."""
    with Path("status-page.txt").open("a", encoding="utf-8") as page:
        print(report, file=page)
    return "Published to status-page.txt"


graph = sg.Graph("diamond")
events = graph.task("scope", scope, graph.input)
checked = [
    graph.verify(f"check {angle.__name__}", check, graph.task(angle.__name__, angle, events, retry=2))
    for angle in (deploys, metrics, vendors)
]
report = graph.task("report", write, graph.all_settled("findings", *checked))
approved = graph.gate("approval", report, prompt="Publish this report?")
graph.output = graph.task("publish", publish, approved)
