"""What a step costs the disk: the store's growth, and the syncs that the operating system was asked for."""

from typing import Any

import streamgraph as sg
from benchmarks import Case, Figure, Trial, expect, graphs, jobs
from benchmarks.workloads.headline import chain, fan_out, loop, ours, runs, theirs

ROUNDS = 500


async def kilobytes(trial: Trial, n: int) -> None:
    async def replace(ctx: sg.Context, last: bytes) -> bytes:
        return jobs.kilobyte(ctx.round - 1)

    expect(await graphs.timed_result(trial, _rounds(replace, n), b"", n), jobs.kilobyte(n - 1))


async def transcript(trial: Trial, n: int) -> None:
    async def extend(kept: list[bytes]) -> list[bytes]:
        return [*kept, jobs.kilobyte(len(kept))]

    expect(await graphs.timed_result(trial, _rounds(extend, n), [], n), [jobs.kilobyte(round) for round in range(n)])


def _rounds(agent: Any, n: int) -> sg.Graph[Any]:
    g: sg.Graph[Any] = sg.Graph("rounds")
    g.output = g.loop("rounds", agent, g.input, max_rounds=n)
    return g


_DURABLE_PEERS = ("langgraph", "dbos", "temporal")

BENCHMARKS = {
    "bytes": [
        *(
            Figure(f"a no-op step of {job.__name__}", ours(job)["step_bytes"], at_most=600)
            for job in (loop, chain, fan_out)
        ),
        *(Figure(f"a no-op step of loop: {peer}", theirs(peer, loop)["step_bytes"]) for peer in _DURABLE_PEERS),
        Figure("a round that returns 1 KB", Case.of(kilobytes, n=ROUNDS)["step_bytes"], at_most=2048),
        Figure("the same: langgraph", Case.of_peer("langgraph", "kilobytes", n=ROUNDS)["step_bytes"]),
        Figure(
            f"a round of {ROUNDS} that adds 1 KB to a list", Case.of(transcript, n=ROUNDS)["step_bytes"], at_most=2048
        ),
        Figure("the same: langgraph, with a reducer", Case.of_peer("langgraph", "transcript", n=ROUNDS)["step_bytes"]),
    ],
    "syncs": [
        # One for each step, and 2% for starting the run and for SQLite's checkpoints.
        *(
            Figure(f"a step of {job.__name__}", ours(job).traced()["step_syncs"], at_most=1.02)
            for job in (loop, chain, fan_out, runs)
        ),
        *(Figure(f"a step of loop: {peer}", theirs(peer, loop).traced()["step_syncs"]) for peer in _DURABLE_PEERS),
    ],
}
