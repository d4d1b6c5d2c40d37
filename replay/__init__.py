"""Replay: the logged inputs through the same kernel, calling no agent."""

from streamgraph.replay._rebuild import kinds_with, rebuild, replay, started_with

__all__ = ["kinds_with", "rebuild", "replay", "started_with"]
