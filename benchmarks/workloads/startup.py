"""The time that a new interpreter takes to import an engine, or to print our help, and exit."""

import subprocess
import sys
from importlib.util import find_spec

from benchmarks import Case, Figure, Reading, Skipped, Trial


async def python(trial: Trial, package: str, arguments: list[str]) -> None:
    if not find_spec(package):
        raise Skipped(f"{package} is not installed")
    for _ in range(2):  # The first time fills the caches of files and bytecode.
        with trial.timed():
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def _wall(package: str, *arguments: str) -> Reading:
    return Case.of(python, package=package, arguments=arguments)["wall_s"]


_LANGGRAPH = _wall("langgraph", "-c", "import langgraph.graph, langgraph.checkpoint.sqlite.aio")
_OURS = {
    "import streamgraph": _wall("streamgraph", "-c", "import streamgraph"),
    "streamgraph --help": _wall("streamgraph", "-m", "streamgraph", "--help"),
    # The bare import defers everything, so this is what a program that runs a graph pays.
    "from streamgraph import Graph, Host": _wall("streamgraph", "-c", "from streamgraph import Graph, Host"),
}

BENCHMARKS = {
    "startup": [
        Figure("python alone", _wall("sys", "-c", "")),
        Figure("import langgraph, with its SQLite saver", _LANGGRAPH),
        *(Figure(label, wall) for label, wall in _OURS.items()),
        *(Figure(f"{label}, over langgraph", wall, over=_LANGGRAPH, at_most=0.333) for label, wall in _OURS.items()),
    ]
}
