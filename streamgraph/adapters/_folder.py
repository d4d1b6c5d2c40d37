"""The folder that an attempt works in."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from streamgraph.runtimes import Context
from streamgraph.workspaces import Scratch, sweep, temporary_folder

_sweep_once = cache(sweep)


@asynccontextmanager
async def folder_for(ctx: Context) -> AsyncIterator[Path]:
    """The plan's workspace, or else a private and empty folder that is removed afterwards."""
    if ctx.workspace:
        yield ctx.workspace
        return
    parent = temporary_folder()
    await asyncio.to_thread(_sweep_once, parent)
    scratch = Scratch(parent)
    try:
        yield scratch.path
    finally:
        await asyncio.shield(asyncio.to_thread(scratch.remove))
