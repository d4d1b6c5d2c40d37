"""pydantic-graph, which stores nothing."""

from functools import partial
from itertools import pairwise
from typing import Any

import anyio
from pydantic_graph import GraphBuilder
from pydantic_graph.join import reduce_sum

from benchmarks import Trial, expect, jobs


async def fan_out(trial: Trial, n: int) -> None:
    expect(await _run(trial, _scatter(n, _echo), n), jobs.total(n))


async def runs(trial: Trial, n: int) -> None:
    run = await _built(_scatter(jobs.WIDTH, _echo))
    with trial.timed(n * jobs.RUN_STEPS):
        await jobs.expect_runs(run() for _ in range(n))


async def chain(trial: Trial, n: int) -> None:
    g = _builder()
    _link(g, g.start_node, *(g.step(_increment, node_id=f"step{index}") for index in range(n)), g.end_node)
    expect(await _run(trial, g, n), n)


async def loop(trial: Trial, n: int) -> None:
    g = _builder()
    step = g.step(_increment)
    again, leave = g.match(int, matches=lambda value: value < n).to(step), g.match(int).to(g.end_node)
    _link(g, g.start_node, step, g.decision().branch(again).branch(leave))
    expect(await _run(trial, g, n), n)


async def pipeline(trial: Trial, n: int) -> None:
    async def stage(index: int, ctx: Any) -> int:
        return await jobs.pass_stage(index, ctx.inputs)

    expect(await _run(trial, _scatter(n, *(partial(stage, index) for index in range(jobs.STAGES))), n), jobs.total(n))


async def _echo(ctx: Any) -> Any:
    return ctx.inputs


async def _increment(ctx: Any) -> Any:
    return ctx.inputs + 1


def _builder() -> Any:
    return GraphBuilder(input_type=int, output_type=int, auto_instrument=False)


def _link(g: Any, *nodes: Any) -> None:
    for source, target in pairwise(nodes):
        g.add_edge(source, target)


def _scatter(n: int, *stages: Any) -> Any:
    async def numbers(ctx: Any) -> list[int]:
        return list(range(n))

    g = _builder()
    source, steps = g.step(numbers), [g.step(stage, node_id=f"stage{index}") for index, stage in enumerate(stages)]
    g.add_edge(g.start_node, source)
    g.add_mapping_edge(source, steps[0])
    _link(g, *steps, g.join(reduce_sum, initial=0), g.end_node)
    return g


async def _built(g: Any) -> Any:
    await anyio.sleep(0)  # Its first use imports a backend, which is no part of a run.
    return partial(g.build().run, inputs=0, infer_name=False)


async def _run(trial: Trial, g: Any, steps: int) -> Any:
    run = await _built(g)
    with trial.timed(steps):
        return await run()
