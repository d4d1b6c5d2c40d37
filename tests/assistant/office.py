"""Function agents for the MCP server. They are noisy on purpose."""

import asyncio
import os
import subprocess
from pathlib import Path

import streamgraph as sg

os.write(1, b"noise at import\n")


async def split(text: str) -> list[str]:
    """Split text into words."""
    print("noise from print")
    subprocess.run(["echo", "noise from a child"], check=True)
    with open("calls.txt", "a") as calls:
        calls.write("split\n")
    return text.split()


async def shout(ctx: sg.Context, word: str) -> str:
    await ctx.usage(tokens=100)
    while Path("hold").exists():
        await asyncio.sleep(0.01)
    return word.upper()


async def join(words: list[str]) -> str:
    return " ".join(words)


@sg.agent(requires_gate=True, effect="external")
async def publish(text: str) -> str:
    return f"published {text}"
