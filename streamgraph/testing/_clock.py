"""An event loop whose clock jumps to the next timer whenever nothing else can happen.

A real host runs on it, with its real store: time stands still during a commit, and an hour's sleep takes none.
"""

import asyncio
import functools
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from streamgraph.runtimes import Threads

P = ParamSpec("P")
T = TypeVar("T")

EPOCH = 1_000_000_000.0
PATIENCE_SECONDS = 0.25  # For a plain function, which may itself be waiting for virtual time to pass.


class _Selector(selectors.DefaultSelector):
    loop: "VirtualLoop"

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not timeout:
            return super().select(timeout)
        busy = {pool.name for pool in list(Threads.pools) if pool.loop is self.loop and pool.busy}
        events = super().select(None if busy - {"agent"} else PATIENCE_SECONDS if busy else 0)
        if not events and not busy - {"agent"}:
            self.loop.elapsed += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.elapsed = 0.0
        selector = _Selector()
        selector.loop = self
        super().__init__(selector)

    def time(self) -> float:
        return self.elapsed

    def wall_time(self) -> float:
        """A host on this loop takes its time from here."""
        return EPOCH + self.elapsed


def virtual_time(test: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Turn an async function into a plain one that runs it on a new `VirtualLoop`."""

    @functools.wraps(test)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(test(*arguments, **keywords))

    return run
