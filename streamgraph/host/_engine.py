"""The commit cycle that all of a host's runs share.

Facts reach their kernels at once, and what follows piles up. A cycle then hands out permits, so that a result and the
start that it allows share a commit, writes everything from every run in one transaction, and only after the sync lets
each run act. There is one commit in flight at a time, and the next one gathers while it syncs.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from contextvars import Context, copy_context
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamgraph.host._storage import Storage
from streamgraph.log import Append
from streamgraph.runtimes import Threads
from streamgraph.scheduler import Limits, Scheduler
from streamgraph.vocabulary.errors import RunSuspended, StoreAway, StoreError
from streamgraph.vocabulary.outcomes import Delta
from streamgraph.workspaces import Copies

if TYPE_CHECKING:
    from streamgraph.host._coordinator import Coordinator
    from streamgraph.host._permits import Seat

logger = logging.getLogger("streamgraph")

QUICK_SECONDS = 0.001
RETRY_SECONDS = (0.05, 0.25, 1.0)  # Nothing has been acted on, so a failed commit can simply be made again.


class Engine:
    def __init__(
        self,
        storage: Storage,
        limits: Limits,
        *,
        deps: Any,
        workspaces: Mapping[str, Path],
        cancel_grace: float,
        tool_records: str,
        clock: Callable[[], float] | None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.storage = storage
        self.scheduler = Scheduler(limits)
        self.threads = Threads("agent")
        self.bulk = asyncio.Lock()  # Large values take turns, since many busy threads would keep the GIL from the loop.
        self.deps = deps
        self.workspaces = workspaces
        self.copies = Copies()
        self.cancel_grace = cancel_grace
        self.tool_records = tool_records
        self.watchers: dict[str, set[Callable[[Delta], None]]] = {}  # Of each run's deltas.
        self.granting = True
        self.executing = 0
        self.freed: dict[Seat, int] = {}  # Permits go back together, since only the next cycle can use them.
        self.coordinators: dict[str, Coordinator] = {}
        self.troubles: dict[str, str] = {}  # Why this host let go of a run that has not ended.
        self.tasks: set[asyncio.Task[Any]] = set()
        self.after_cycle: Callable[[float], None] = lambda now: None
        self.on_lost: Callable[[Coordinator], None] = lambda coordinator: None
        self._clock: Callable[[], float] = clock or getattr(self.loop, "wall_time", time.time)
        self._skew = self._clock() - self.loop.time()
        self._variables = copy_context()
        # Only something that cancels every task, as `asyncio.run` does on its way out, ever cancels this one.
        self._canary = self.spawn(_wait_for_ever())
        self._stirred: dict[Coordinator, None] = {}
        self._commit_began = self._commit_ended = 0.0
        self._due = False  # A cycle is wanted.
        self._busy = False  # One is scheduled or committing.
        self._alarm: asyncio.TimerHandle | None = None
        self._news: dict[tuple[str, bool], set[asyncio.Future[None]]] = {}

    @property
    def loop_is_ending(self) -> bool:
        return bool(self._canary.cancelling())

    def require_open(self) -> None:
        if not self.granting:
            raise RunSuspended("this host is being left, so it takes on no run")

    def now(self) -> float:
        """Wall time that never goes back: it follows the wall clock forwards, and otherwise runs on by itself."""
        steady = self.loop.time()
        if (ahead := self._clock() - steady) > self._skew:
            self._skew = ahead
        return steady + self._skew

    def stir(self, coordinator: Coordinator | None = None) -> None:
        if coordinator:
            self._stirred[coordinator] = None
        self._due = True
        if not self._busy:
            self._busy = True
            self.loop.call_soon(self._cycle)

    def spawn(self, coroutine: Coroutine[Any, Any, None], variables: Context | None = None) -> asyncio.Task[None]:
        """Run housekeeping that ends with the host."""
        task = self.loop.create_task(coroutine, context=(variables or self._variables).copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def listen(self, run: str, *, every_commit: bool = True) -> asyncio.Future[None]:
        """A future for the next time that a run may have changed. Cancel it if it is not awaited."""
        future = asyncio.get_running_loop().create_future()  # A handle can outlive its host's loop.
        self._news.setdefault((run, every_commit), set()).add(future)
        future.add_done_callback(partial(self._stop_listening, (run, every_commit)))
        return future

    def announce(self, run: str, *, routine: bool = False) -> None:
        for every_commit in (True,) if routine else (True, False):
            for future in self._news.pop((run, every_commit), ()):
                if not future.done():
                    future.set_result(None)

    def awaited_remotely(self) -> set[str]:
        return {run for run, _ in self._news if run not in self.coordinators}

    def announce_remote(self) -> None:
        for run in self.awaited_remotely():
            self.announce(run)

    def _stop_listening(self, topic: tuple[str, bool], future: asyncio.Future[None]) -> None:
        if (listeners := self._news.get(topic)) is not None:
            listeners.discard(future)
            if not listeners:
                del self._news[topic]

    def _cycle(self) -> None:
        try:
            self._gather_and_commit()
        except Exception as fault:  # A fault of the engine's own. Its runs are safe in the log, and nobody must hang.
            for coordinator in list(self.coordinators.values()):
                coordinator.give_up(fault)
            self._busy = False

    def _gather_and_commit(self) -> None:
        now = self.now()
        self._hand_out_permits(now)
        stirred, self._stirred, self._due = self._stirred, {}, False
        batch = [(coordinator, append) for coordinator in stirred if (append := coordinator.seal())]
        self.after_cycle(now)
        if batch:
            self._commit(batch, 0)
        else:
            self._rest()

    def _hand_out_permits(self, now: float) -> None:
        scheduler = self.scheduler
        for seat, count in self.freed.items():
            scheduler.release(seat.lane, count)
            seat.coordinator.permits.vacate(seat)
        self.freed.clear()
        for coordinator in self._stirred:
            try:
                coordinator.permits.ask(now)
            except Exception as error:  # One run's fault must not stop the cycle that all runs share.
                coordinator.give_up(error)
        while self.granting and (grants := scheduler.grant(now)):
            for lane, count in grants:
                lane.tag.use(count, now)
        if self.granting:
            for lane, wait in scheduler.waits(now):
                lane.tag.report(wait)
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        if self.granting and (wake := scheduler.next_wake()) is not None:
            self._alarm = self.loop.call_later(max(wake - now, 1e-4), self.stir)

    def _commit(self, batch: list[tuple[Coordinator, Append]], tries: int) -> None:
        appends = [append for _, append in batch]
        done, began = partial(self._committed, batch, tries), time.perf_counter()
        # In a run of instant steps, the hop to the writing thread and back costs as much as the sync. The loop makes
        # the sync itself only then: with no agent running, and only for as long as the disk answers at once.
        hurried = began - self._commit_ended < QUICK_SECONDS and self._commit_ended - self._commit_began < QUICK_SECONDS
        self._commit_began = began
        if hurried and not self.executing and len(appends) == 1 and not appends[0].blobs:
            try:
                refused = self.storage.commit_at_once(appends)
            except Exception as error:
                return done(set(), error)
            if refused is not None:
                return done(refused, None)
        return self.storage.commit(appends, done)

    def _committed(
        self, batch: list[tuple[Coordinator, Append]], tries: int, refused: set[str], error: BaseException | None
    ) -> None:
        self._commit_ended = time.perf_counter()
        if isinstance(error, StoreError) and not isinstance(error, StoreAway) and tries < len(RETRY_SECONDS):
            self.loop.call_later(RETRY_SECONDS[tries], self._commit, batch, tries + 1)
            return
        for coordinator, append in batch:
            if error:
                coordinator.drop(f"its records could not be stored: {error}", error)
                self.on_lost(coordinator)
            elif append.run in refused:
                coordinator.drop(None)
                self.on_lost(coordinator)
            else:
                try:
                    coordinator.committed(append)
                except Exception as fault:
                    coordinator.give_up(fault)
        self._rest()

    def _rest(self) -> None:
        self._busy = False
        if self._due and not self.storage.closed:
            self.stir()


async def _wait_for_ever() -> None:
    await asyncio.Event().wait()
