"""Agents that run until they are stopped. Workers import this module, so it is kept light."""

import asyncio
import time

from streamgraph.vocabulary.errors import Fenced


def mark(path):
    with open(path, "a") as file:
        file.write(".")


def polite(ctx, path):
    try:
        while True:
            mark(path)
            ctx.heartbeat()
    except Fenced:
        ctx.usage(tokens=7)
        raise


async def tidy(ctx, path):
    try:
        mark(path)
        await asyncio.Event().wait()
    finally:
        await ctx.usage(tokens=7)


def deaf(path):
    while True:
        mark(path)
        time.sleep(0.01)


async def busy(path):
    deaf(path)
