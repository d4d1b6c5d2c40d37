"""The entrance: open a store, start and find runs, and leave without ending any."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, Unpack, get_args
from weakref import WeakValueDictionary

from msgspec.structs import replace
from pydantic import ValidationError

from streamgraph.admission import parse_plan, violations_of
from streamgraph.builder import Graph
from streamgraph.contract import Kind
from streamgraph.host._catalog import Catalog, grants_for
from streamgraph.host._coordinator import Coordinator
from streamgraph.host._custody import Custody
from streamgraph.host._engine import Engine, logger
from streamgraph.host._forking import ForkOptions, changes_of
from streamgraph.host._leases import Leases
from streamgraph.host._program import Program, check_same_start
from streamgraph.host._run import Run
from streamgraph.host._storage import Storage
from streamgraph.kernel import Kernel
from streamgraph.log import RunInfo, Store, full_address
from streamgraph.replay import Fork, Prospect
from streamgraph.runtimes import AgentLike
from streamgraph.scheduler import Limits
from streamgraph.values import storable
from streamgraph.vocabulary.controls import Stop
from streamgraph.vocabulary.errors import (
    BadLimit,
    BadValue,
    PlanRejected,
    RunImported,
    RunNotFound,
    RunSuspended,
    StoreError,
    StreamgraphError,
)
from streamgraph.vocabulary.facts import Started
from streamgraph.vocabulary.outcomes import RunStatus
from streamgraph.vocabulary.plans import Budget, Plan

Source = Graph[Any] | Plan | Mapping[str, Any]

STATUSES = ("running", "closing", *get_args(RunStatus), "imported")
MAX_NAME = 500
MAX_PROGRAMS = 32
LARGE_PLAN = 2000  # Operators, from which admission leaves the event loop.
ADOPTION_WAIT_SECONDS = 2.0
CLEANUP_SECONDS = 1.0
HAND_OVER_SECONDS = 0.1


class Host:
    """Coordinates runs on one store, inside `async with`. Leaving it suspends them; only a stop control ends one."""

    def __init__(
        self,
        db: str | os.PathLike[str] = "streamgraph.db",
        *,
        limits: Mapping[str, object] | None = None,
        agents: Mapping[str, AgentLike] | None = None,
        graphs: Iterable[Source] = (),
        execute: bool = True,
        deps: Any = None,
        kinds: Iterable[type[Kind]] = (),
        workspaces: Mapping[str, str | os.PathLike[str]] | None = None,
        cancel_grace: float = 30.0,
        shutdown_grace: float = 10.0,
        tool_records: Literal["full", "names", "none"] = "full",
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`db` is a SQLite path or a `postgresql://` URL. `deps` reaches agents as `ctx.deps` and is never stored.

        `graphs` are those whose orphaned runs it adopts. Without `execute`, it adopts none and leaves those that it
        starts to other hosts; it can still watch and control them.
        """
        for name, grace in (("cancel_grace", cancel_grace), ("shutdown_grace", shutdown_grace)):
            if type(grace) not in (int, float) or not 0 <= grace < float("inf"):
                raise BadLimit(f"{name} must be a finite number of seconds, zero or more, but is {grace!r}")
        if str(db) in ("", ":memory:"):
            raise StoreError(
                f"a store is a file, which {db!r} is not; for one that is thrown away, use a temporary path"
            )
        if not isinstance(agents, Mapping | None):
            raise BadValue(f"agents must map names to functions, but is {agents!r:.80}")
        self._db = full_address(db)  # The working directory may change later.
        self._executes = execute
        self._limits = Limits.parse({} if limits is None else limits)
        self._catalog = Catalog(agents or {}, kinds)
        self._graphs: dict[str, Catalog] = {}
        for graph in graphs:  # Old and new versions may share a name. Their agents are pooled, and the later wins.
            known = self._graphs.get(name := self._plan_of(graph).name, self._catalog)
            self._graphs[name] = known.with_graph(graph) if isinstance(graph, Graph) else known
        self._workspaces = {name: Path(path).resolve() for name, path in (workspaces or {}).items()}
        self._settings = {"deps": deps, "workspaces": self._workspaces, "cancel_grace": cancel_grace, "clock": clock}
        if tool_records not in ("full", "names", "none"):
            raise BadValue(f"tool_records must be 'full', 'names' or 'none', but is {tool_records!r}")
        self._settings["tool_records"] = tool_records
        self._shutdown_grace = shutdown_grace
        self._programs: OrderedDict[tuple[object, ...], tuple[object, Program]] = OrderedDict()
        self._handles: WeakValueDictionary[tuple[str, float], Run[Any]] = WeakValueDictionary()
        self._entered: Engine | None = None

    @property
    def db(self) -> str:
        """The store's address. A URL is as it was given, so show only `streamgraph.log.public_address` of it."""
        return self._db

    async def __aenter__(self) -> Self:
        if self._entered:
            raise StreamgraphError("this host is already open")
        storage = Storage(self._db)
        engine = Engine(storage, self._limits, **self._settings)
        self._handles.clear()
        try:
            await storage.open(self._on_change)
            self._leases = Leases(engine, executes=self._executes)
            self._custody = Custody(engine, self._leases, self._graphs, self._handle, executes=self._executes)
            engine.after_cycle = self._leases.check
            self._entered = engine
            await self._leases.exchange()
            await self._sweep(engine)
            self._custody.look()
            if self._custody.search:  # With very many orphans, the rest are adopted in the background.
                await asyncio.wait([self._custody.search], timeout=ADOPTION_WAIT_SECONDS)
        except BaseException:
            await self._shut(engine)
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        engine = self._engine
        engine.granting = False
        engine.storage.give_up_in(self._shutdown_grace + CLEANUP_SECONDS)
        try:
            if self._custody.search:
                self._custody.search.cancel()
            await self._let_work_finish(engine)
            await self._suspend_all(engine)
        finally:
            await self._shut(engine)

    async def start(
        self,
        plan: Source,
        input: object = None,
        *,
        id: str | None = None,
        budget: Budget | Mapping[str, Any] | None = None,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        context: Mapping[str, object] | None = None,
        author: Literal["user", "model"] = "user",
        source: str | None = None,
    ) -> Run[Any]:
        """Start a run, and return once it is on disk. Raises `PlanRejected`, and then stores nothing.

        A known `id` with the same plan and input resumes that run, attaches to it, or gives its old outcome. `context`
        holds what the plan may grant to workers by name. A plan with `author="model"` is held to tighter rules.
        """
        engine = self._engine
        nonce = os.urandom(16).hex()
        chosen, id = id is not None, nonce[:12] if id is None else id
        _check_name("a run's id", id)
        if author not in ("user", "model"):
            raise BadValue(f"a plan's author is 'user' or 'model', not {author!r:.80}")
        _check_details(owner, labels, context, source)
        program = await self._program(plan, budget, tuple(context or ()), author)
        blobs: dict[bytes, bytes] = {}
        started = program.started(input, context or {}, nonce, blobs)
        info = RunInfo(
            id=id, graph=program.plan.name, owner=owner, labels=dict(labels or {}), created=engine.now(), source=source
        )
        async with self._custody.exclusively(id):
            while True:
                await engine.storage.assured()  # Or runs whose callers have given up would pile up in an outage.
                host = engine.storage.host
                if run := await self._create(program, info, started, blobs, id_is_chosen=chosen):
                    return run
                try:
                    await engine.storage.read(lambda store: check_same_start(store, info, started, blobs.__getitem__))
                    break
                except RunNotFound:
                    if host == engine.storage.host:  # Otherwise it was refused only because the lease was lost.
                        raise
        await self._custody.take(id, program.catalog)
        return self._handle(await self._info(id), program.catalog)

    async def resume(self, id: str, graph: Graph[Any] | None = None) -> Run[Any]:
        """Go on with a stored run, on its stored plan with today's code. Raises `RunSuspended` if some is missing."""
        info = await self._info(id)
        catalog = self._catalog_for(graph) if graph else self._graphs.get(info.graph, self._catalog)
        await self._custody.take(id, catalog)
        return self._handle(info, catalog)

    async def fork(self, parent: str, *, id: str | None = None, **changes: Unpack[ForkOptions]) -> Run[Any]:
        """Start a new run from a point in another's history, reusing every result that the changes leave alone."""
        id = os.urandom(6).hex() if id is None else id
        _check_name("a run's id", id)
        fork, catalog = await self._prepare_fork(parent, changes)
        await self._engine.storage.write(lambda store: fork.store(store, id))
        await self._custody.take(id, catalog)
        return self._handle(await self._info(id), catalog)

    async def preview_fork(self, parent: str, **changes: Unpack[ForkOptions]) -> list[Prospect]:
        """What `fork` would run, with nothing stored."""
        fork, _ = await self._prepare_fork(parent, changes)
        return fork.prospects()

    async def get(self, id: str) -> Run[Any]:
        """A handle on a run, whoever coordinates it. Raises `RunNotFound`."""
        info = await self._info(id)
        return self._handles.get((id, info.created)) or self._handle(info, self._graphs.get(info.graph, self._catalog))

    async def runs(
        self,
        *,
        status: str | None = None,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        archived: bool | None = False,
        limit: int | None = None,
    ) -> list[RunInfo]:
        """The store's runs that match every filter that is not None, newest first."""
        _check_details(owner, labels, None, None)
        if status not in (None, *STATUSES):
            raise BadValue(f"a run's status is one of {', '.join(STATUSES)}, not {status!r:.80}")
        filters: dict[str, Any] = {"status": status, "owner": owner, "labels": labels, "archived": archived}
        return await self._engine.storage.read(lambda store: store.runs(**filters, limit=limit))

    def set_limits(self, changes: Mapping[str, object]) -> None:
        """Change some limits from now on. Running work keeps what it holds."""
        engine = self._engine
        engine.scheduler.set_limits(changes)
        self._limits = engine.scheduler.limits
        self._programs.clear()
        self._custody.reconsider_parked()
        engine.stir()

    async def stop_all(self, owner: str, reason: str = "") -> list[str]:
        """Stop each of an owner's runs that has not ended, and give their ids."""
        _check_name("an owner", owner)
        ids = [info.id for info in await self.runs(owner=owner, status="running", archived=None)]
        runs = [await self.get(id) for id in ids]
        receipts = await asyncio.gather(*(run.control(Stop(reason=reason)) for run in runs))
        return [id for id, receipt in zip(ids, receipts, strict=True) if receipt.applied]

    async def archive_all(self, owner: str, reason: str = "") -> list[str]:
        """Stop an owner's runs and hide them all from listings. They can still be read by id."""
        await self.stop_all(owner, reason)
        ids = [info.id for info in await self.runs(owner=owner)]
        await self._engine.storage.write(lambda store: store.archive(ids))
        return ids

    async def delete(self, ids: Iterable[str]) -> None:
        """Erase ended runs for good, with the payloads that no other run has. If one has not ended, none is erased."""
        ids = [ids] if isinstance(ids, str) else list(ids)
        await self._engine.storage.write(lambda store: store.delete(ids))
        self._engine.storage.forget()
        for key in [key for key in self._handles if key[0] in ids]:
            self._handles.pop(key, None)

    @property
    def _engine(self) -> Engine:
        if not self._entered:
            raise StreamgraphError("this host is not open; use it inside `async with`")
        return self._entered

    async def _create(
        self, program: Program, info: RunInfo, started: Started, blobs: dict[bytes, bytes], *, id_is_chosen: bool
    ) -> Run[Any] | None:
        """Creating a run is also how to find out that it exists, which spares every new run a read."""
        engine, id = self._engine, info.id
        if earlier := engine.coordinators.get(id):  # Its first commit may still be on its way.
            with contextlib.suppress(RunSuspended):
                await earlier.flush()
        engine.require_open()
        if id in engine.coordinators:
            return None
        run: Run[Any] = Run(engine, self._custody, id, program.catalog, program.annotations)
        coordinator = Coordinator(engine, run, info, program.catalog)
        coordinator.blobs.update(blobs)
        coordinator.tentative = id_is_chosen and any(pool.rpm or pool.tpm for pool in self._limits.named.values())
        coordinator.executes = self._executes
        coordinator.begin(Kernel(program.topology, coordinator.verdicts), info, started)
        try:
            if self._executes:
                await coordinator.flush()
            else:  # Even if the caller is cancelled, or nobody could ever take the run.
                await asyncio.shield(engine.spawn(coordinator.suspend("it waits for a worker")))
        except RunSuspended as refusal:
            if trouble := engine.troubles.pop(id, None):
                cause = refusal.__cause__
                kind = StoreError if isinstance(cause, StoreError) else StreamgraphError
                raise kind(f"run {id!r} was not started: {trouble}") from cause
            return None
        self._handles[id, info.created] = run
        return run

    async def _prepare_fork(self, parent: str, options: ForkOptions) -> tuple[Fork, Catalog]:
        engine, graph = self._engine, options.get("graph")
        if (info := await self._info(parent)).imported:
            raise RunImported(parent)
        catalog = self._catalog_for(graph) if graph else self._graphs.get(info.graph, self._catalog)
        grants = grants_for(catalog.agents, self._limits, self._workspaces)
        changes, now = changes_of(options, self._plan_of(graph) if graph else None), engine.now()

        def prepare(store: Store) -> Fork:
            fork = Fork(store, parent, options.get("at"), catalog.kinds, grants, now)
            fork.change(changes)
            return fork

        return await engine.threads.call(engine.storage.read_apart, prepare), catalog

    async def _info(self, id: str) -> RunInfo:
        _check_name("a run's id", id)
        return await self._engine.storage.read(lambda store: store.info(id))

    def _handle(self, info: RunInfo, catalog: Catalog) -> Run[Any]:
        run = self._handles.get(key := (info.id, info.created))  # An id can be used again once its run is deleted.
        if run is None or run._catalog is not catalog:
            self._handles[key] = run = Run(self._engine, self._custody, info.id, catalog)
        return run

    def _catalog_for(self, source: Source) -> Catalog:
        return self._catalog.with_graph(source) if isinstance(source, Graph) else self._catalog

    @staticmethod
    def _plan_of(source: Source) -> Plan:
        return source.plan() if isinstance(source, Graph) else parse_plan(source)

    async def _program(
        self, source: Source, budget: Budget | Mapping[str, Any] | None, context: tuple[str, ...], author: Any
    ) -> Program:
        plan = self._plan_of(source)
        try:
            terms = None if budget is None else Budget.model_validate(budget).as_data()
        except ValidationError as error:
            raise PlanRejected([replace(each, path=f"budget.{each.path}") for each in violations_of(error)]) from None
        identity = id(plan) if isinstance(source, Graph | Plan) else plan.model_dump_json()
        key = (identity, isinstance(source, Graph), repr(terms), context, author)
        if key not in self._programs:

            def prepare() -> Program:
                catalog = self._catalog_for(source)
                grants = grants_for(catalog.agents, self._limits, self._workspaces)
                return Program(plan, catalog, replace(grants, context=context, budget=terms, author=author))

            program = prepare() if len(plan.operators) < LARGE_PLAN else await self._engine.threads.call(prepare)
            self._programs[key] = (plan, program)
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)
        return self._programs[key][1]

    async def _sweep(self, engine: Engine) -> None:
        if self._workspaces:
            await engine.threads.call(engine.copies.sweep, list(self._workspaces.values()))

    def _on_change(self, departure: bool) -> None:
        """Another process has written to the store, or has come or gone."""
        if engine := self._entered:
            if departure:
                engine.spawn(self._sweep(engine))
            engine.announce_remote()
            self._leases.refresh()
            self._custody.look()
            if engine.coordinators:
                engine.spawn(self._read_letters())

    async def _read_letters(self) -> None:
        try:
            await self._custody.read_letters()
        except StoreError as error:
            logger.warning("the store's inbox could not be read: %s", error)

    async def _let_work_finish(self, engine: Engine) -> None:
        """Runs that have no work under way need not wait for the others, if another host could go on with them."""
        over = engine.spawn(asyncio.sleep(self._shutdown_grace))
        while not over.done():
            busy = [each for each in engine.coordinators.values() if each.kernel.active and each.busy]
            if not busy:
                return
            news = engine.listen(busy[0].id)
            if self._leases.crowded:
                await self._custody.hand_over(until=over)
            timeout = HAND_OVER_SECONDS if self._leases.crowded else None
            await asyncio.wait([news, over], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            news.cancel()

    async def _suspend_all(self, engine: Engine) -> None:
        coordinators = list(engine.coordinators.values())
        tasks = [each.task for it in coordinators for each in it.executions.values() if each.cancellable]
        await asyncio.gather(*(each.suspend("its host was left") for each in coordinators), return_exceptions=True)
        if tasks:  # Interrupted coroutines get a moment for their `finally` blocks.
            await asyncio.wait(tasks, timeout=min(CLEANUP_SECONDS, engine.cancel_grace))
        with contextlib.suppress(StoreError):  # Then its shares come free as those of a host that died.
            await self._leases.leave()

    async def _shut(self, engine: Engine) -> None:
        self._entered, engine.granting = None, False
        for coordinator in list(engine.coordinators.values()):
            coordinator.drop("its host was left")
        for task in engine.tasks:
            task.cancel()
        try:
            await asyncio.shield(engine.storage.close())
            if self._workspaces:
                await engine.threads.call(engine.copies.close)
        finally:
            engine.threads.close()
            engine.announce_remote()


def _check_details(owner: object, labels: object, context: object, source: object) -> None:
    """One run's bad description would fail a commit that it shares with others."""
    if owner is not None:
        _check_name("an owner", owner)
    if source is not None and not (isinstance(source, str) and storable(source) == source):
        raise BadValue(f"a run's source must be text, but is {source!r:.80}")
    for what, entries in (("labels", labels), ("context", context)):
        if not isinstance(entries, Mapping | None):
            raise BadValue(f"{what} must be a mapping, but is {entries!r:.80}")
        for name, value in (entries or {}).items():
            _check_name(f"a name in {what}", name)
            if what == "labels" and value != "":
                _check_name(f"the value of label {name!r}", value)


def _check_name(what: str, text: object) -> None:
    if not (isinstance(text, str) and 0 < len(text) <= MAX_NAME and text.isprintable()):
        raise BadValue(f"{what} must be printable text of 1 to {MAX_NAME} characters, but is {text!r:.80}")
