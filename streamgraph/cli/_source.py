"""Where a run's code is. `run` stores this with the run, so that `resume` can find the code again."""

import json
import os
from typing import Any, Self

import click
import msgspec

from streamgraph.cli._code import Code, is_python, is_source_file, split_target
from streamgraph.log import RunInfo


class Source(msgspec.Struct, omit_defaults=True):
    folder: str
    """Where the run was started, which is what its relative paths mean."""
    graph: str | None = None
    """FILE, FILE:NAME or MODULE:NAME."""
    agents: str | None = None
    """A file or a module, for a run of a plan file."""
    limits: dict[str, Any] = {}
    catalog: str | None = None

    @classmethod
    def of(cls, graph: str | None, agents: str | None, limits: dict[str, Any], catalog: str | None = None) -> Self:
        """From what was typed in the current folder."""
        if graph and agents:
            raise click.UsageError("--agents is for plan files. A Python graph brings its own agents.")
        if graph and not is_python(graph):
            raise click.UsageError(
                f"expected FILE.py[:NAME] or MODULE:NAME, but got {graph!r}. For agents, use --agents."
            )
        graph, agents = (os.path.abspath(each) if each and is_source_file(each) else each for each in (graph, agents))
        return cls(os.getcwd(), graph, agents, limits, catalog and os.path.abspath(catalog))

    @classmethod
    def recall(cls, info: RunInfo, typed: Self) -> Self:
        """What was stored with the run, if the command line started it, with what was typed now laid over it."""
        try:
            stored = msgspec.json.decode(info.source or "", type=cls)
        except msgspec.DecodeError:
            return typed
        code = typed if typed.graph or typed.agents else stored
        location = typed.graph or typed.agents
        is_module = location and not is_source_file(location)  # Which is looked for in the current folder.
        folder = (typed if is_module else stored).folder
        return cls(folder, code.graph, code.agents, stored.limits | typed.limits, typed.catalog or stored.catalog)

    def as_text(self) -> str:
        return msgspec.json.encode(self).decode()

    def words(self) -> list[str]:
        """As it would be typed after a run's id."""
        words = [self.graph] if self.graph else ["--agents", self.agents] if self.agents else []
        words += ["--catalog", self.catalog] if self.catalog else []
        return words + [word for name, it in self.limits.items() for word in ("--limit", f"{name}={json.dumps(it)}")]

    @property
    def variable(self) -> str | None:
        return split_target(self.graph)[1] if self.graph else None

    def load(self) -> Code:
        """Go to the run's folder if it is still there, and import the code."""
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        location = split_target(self.graph)[0] if self.graph else self.agents
        return Code(location, catalog=self.catalog, for_graph=bool(self.graph))
