"""Hosts in processes of their own: `python -m engine.child SCENE DB ...`."""

import asyncio
import os
import signal
import sys
import threading
from pathlib import Path

from engine.common import chain, result_of, second_time, single, under_way

import streamgraph as sg
from streamgraph.log import open_store
from streamgraph.replay import replay


def journalled_chain(journal):
    async def step(ctx, text: str) -> str:
        with Path(journal).open("a") as lines:
            print(ctx.operator, file=lines)
        return text + ctx.operator[-1]

    return chain(step, 3)


async def die_at_commit(db, journal, count):
    """Run the chain, and be killed the moment that this process's `count`th commit is durable."""
    with open_store(db, write=True) as store:
        kind = type(store)
    left = int(count)

    def then_die(commit):
        def counted(store, appends):
            nonlocal left
            refused = commit(store, appends)
            left -= refused == set()
            if not left:
                os.kill(os.getpid(), signal.SIGKILL)
            return refused

        return counted

    kind.commit, kind.commit_at_once = then_die(kind.commit), then_die(kind.commit_at_once)
    await result_of(db, journalled_chain(journal), ">")


async def hold(db):
    async with sg.Host(db) as host:
        run = await under_way(host, single(second_time))
        print("holding", flush=True)
        await run.result()


async def leave_a_blocked_thread(db):
    blocked = threading.Event()

    def block():
        blocked.set()
        threading.Event().wait()

    async with sg.Host(db, shutdown_grace=0) as host:
        await host.start(single(block), id="r")
        await asyncio.to_thread(blocked.wait)


async def replay_all(db):
    with open_store(db) as store:
        print(sum(replay(store, info.id) for info in store.runs()))


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
