"""Large values are handled on threads, in turns. That must cost no other run its turn, and leave no thread behind."""

import asyncio
import threading
from dataclasses import dataclass

import pytest
from engine.common import STOP, single
from support import eventually

import streamgraph as sg

LARGE = "x" * 300_000


def reading(on_decode):
    """A map whose items have a validator."""

    @dataclass
    class Document:
        text: str

        def __post_init__(self):
            on_decode()

    async def read(document: Document) -> int:
        return len(document.text)

    g = sg.Graph("reading")
    g.output = g.map("read", read, g.input.items)
    return g


@pytest.fixture
def stuck():
    """A validator that blocks until `go` is set."""

    def validator():
        validator.calls += 1
        validator.go.wait()

    validator.calls, validator.go = 0, threading.Event()
    yield validator
    validator.go.set()


async def test_a_validator_that_blocks_holds_up_no_other_run(db, stuck):
    async def write():
        return LARGE

    async with sg.Host(db, shutdown_grace=0, cancel_grace=0) as host:
        await host.start(reading(stuck), [{"text": LARGE}])
        await eventually(lambda: stuck.calls)
        assert await asyncio.wait_for((await host.start(single(write))).result(), 30) == LARGE


async def test_the_inputs_of_cancelled_work_are_not_decoded(db, stuck):
    async with sg.Host(db) as host:
        run = await host.start(reading(stuck), [{"text": f"{LARGE}{index}"} for index in range(60)])
        await eventually(lambda: stuck.calls)
        await run.control(STOP)
        stuck.go.set()
        with pytest.raises(sg.RunFailed):
            await run.result()
    assert stuck.calls < 30


async def test_a_result_that_comes_after_its_host_leaves_no_thread(db):
    before, began, left = set(threading.enumerate()), asyncio.Event(), asyncio.Event()
    tasks = []

    async def write():
        tasks.append(asyncio.current_task())
        began.set()
        try:
            await left.wait()
        except asyncio.CancelledError:
            await left.wait()
        return LARGE

    async with sg.Host(db, shutdown_grace=0, cancel_grace=0) as host:
        await host.start(single(write))
        await began.wait()
    left.set()
    await asyncio.wait(tasks)
    await eventually(lambda: set(threading.enumerate()) <= before)
