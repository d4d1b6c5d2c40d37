"""The pytest plugin. It imports nothing of the engine until a test asks for its fixture."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest


@pytest.fixture
def run_graph(tmp_path: Path) -> Callable[..., Any]:
    """`streamgraph.testing.run_graph`, with its store kept as `runs.db` in the test's `tmp_path`."""
    from streamgraph.testing import run_graph

    return partial(run_graph, db=tmp_path / "runs.db")
