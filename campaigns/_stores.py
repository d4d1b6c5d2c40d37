"""A small store to harm, and every way in which a user reads it."""

import asyncio
import sys
from contextlib import suppress
from functools import reduce
from pathlib import Path
from random import Random
from typing import Any

from click.testing import CliRunner, Result

import streamgraph as sg
from streamgraph.cli import main

RUNS = ("first", "second", "third")
STEPS = 12


async def grow(text: str) -> str:
    """Each result is new, and large enough to be stored apart from its record."""
    return Random(text).randbytes(1500).hex()


graph: sg.Graph[Any] = sg.Graph("chain")
graph.output = reduce(lambda last, step: graph.task(f"step{step}", grow, last), range(STEPS), graph.input)


def expected(text: str) -> str:
    for _ in range(STEPS):
        text = asyncio.run(grow(text))
    return text


async def fill(db: Path, runs: tuple[str, ...] = RUNS) -> list[str]:
    """Run the graph, or find its old result, for each id in turn."""
    async with sg.Host(db) as host:
        return [await (await host.start(graph, id, id=id)).result() for id in runs]


def command(db: Path, *words: str) -> Result:
    """A command in this process. What would be a traceback is raised."""
    return CliRunner().invoke(main, [*words, "--db", str(db)], catch_exceptions=False)


def run_command(db: Path, id: str) -> list[str]:
    return [sys.executable, "-m", "streamgraph", "run", __file__, id, "--id", id, "--db", str(db)]


def readable_records(db: Path, run: str) -> list[dict[str, Any]]:
    """A run's records with their payloads, as far as they can be read."""
    records = []
    with suppress(sg.StreamgraphError), sg.open(db) as runs:
        for record in runs[run].records():
            records.append(record.as_json())
    return records
