"""What the tests of child processes share."""

import contextlib
import os
import sys
import textwrap
from pathlib import Path

from support import eventually

import streamgraph as sg
from streamgraph.adapters.command import Command

HERE = Path(__file__).parent
SECRET = 'sk-7f3a/+9c"quoted'
PRELUDE = """
import json, os, signal, subprocess, sys, time
def say(type, **fields): print(json.dumps({"type": type, **fields}), flush=True)
def hear(): return json.loads(sys.stdin.readline())
def ask(type, **fields): say(type, **fields); return hear()
"""


def python(code, **options):
    """A command that runs some Python, and by default has no effects, so that it simply fails."""
    argv = [sys.executable, "-I", "-S", "-c", PRELUDE + textwrap.dedent(code)]
    return Command(argv, **{"name": "program", "effect": "none", **options})


def graph_of(agent, **options):
    g = sg.Graph("one")
    g.output = g.task("work", agent, g.input, **options)
    return g


@contextlib.asynccontextmanager
async def started(db, agent, input="in", *, project=None, **options):
    async with sg.Host(db, shutdown_grace=0, workspaces=project and {"project": project}) as host:
        yield await host.start(graph_of(agent, **options), input, id="run")


async def result_of(db, agent, input="in", **options):
    async with started(db, agent, input, **options) as run:
        return await run.result()


async def error_of(db, agent, input="in", **options):
    async with started(db, agent, input, **options) as run:
        async for record in run.records():
            if record.error:
                return record.error.message
    raise AssertionError("it did not fail")


async def answer_gate(run, decision):
    await eventually(lambda: _gates(run))
    (gate,) = await _gates(run)
    assert (await run.control({"type": "answer_gate", "gate": gate.id, "decision": decision})).applied
    return gate


async def _gates(run):
    return (await run.snapshot()).gates


def is_running(pid):
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


def stored(db):
    """Every byte of a store."""
    return b"".join(path.read_bytes() for path in db.parent.glob(f"{db.name}*") if path.is_file())
