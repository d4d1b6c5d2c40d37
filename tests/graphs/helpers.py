"""Small agents, and ways to run a graph and read what happened."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import streamgraph as sg

PATIENCE = 100_000  # Virtual seconds, so that a run that hangs fails its test at once.


async def same(value):
    return value


async def gather(*values):
    return list(values)


async def broken(*values):
    raise RuntimeError("boom")


async def sleepy(seconds):
    await asyncio.sleep(seconds)
    return seconds


def after(seconds, result=None):
    """An agent that takes this long, and gives `result` or else its first input."""

    async def wait(*values):
        await asyncio.sleep(seconds)
        return values[0] if result is None else result

    return wait


def failing_on(*bad):
    async def picky(value):
        if value in bad:
            raise ValueError(f"cannot take {value}")
        return value

    return picky


def noting(calls, **grants):
    """An agent that gives its input back, and adds it to `calls`."""

    async def note(value):
        calls.append(value)
        return value

    return sg.agent(note, **grants)


@asynccontextmanager
async def running(db, graph, input=None, *, host=None, **options):
    """Start or resume run "r", and suspend it on the way out."""
    async with sg.Host(db, **{"shutdown_grace": 0, **(host or {})}) as opened, asyncio.timeout(PATIENCE):
        yield await opened.start(graph, input, id="r", **options)


async def result_of(db, graph, input=None, **options):
    async with running(db, graph, input, **options) as run:
        return await run.result()


async def ended(db, graph, input=None, **options):
    """The last snapshot of a run, however it ends."""
    async with running(db, graph, input, **options) as run:
        return await end_of(run)


async def end_of(run):
    async for _ in run.records():
        pass
    return await run.snapshot()


async def later(run, seconds=1):
    await asyncio.sleep(seconds)
    return await run.snapshot()


async def apply(run, control, actor=None):
    receipt = await run.control(control, actor=actor)
    assert receipt.applied, receipt.reason


async def refusal(run, control, actor=None):
    receipt = await run.control(control, actor=actor)
    assert not receipt.applied
    return receipt.reason


async def answer(run, decision="approve", actor=None, **fields):
    """Answer the one open gate, and give it."""
    (gate,) = (await later(run)).gates
    await apply(run, sg.AnswerGate(gate=gate.id, decision=decision, **fields), actor)
    return gate


def recorded(db, type=None, operator=None):
    """The records of run "r" so far, as plain data."""
    with sg.open(db) as store:
        records = store.get("r").records()
        return [each.as_json() for each in records if type in (None, each.type) and operator in (None, each.operator)]


def starts(db):
    return Counter(each["operator"] for each in recorded(db, "OperatorStarted"))


def statuses(snapshot):
    return {name: operator.status for name, operator in snapshot.operators.items()}


def took(snapshot, operator=None):
    return round((snapshot.operators[operator] if operator else snapshot).ended - snapshot.started, 3)
