"""CPU-bound agents on Ray, beside the same function as bare Ray tasks.

Each measurement has a cluster of its own, with a CPU for each core, in the sandbox of the Ray tests.
"""

import json
import os
from typing import Any

import streamgraph as sg
from benchmarks import Case, Figure, Reading, Skipped, Trial, expect, graphs
from streamgraph.adapters.ray import remote
from tests.ray_runtime import sandbox

CORES = os.cpu_count() or 1


def crunch(size: int) -> int:
    return sum(number * number for number in range(size))


def reporting(ctx: sg.Context, size: int) -> int:
    ctx.usage(tokens=1)
    return crunch(size)


async def sandboxed(trial: Trial, side: str, n: int, size: int) -> None:
    try:
        done = sandbox.run(Case.of(on_cluster, side=side, n=n, size=size).command(trial.folder), timeout=900)
    except sandbox.Unavailable as reason:
        raise Skipped(str(reason)) from None
    expect(done.stderr if done.returncode else "", "")
    trial.readings.update(json.loads(done.stdout.splitlines()[-1]))


async def on_cluster(trial: Trial, side: str, n: int, size: int) -> None:
    with sandbox.cluster(head=CORES):
        await measure(trial, side, n, size)


async def measure(trial: Trial, side: str, n: int, size: int) -> None:
    import ray

    task = ray.remote(crunch)
    g: sg.Graph[Any] = sg.Graph("crunch")
    g.output = g.map("crunch", remote(reporting if side == "context" else crunch), g.input.items)
    async with sg.Host(trial.db) as host:
        for count in (8 * CORES, n):  # The first round starts the workers.
            with trial.timed(count):
                if side == "bare":
                    results = ray.get([task.remote(size) for _ in range(count)])
                else:
                    results = await graphs.result_of(host, g, [size] * count)
    expect(results, [crunch(size)] * n)


def _wall(side: str) -> Reading:
    return Case.of(sandboxed, side=side, n=50 * CORES, size=3_000_000)["wall_s"]


BENCHMARKS = {
    "ray": [
        Figure("50 CPU-bound tasks for each core, on bare Ray", _wall("bare")),
        Figure("throughput as remote agents, over that", _wall("bare"), over=_wall("plain"), at_least=0.9),
        Figure("the same, each reporting through its context", _wall("bare"), over=_wall("context"), at_least=0.9),
    ]
}
