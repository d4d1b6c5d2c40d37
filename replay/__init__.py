"""Replay: the logged inputs through the same kernel, calling no agent."""

from streamgraph.replay._fork import Changes, Fork, Prospect
from streamgraph.replay._payloads import payloads_of
from streamgraph.replay._rebuild import kinds_with, rebuild, replay, started_with

__all__ = ["Changes", "Fork", "Prospect", "kinds_with", "payloads_of", "rebuild", "replay", "started_with"]
