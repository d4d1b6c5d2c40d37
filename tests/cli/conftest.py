"""Commands are tested as real processes, each test in a folder of its own."""

import json
import os
import subprocess
import sys
import textwrap
import time

import pytest

# `step` says that it has begun, and then waits until the test lets it go on.
HELD = """
import asyncio, pathlib
import streamgraph as sg

async def first(value):
    with open("calls", "a") as calls:
        calls.write("first\\n")
    return value

async def step(value):
    pathlib.Path("begun").touch()
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)
    return value

g = sg.Graph("held")
g.output = g.task("step", step, g.task("first", first, g.input))
"""

GATED = """
import streamgraph as sg

g = sg.Graph("gated")
g.output = g.gate("review", g.input, prompt="Ship it?")
"""


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.env = {name: value for name, value in os.environ.items() if name not in ("STREAMGRAPH_DB", "FORCE_COLOR")}
        self.write("held.py", HELD)
        self.write("gated.py", GATED)

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text), encoding="utf-8")

    def start(self, *words, python=(), env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.folder, "encoding": "utf-8", "env": self.env | (env or {}), **pipes, **options}
        self.processes.append(subprocess.Popen([sys.executable, *python, "-m", "streamgraph", *words], **options))
        return self.processes[-1]

    def finish(self, process, code=0, input=None):
        out, err = process.communicate(input, timeout=90)
        assert process.returncode == code, (out, err)
        assert "Traceback" not in (err or "")
        return subprocess.CompletedProcess(process.args, code, out, err)

    def __call__(self, *words, code=0, input=None, **options):
        return self.finish(self.start(*words, **options), code, input)

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def wait_for(self, name):
        deadline = time.monotonic() + 60
        while not (self.folder / name).exists():
            assert time.monotonic() < deadline, f"{name} never appeared"
            time.sleep(0.01)

    @staticmethod
    def read_until(process, text):
        """The first line of standard error that holds this text."""
        return next(line for line in process.stderr if text in line)


@pytest.fixture
def sg(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    for process in shell.processes:
        with process:
            process.kill()
