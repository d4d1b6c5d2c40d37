"""Small graphs, agents and probes that the engine's tests share."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
from support import until

import streamgraph as sg

STOP = {"type": "stop"}
CHILD_ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}


def cancel(operator):
    return {"type": "cancel_operator", "operator": operator}


def single(agent, *, fed=False, **options):
    """A graph of one task, named `work`."""
    g = sg.Graph("single")
    g.output = g.task("work", agent, *([g.input] if fed else []), **options)
    return g


def mapped(agent, **options):
    """A graph of one map over the input's items, named `work`."""
    g = sg.Graph("mapped")
    g.output = g.map("work", agent, g.input.items, **options)
    return g


def chain(agent, length, name="chain"):
    g = sg.Graph(name)
    last = g.input
    for index in range(length):
        last = g.task(f"step{index}", agent, last)
    g.output = last
    return g


def after(seconds, value=None):
    async def sleeper(*_):
        await asyncio.sleep(seconds)
        return value

    return sleeper


async def forever(*_):
    """It sets no timer, so a virtual clock does not jump because of it."""
    await asyncio.Event().wait()


async def second_time(ctx):
    """Hangs in its first attempt, for as long as its host lasts."""
    if ctx.attempt == 1:
        await forever()
    return ctx.attempt


async def echo(value):
    return value


async def increment(n: int) -> int:
    return n + 1


async def result_of(db, graph, input=None, **settings):
    """The result of a run named `r`, on a host of its own."""
    async with sg.Host(db, **settings) as host:
        return await (await host.start(graph, input, id="r")).result()


async def under_way(host, graph, input=None, id="r"):
    """Start a run, and wait until its first agent has been called."""
    run = await host.start(graph, input, id=id)
    await until(run, "OperatorStarted")
    await asyncio.sleep(0)
    return run


async def failure_of(run):
    with pytest.raises(sg.RunFailed) as raised:
        await run.result()
    return raised.value


async def statuses(run):
    return {name: operator.status for name, operator in (await run.snapshot()).operators.items()}


def stored(db, type=None, operator=None, run="r"):
    with sg.open(db) as runs:
        records = runs.get(run).records()
        return [each for each in records if type in (None, each.type) and operator in (None, each.operator)]


def python(module, *arguments):
    """The command that runs one of this folder's modules in a process of its own."""
    return [sys.executable, "-m", f"engine.{module}", *map(str, arguments)]
