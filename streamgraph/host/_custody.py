"""Which runs this host holds: taking over stored ones, adopting orphans, and reading their inboxes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextvars import Context, copy_context
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from streamgraph.host import _letters
from streamgraph.host._catalog import Catalog
from streamgraph.host._coordinator import Coordinator
from streamgraph.host._engine import Engine, logger
from streamgraph.host._leases import Leases
from streamgraph.kernel import Kernel
from streamgraph.log import Letter, RunInfo, Store
from streamgraph.replay import payloads_of, rebuild
from streamgraph.values import storable
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.errors import (
    PlanRejected,
    ReplayDiverged,
    RunImported,
    RunNotFound,
    RunSuspended,
    StoreDamaged,
    StoreError,
)

if TYPE_CHECKING:
    from streamgraph.host._run import Run

RETRY_SECONDS = 2.0
HESITATION_SECONDS = 0.2
WARM_RECORDS = 2000
WARM_BYTES = 8 << 20


class Custody:
    def __init__(
        self,
        engine: Engine,
        leases: Leases,
        graphs: Mapping[str, Catalog],
        handle: Callable[[RunInfo, Catalog], Run[Any]],
        *,
        executes: bool,
    ) -> None:
        self._engine = engine
        self._leases = leases
        self._executes = executes
        self._graphs = graphs if executes else {}
        self._handle = handle
        # Runs to take over as soon as their coordinator is gone, with the context variables of whoever asked.
        self._awaited: dict[str, tuple[Catalog, Context]] = {}
        self._unfit: set[str] = set()  # Runs that this host has parked, and would only park again.
        self._locks: dict[str, list[Any]] = {}
        self._asked = False
        self.search: asyncio.Task[None] | None = None
        engine.on_lost = self._on_lost
        engine.storage.on_lease_lost = self._on_lease_lost

    @contextlib.asynccontextmanager
    async def exclusively(self, run: str) -> AsyncIterator[None]:
        """One task at a time may try to become a run's coordinator."""
        entry = self._locks.setdefault(run, [asyncio.Lock(), 0])
        entry[1] += 1
        try:
            async with entry[0]:
                yield
        finally:
            entry[1] -= 1
            if not entry[1]:
                del self._locks[run]

    async def take(self, run: str, catalog: Catalog) -> None:
        """Coordinate a stored run: now if nobody does, or else when they are gone."""
        if self._executes:
            await self._to_the_end(self._take, run, catalog)

    async def visit(self, run: str, catalog: Catalog) -> None:
        """Hold a run that nobody coordinates just long enough to apply the controls in its inbox."""
        await self._to_the_end(self._visit, run, catalog)

    async def hand_over(self, until: asyncio.Future[None]) -> None:
        """Let go of the runs that have no work under way, on a host that is being left."""
        for each in list(self._engine.coordinators.values()):
            if not (until.done() or each.busy or each.gone or each.leaving):
                with contextlib.suppress(RunSuspended, StoreError):  # Then it comes free with the host.
                    await each.suspend("its host was left")
                    await self._engine.storage.write(methodcaller("release", each.id, each.epoch))

    async def _to_the_end(self, step: Callable[[str, Catalog], Awaitable[None]], run: str, catalog: Catalog) -> None:
        """A caller that is cancelled halfway must not leave a run claimed by a host that does nothing with it."""

        async def alone() -> None:
            async with self.exclusively(run):
                await step(run, catalog)

        self._engine.require_open()
        task = self._engine.spawn(alone(), copy_context())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Its caller may be gone.
        await asyncio.wait([task])
        if task.cancelled():
            raise RunSuspended(f"this host was left before it had taken run {run!r}")
        task.result()

    async def _take(self, run: str, catalog: Catalog, *, insist: bool = True) -> None:
        engine = self._engine
        if run in engine.coordinators:
            return
        if not (claimed := await self._claim(run, catalog)):
            if insist:
                self._awaited.setdefault(run, (catalog, copy_context()))
                self.look()
            return
        coordinator, info = claimed
        if awaited := self._awaited.pop(run, None):
            coordinator.variables = awaited[1]
        if obstacle := catalog.obstacle_to(coordinator.kernel, engine.scheduler.limits, engine.workspaces):
            await self._park(info, obstacle)
            raise RunSuspended(f"run {run!r} is parked: {obstacle}")
        self._unfit.discard(run)
        letters = await engine.storage.write(lambda store: store.letters())
        engine.require_open()
        coordinator.begin(coordinator.kernel, info, facts.Resumed())
        self._deliver(letters)  # Before anything starts: a stop may have been waiting.
        await self.read_letters()
        await coordinator.flush()

    async def _visit(self, run: str, catalog: Catalog) -> None:
        if run in self._engine.coordinators or not (claimed := await self._claim(run, catalog, visiting=True)):
            return
        coordinator, info = claimed
        coordinator.executes = False
        coordinator.begin(coordinator.kernel, info, facts.Resumed())
        try:
            await self.read_letters()
        finally:
            await coordinator.suspend("it was held only to apply controls", info.parked)
            self.look()  # A search meanwhile would not have seen it as an orphan.

    def reconsider_parked(self) -> None:
        self._unfit.clear()
        self.look()

    async def read_letters(self) -> None:
        self._deliver(await self._engine.storage.write(lambda store: store.letters()))

    def _deliver(self, letters: list[Letter]) -> None:
        coordinators = self._engine.coordinators
        for letter in letters:
            coordinator = coordinators.get(letter.run)
            if coordinator and not coordinator.leaving and letter.id not in coordinator.letters:
                coordinator.letters[letter.id] = False
                coordinator.apply(_letters.opened(letter.body, coordinator.blobs))

    def look(self) -> None:
        """See soon whether there is a run to take over."""
        self._asked = True
        if not self.search and self._engine.granting and (self._graphs or self._awaited):
            self.search = self._engine.spawn(self._search())

    async def _search(self) -> None:
        try:
            while self._asked:
                self._asked = False
                try:
                    await self._adopt()
                except StoreError as error:
                    logger.warning("runs could not be adopted: %s", error)
                    self._asked = True
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self.search = None

    async def _adopt(self) -> None:
        engine, awaited = self._engine, dict(self._awaited)

        def survey(store: Store) -> tuple[list[RunInfo], list[RunInfo | None]]:
            return store.orphans(self._graphs) if self._graphs else [], [_info(store, run) for run in awaited]

        orphans, infos = await engine.storage.read(survey)
        free = {info.id: self._graphs[info.graph] for info in orphans if not (info.parked and self._gave_up(info.id))}
        for (run, (catalog, _)), info in zip(awaited.items(), infos, strict=True):
            if info is None or info.ended is not None:
                self._awaited.pop(run, None)
            elif info.coordinator in (None, engine.storage.host):
                free[run] = catalog
        if free and self._leases.crowded and (load := len(engine.coordinators) + engine.scheduler.stock.store.held):
            # The least busy host gets to the first orphan first. From then on, each takes runs as fast as it can.
            await asyncio.sleep(HESITATION_SECONDS * load / (load + 8))
        for run, catalog in free.items():
            try:
                await self._to_the_end(partial(self._take, insist=False), run, catalog)
            except (RunSuspended, RunNotFound) as error:
                logger.warning("%s", error)

    def _gave_up(self, run: str) -> bool:
        return run in self._unfit or run in self._engine.troubles

    async def _claim(self, run: str, catalog: Catalog, *, visiting: bool = False) -> tuple[Coordinator, RunInfo] | None:
        engine = self._engine

        def claim(store: Store) -> RunInfo | None:
            info = store.info(run)
            if info.imported:
                raise RunImported(run)
            epoch = store.claim(run)
            info.epoch = epoch or 0
            return info if epoch else None

        engine.require_open()
        if not (info := await engine.storage.write(claim)):
            return None
        coordinator = Coordinator(engine, self._handle(info, catalog), info, catalog)
        try:
            coordinator.kernel = await engine.threads.call(engine.storage.read_apart, partial(_rebuilt, coordinator))
        except (ReplayDiverged, PlanRejected, StoreDamaged) as error:
            if visiting:
                await engine.storage.write(lambda store: store.release(run, info.epoch, info.parked))
                raise RunSuspended(f"the control waits for the run's next coordinator, since {error}") from error
            await self._park(info, str(error))
            raise RunSuspended(f"run {run!r} is parked: {error}") from error
        except BaseException:
            if engine.granting:
                engine.storage.submit(lambda store: store.release(run, info.epoch, info.parked), lambda *_: None)
            raise
        engine.require_open()
        return coordinator, info

    async def _park(self, info: RunInfo, why: str) -> None:
        self._unfit.add(info.id)
        self._awaited.pop(info.id, None)
        await self._engine.storage.write(lambda store: store.release(info.id, info.epoch, storable(why)))
        self._engine.announce(info.id)

    def _on_lost(self, coordinator: Coordinator) -> None:
        """A commit failed or was refused. The run goes on from its log, if it has one."""
        if coordinator.position and self._executes:
            self._awaited[coordinator.id] = (coordinator.catalog, coordinator.variables)
            self._engine.loop.call_later(RETRY_SECONDS, self.look)

    def _on_lease_lost(self) -> None:
        self._leases.forfeit()
        for coordinator in list(self._engine.coordinators.values()):
            coordinator.drop(None)
            self._on_lost(coordinator)


def _rebuilt(coordinator: Coordinator, store: Store) -> Kernel:
    kernel = rebuild(store, coordinator.id, coordinator.catalog.kinds, coordinator.verdicts)
    if store.remote:
        _warm(store, coordinator.id, kernel.position, coordinator.engine.storage.remember)
    return kernel


def _warm(store: Store, run: str, position: int, remember: Callable[[dict[bytes, bytes]], None]) -> None:
    """The kernel cannot wait for a payload, so bring a run's latest ones to memory before it goes on."""
    room, known = WARM_BYTES, set[bytes]()
    for frame in reversed(list(store.frames(run, max(0, position - WARM_RECORDS)))):
        for digest, content in payloads_of(frame.inputs, store.blob, known):
            remember({digest: content})
            if (room := room - len(content)) < 0:
                return


def _info(store: Store, run: str) -> RunInfo | None:
    try:
        return store.info(run)
    except RunNotFound:
        return None
