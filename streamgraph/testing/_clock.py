"""An event loop whose clock jumps to the next timer whenever nothing else can happen.

A real host runs on it, with its real store: time stands still during a commit, and an hour's sleep takes none.
"""

import asyncio
import functools
import math
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from streamgraph.runtimes import Threads

P = ParamSpec("P")
T = TypeVar("T")

EPOCH = 1_000_000_000.0
STEP_SECONDS = 0.25  # Real work that is quicker than this takes no virtual time.
PATIENCE_SECONDS = 2.0  # For a plain function, which may itself be waiting for virtual time to pass.


class _Selector(selectors.DefaultSelector):
    loop: "VirtualLoop"
    waited = 0.0  # For plain functions, with nothing else happening.

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not timeout:
            return super().select(timeout)
        loop = self.loop
        busy = {pool.name for pool in list(Threads.pools) if pool.loop is loop and pool.busy}
        if busy - {"agent"}:
            return super().select(None)
        outside = loop.works_outside()
        if events := super().select(STEP_SECONDS if busy or outside else 0):
            self.waited = 0.0
        else:
            self.waited = self.waited + STEP_SECONDS if busy else 0.0
            loop.advance(min(timeout, STEP_SECONDS) if outside or 0 < self.waited <= PATIENCE_SECONDS else timeout)
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.elapsed = 0.0
        self._calls: set[asyncio.Future[Any]] = set()
        self._children: list[asyncio.SubprocessTransport] = []
        selector = _Selector()
        selector.loop = self
        super().__init__(selector)

    def advance(self, seconds: float) -> None:
        self.elapsed += seconds
        # A timer is due within this of now. After 194 days a nanosecond is lost in rounding, and none ever would be.
        self._clock_resolution = max(1e-9, math.ulp(self.elapsed))

    def works_outside(self) -> bool:
        """Whether an executor's thread or a child process is at work, which takes real time."""
        self._children = [child for child in self._children if child.get_returncode() is None]
        return bool(self._calls or self._children)

    def run_in_executor(self, *arguments: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        self._calls.add(call := super().run_in_executor(*arguments))
        call.add_done_callback(self._calls.discard)
        return call

    async def subprocess_exec(self, *arguments: Any, **options: Any) -> Any:
        return self._noted(await super().subprocess_exec(*arguments, **options))

    async def subprocess_shell(self, *arguments: Any, **options: Any) -> Any:
        return self._noted(await super().subprocess_shell(*arguments, **options))

    def _noted(self, started: tuple[asyncio.SubprocessTransport, Any]) -> Any:
        self._children.append(started[0])
        return started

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
