"""What a supervisor works with: its turn, the meta-stream, a bounded view, and three tools."""

from streamgraph.supervisor._turn import Turn

__all__ = ["Turn"]
