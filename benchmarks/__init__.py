"""streamgraph beside its peers: `python -m benchmarks --help`.

A workload is an async function that takes a `Trial`, times its own span and checks its result. A `Case` is a workload
with its arguments, and is measured in a process of its own. A `Figure` is a reading of one case, or the ratio of two,
with its target. A benchmark is a named list of figures.

To add benchmarks, put a module in `workloads/` with a dict `BENCHMARKS` of such lists. To add a peer, put a module in
`peers/` with a function for each of the `jobs` that it can do, and name it in the table in `workloads/headline.py`.
"""

from benchmarks._figures import Case, Figure, Reading
from benchmarks._trial import Skipped, Trial, WrongResult, expect

__all__ = ["Case", "Figure", "Reading", "Skipped", "Trial", "WrongResult", "expect"]
