"""Decides which waiting work starts now. It does no I/O, reads no clock and knows no edge."""

from streamgraph.scheduler._lanes import Lane
from streamgraph.scheduler._limits import Limits
from streamgraph.scheduler._scheduler import Scheduler
from streamgraph.scheduler._sharing import Sharing
from streamgraph.scheduler._waits import Wait

__all__ = ["Lane", "Limits", "Scheduler", "Sharing", "Wait"]
