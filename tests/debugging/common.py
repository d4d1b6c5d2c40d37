"""Small graphs for the debugger's tests, on a virtual clock."""

import asyncio
from contextlib import suppress

import streamgraph as sg


def sleeper(seconds, tokens=0, name="sleep"):
    async def sleep(ctx: sg.Context, *inputs):
        if tokens:
            await ctx.usage(tokens=tokens, model=f"{name}-model")
        await asyncio.sleep(seconds)
        return [ctx.operator, *inputs]

    sleep.__name__ = name
    return sleep


def research(calls, broken=(), **options):
    """scope (1 s), then research of each item (2 s) beside owners (1 s), then report (1 s)."""

    async def scope(ctx: sg.Context, count: int) -> list[int]:
        calls.append("scope")
        await ctx.usage(tokens=10, model="small")
        await asyncio.sleep(1)
        return list(range(count))

    async def study(ctx: sg.Context, item: int) -> int:
        calls.append(item)
        await ctx.usage(tokens=100, usd=0.5, model="large")
        await asyncio.sleep(2)
        if item in broken:
            raise ValueError(f"no data for {item}")
        return item * 10

    async def write(findings: list[int]) -> int:
        calls.append("report")
        await asyncio.sleep(1)
        return sum(findings)

    g = sg.Graph("research")
    found = g.map("research", study, g.task("scope", scope, g.input).items, **options)
    g.task("owners", sleeper(1))
    g.output = g.task("report", write, found)
    return g


async def ended(run):
    with suppress(sg.RunFailed):
        await run.result()
    return run


async def record(db, graph, input=None, id="r", limits=None, **options):
    async with sg.Host(db, limits=limits) as host:
        await ended(await host.start(graph, input, id=id, **options))


def log(db, id):
    with sg.open(db) as store:
        return [each.as_json() for each in store[id].records()]


def places(some):
    return [(each.type, each.operator, each.key) for each in some.shown]
