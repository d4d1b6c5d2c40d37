"""The pure kernel: facts in, records and commands out. It knows no kind, scheduler, store, clock or I/O."""

from streamgraph.kernel._advice import unread as unread_advice
from streamgraph.kernel._commands import Command, Continue, Interrupt, Launch, Wake
from streamgraph.kernel._invariants import check_invariants
from streamgraph.kernel._kernel import Kernel, Step
from streamgraph.kernel._lifecycle import TRANSITIONS, Attempt
from streamgraph.kernel._node import Node
from streamgraph.kernel._verdicts import Verdicts

__all__ = [
    "TRANSITIONS",
    "Attempt",
    "Command",
    "Continue",
    "Interrupt",
    "Kernel",
    "Launch",
    "Node",
    "Step",
    "Verdicts",
    "Wake",
    "check_invariants",
    "unread_advice",
]
