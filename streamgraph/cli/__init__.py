"""The command line. Each command has a module, and imports what it needs only when it runs, so `--help` is quick."""

from streamgraph.cli._main import main

__all__ = ["main"]
