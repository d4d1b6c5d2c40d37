"""A worker process: it starts some runs, says so, and coordinates until its input closes."""

import asyncio
import fcntl
import os
import sys
from contextlib import suppress

import streamgraph as sg

SIZE = 2


async def work(ctx: sg.Context, item):
    """Hold one of as many file locks as the pool has permits. A process that is killed lets go of its own."""
    for slot in range(SIZE):
        with open(f"{ctx.deps}.slot{slot}", "w") as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            await asyncio.sleep(0.03)
            return os.getpid()
    raise AssertionError(f"more than {SIZE} attempts ran at once")


graph = sg.Graph("pooled")
graph.output = graph.map("work", work, graph.gate("ready", graph.input).items, needs={"pool": 1})


async def main(db, *ids):
    async with sg.Host(db, limits={"pool": SIZE}, graphs=[graph], deps=db) as host:
        for id in ids:
            await host.start(graph, list(range(8)), id=id)
        print("started", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
