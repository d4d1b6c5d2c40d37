"""No engine at all: an asyncio task for each step, and results synced to SQLite in batches, right on the event loop."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager

import msgspec

from benchmarks import Trial, expect, jobs

BATCH = 64  # The default concurrency of a host.


async def fan_out(trial: Trial, n: int) -> None:
    with _stepper(trial) as step, trial.timed(n):
        sums = [sum(await step(range(first, min(n, first + BATCH)))) for first in range(0, n, BATCH)]
        expect(sum(sums), jobs.total(n))


async def chain(trial: Trial, n: int) -> None:
    with _stepper(trial) as step, trial.timed(n):
        value = 0
        for _ in range(n):
            (value,) = await step([value + 1])
        expect(value, n)


@contextmanager
def _stepper(trial: Trial) -> Iterator[Callable[[Iterable[int]], Awaitable[list[int]]]]:
    async def echo(value: int) -> int:
        return value

    async def step(values: Iterable[int]) -> list[int]:
        results = [await task for task in [asyncio.create_task(echo(value)) for value in values]]
        store.execute("INSERT INTO log VALUES (?)", [msgspec.msgpack.encode(results)])
        return results

    with closing(sqlite3.connect(trial.db, isolation_level=None)) as store:
        store.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (results BLOB)")
        yield step
