"""A host in a process of its own, whose one remote task adds to the file `beats` for ever."""

import asyncio
import signal
import sys
from pathlib import Path

from ray_runtime import sandbox
from ray_runtime.agents import deaf

import streamgraph as sg
from streamgraph.adapters.ray import remote
from streamgraph.vocabulary.errors import StreamgraphError


async def main(folder):
    g = sg.Graph("endless")
    g.output = g.task("beat", remote(deaf), g.input)
    async with sg.Host(Path(folder, "host.db")) as host:
        try:
            run = await host.start(g, f"{folder}/beats")
        except StreamgraphError as error:
            sys.exit(f"{error} Connected: {sys.modules['ray'].is_initialized()}. Runs: {len(await host.runs())}.")
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        await run.result()


sandbox.require_sandbox()
asyncio.run(main(sys.argv[1]))
