"""The graph that the workers run. Its agents note what they do in files, which outlive their processes."""

import asyncio
import os
import time
from pathlib import Path

import streamgraph as sg

limits = {"narrow": 2, "concurrency": 16}


def note(file, *words):
    with open(file, "a") as notes:
        notes.write(" ".join(map(str, words)) + "\n")


async def parts(order: int) -> list[int]:
    return [order, order + 1, order + 2]


async def price(part: int) -> str:
    await asyncio.sleep(0.05)
    return f"{part} " * 200


async def weigh(prices: list[str]) -> int:
    note("holders", time.monotonic(), os.getpid(), 1)
    try:
        await asyncio.sleep(0.15)
    finally:
        note("holders", time.monotonic(), os.getpid(), -1)
    return sum(int(each.split()[0]) for each in prices)


async def charge(ctx: sg.Context, amount: int) -> int:
    note("charges", ctx.run_id)
    await asyncio.sleep(0.2)
    return amount


async def find_charge(ctx: sg.Context, amount: int) -> int:
    if ctx.run_id not in Path("charges").read_text().split():
        raise sg.NotPerformed
    return amount


graph = sg.Graph("order")
prices = graph.map("price", price, graph.task("parts", parts, graph.input).items)
amount = graph.task("weigh", weigh, prices, needs={"narrow": 1})
graph.output = graph.task("charge", sg.agent(charge, effect="external", reconcile=find_charge), amount)
