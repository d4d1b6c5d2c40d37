"""Doing a run again from its log: verifying, forking, predicting, rerunning one attempt, and moving it elsewhere."""

from streamgraph.replay._changes import Changes
from streamgraph.replay._export import export, is_export, restore
from streamgraph.replay._fork import Fork, Prospect
from streamgraph.replay._payloads import payloads_of
from streamgraph.replay._rebuild import RecordsDiffer, kinds_with, rebuild, replay, started_with
from streamgraph.replay._rerun import Rerun, RerunOptions, rerun
from streamgraph.replay._whatif import Forecast, whatif

__all__ = [
    "Changes",
    "Forecast",
    "Fork",
    "Prospect",
    "RecordsDiffer",
    "Rerun",
    "RerunOptions",
    "export",
    "is_export",
    "kinds_with",
    "payloads_of",
    "rebuild",
    "replay",
    "rerun",
    "restore",
    "started_with",
    "whatif",
]
