"""What a supervisor works with: its turn, the meta-stream, a bounded view, and three tools.

All of it is built on what any handle on a run offers, so it works the same in a turn and from another process.
"""

from streamgraph.supervisor._console import Console
from streamgraph.supervisor._reader import Reader, Steerable
from streamgraph.supervisor._signals import Digest, Signal
from streamgraph.supervisor._tools import Tool, tools_for
from streamgraph.supervisor._turn import Seat, Turn
from streamgraph.supervisor._updates import DEFINITION, meant

__all__ = [
    "DEFINITION",
    "Console",
    "Digest",
    "Reader",
    "Seat",
    "Signal",
    "Steerable",
    "Tool",
    "Turn",
    "meant",
    "tools_for",
]
