"""Blocking calls from an event loop.

The standard executor will not do for agents: it joins its threads at exit, so abandoned work would keep the process
alive. These are daemons, started as needed, since permits already bound how many are busy.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

T = TypeVar("T")

Done = Callable[[Any, BaseException | None], None]


class Threads:
    pools: ClassVar[WeakSet["Threads"]] = WeakSet()  # So that a virtual clock can stand still while any is busy.

    def __init__(self, name: str, *, limit: int | None = None) -> None:
        """With a `limit` of 1, calls run one at a time and in order."""
        self.loop = asyncio.get_running_loop()
        self.busy = 0
        self.name = name
        self._limit = limit
        self._started = 0
        self._closed = False
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Done] | None] = SimpleQueue()
        self.pools.add(self)

    def submit(self, job: Callable[[], Any], done: Done) -> None:
        """Run `job` on a thread, then `done` on the loop with its result or its exception."""
        if self.busy >= self._started and self._started != self._limit:
            threading.Thread(target=self._serve, name=f"streamgraph-{self.name}", daemon=True).start()
            self._started += 1
        self.busy += 1
        self._jobs.put((job, done))
        if self._closed:  # Work that outlives its host still gets a thread, but must not leave it behind.
            self.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        future = self.loop.create_future()
        self.submit(partial(function, *arguments), partial(_resolve, future))
        return future

    def close(self) -> None:
        """Let each thread end once it has nothing to do."""
        self._closed = True
        for _ in range(self._started):
            self._jobs.put(None)
        self._started = 0

    def _serve(self) -> None:
        while entry := self._jobs.get():
            self._run(*entry)
            del entry

    def _run(self, job: Callable[[], Any], done: Done) -> None:
        result = error = None
        try:
            result = job()
        except BaseException as raised:
            error = raised
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self.loop.call_soon_threadsafe(self._finish, done, result, error)

    def _finish(self, done: Done, result: Any, error: BaseException | None) -> None:
        self.busy -= 1
        done(result, error)


def _resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:  # A future cannot carry StopIteration.
        future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
