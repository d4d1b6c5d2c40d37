"""A catalog file: the agents, pools and workspaces that let a plan run with no Python."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamgraph.runtimes import Agent

if TYPE_CHECKING:
    from pydantic_ai.models import Model

__all__ = ["Catalog", "load_catalog"]


@dataclass(frozen=True)
class Catalog:
    """`agents`, `limits` and `workspaces` are the host's arguments of those names."""

    agents: Mapping[str, Agent[..., Any]] = field(default_factory=dict)
    limits: Mapping[str, object] = field(default_factory=dict)
    workspaces: Mapping[str, Path] = field(default_factory=dict)
    planner: "Model | None" = None
    supervisor: "Model | None" = None
    classifier: "Model | None" = None


def load_catalog(path: str | os.PathLike[str]) -> Catalog:
    """Read a catalog: as JSON if the name ends in `.json`, and otherwise as YAML."""
    raise NotImplementedError
