"""One attempt as it runs: it calls the agent, checks what comes back, and watches the time.

It holds its permits until the agent has really stopped, or has been abandoned. It reports exactly one end, unless it
was disowned: then the log will count the attempt as lost.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamgraph.host._watch import Watch
from streamgraph.kernel import Attempt
from streamgraph.runtimes import Agent, BlockingContext, Context
from streamgraph.values import NOTHING, Ref, encode, storable, stow
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.errors import BadValue, Fenced, NotPerformed, RetryAfter, RunSuspended, StoreError
from streamgraph.vocabulary.outcomes import Failure

if TYPE_CHECKING:
    from streamgraph.host._coordinator import Coordinator

MAX_QUEUED = 1000  # Uncommitted records of one run, past which an agent that reports more has to wait.
MAX_MESSAGE = 2000
MAX_TRACE = 8000


class _Rejected(Exception):
    """The engine's own objection to an attempt, as opposed to anything that the agent raised."""

    def __init__(self, code: str, message: str, *, called: bool = True) -> None:
        self.failure, self.called = Failure(code, storable(message)[:MAX_MESSAGE]), called


class Execution:
    interrupted = False
    workspace: Path | None = None
    cancellable = False  # It is inside a coroutine of the agent's.
    holds_permits = True
    _reports = True
    _lent: asyncio.Future[None] | None = None
    _watch: Watch | None = None
    _grace: asyncio.TimerHandle | None = None

    def __init__(self, coordinator: Coordinator, attempt: Attempt) -> None:
        self.attempt = attempt
        self.loop = coordinator.engine.loop
        self.fetch = coordinator.fetch
        self._coordinator = coordinator
        self._seat = seat = coordinator.permits.seats[attempt.node]
        self._granted_at = seat.granted_at
        self._agent: Agent[..., Any] = coordinator.catalog.agents[seat.spec.agents[attempt.work.agent]]
        seat.executions += 1
        self.task = self.loop.create_task(self._run(), context=coordinator.variables.copy())

    # What the coordinator asks of it.

    def interrupt(self) -> None:
        if self.interrupted:
            return
        self.interrupted = True
        self._grace = self.loop.call_later(self._coordinator.engine.cancel_grace, self._abandon)
        if self.cancellable:
            self.task.cancel()
        self._stop_lending()

    def disown(self) -> None:
        self._reports = False
        self.interrupt()

    def go_on(self) -> None:
        if self._watch:
            self._watch.resume()
        self._stop_lending()

    # What its context asks of it.

    @property
    def run_id(self) -> str:
        return self._coordinator.id

    @property
    def deps(self) -> Any:
        return self._coordinator.engine.deps

    @property
    def tools(self) -> tuple[str, ...]:
        """Those granted at the run's start that today's catalog still has."""
        granted = self.attempt.node.admitted.tools[self.attempt.work.agent]
        return tuple(tool for tool in granted if tool in self._agent.tools)

    def stow(self, value: object) -> Ref:
        return stow(encode(value), self._coordinator.blobs)

    def heartbeat(self) -> None:
        if self._watch:
            self._watch.alive = self.loop.time()

    async def report(self, fact: Any) -> None:
        self.heartbeat()
        coordinator = self._coordinator
        if self._reports or type(fact) is facts.Used:
            coordinator.apply(fact)
            if len(coordinator.kernel.records) >= MAX_QUEUED or len(coordinator.blobs) >= MAX_QUEUED // 10:
                await self.flush()

    async def flush(self) -> None:
        try:
            await self._coordinator.flush()
        except RunSuspended as error:
            raise Fenced(str(error)) from None
        self.heartbeat()

    async def lend(self, fact: facts.Stalled | facts.PermissionAsked) -> None:
        while self._lent:  # Another of the agent's own tasks is waiting already.
            await asyncio.shield(self._lent)
        if self._reports and not self.attempt.fenced:
            self._coordinator.apply(fact)
        if self.attempt.lent or self.attempt.question:
            self._lent = self.loop.create_future()
            self._release(keep_workspace=True)
            if self._watch:
                self._watch.pause()
            await asyncio.shield(self._lent)
        if self.interrupted:
            raise Fenced(f"attempt {self.attempt.number} of {self.attempt.node.name!r} was told to stop")

    # Its own course.

    async def _run(self) -> None:
        attempt = self.attempt
        fact: facts.Succeeded | facts.Failed
        try:
            fact = facts.Succeeded(attempt.id, await self._call())
        except (KeyboardInterrupt, GeneratorExit):  # The process is going down, and the attempt is lost with it.
            raise
        except BaseException as error:
            fact = self._failure(error)
        finally:
            self.cancellable = False
        self._finish(fact)

    async def _call(self) -> Ref:
        attempt, agent, coordinator = self.attempt, self._agent, self._coordinator
        node, work, spec = attempt.node, attempt.work, self._seat.spec
        if self.interrupted or attempt.fenced:
            raise _Rejected("cancelled", "it was cancelled before it began", called=False)
        call = agent.reconcile if attempt.reconciling else agent.call
        if call is None:
            raise _Rejected("no_reconcile", f"{agent.__name__} no longer has a reconcile function")
        try:
            arguments = call.decode(work.arguments, self.fetch)
        except BadValue as error:
            raise self._undecodable(error) from None
        except StoreError as error:
            raise _Unready(f"an input of {node.name!r} cannot be read: {error}") from None
        if call.wants_context:
            arguments.insert(0, Context(self) if call.is_async else BlockingContext(self))
        if agent.effect == "external" and not attempt.external and not attempt.reconciling:
            await Context(self).commit_effect(agent.__name__)  # It has been declared so since the run started.
        if spec.workspace:
            self.workspace = coordinator.engine.workspaces[spec.workspace.name]
        if spec.timeout or spec.idle_timeout:
            self._watch = Watch(self.loop, spec.timeout, spec.idle_timeout, self._time_out)

        if call.is_async:
            value = call.function(*arguments)
        else:
            value = await coordinator.engine.threads.call(contextvars.copy_context().run, call.function, *arguments)
        if call.is_async or inspect.isawaitable(value):
            self.cancellable = True
            if self.interrupted:
                self.task.cancel()
            value = await value

        if value is None and (work.required or node.admitted.branch) and self._misses_output():
            message = f"{agent.__name__} returned nothing, where its result is required"
            raise _Rejected("delegation_output_missing", message)
        try:
            data = encode(value)
            if check := agent.call.check_result:
                check(data, self.fetch)
            if spec.output and work.agent == node.agent_count - 1:
                self._seat.check_output(data, self.fetch)
        except BadValue as error:
            raise _Rejected("invalid_output", f"the result of {agent.__name__}: {error}") from None
        return stow(data, coordinator.blobs)

    def _misses_output(self) -> bool:
        node, schema = self.attempt.node, self._seat.spec.output
        if not (self.attempt.work.required or node.readers or node.name == node.kernel.topology.output):
            return False
        if schema:
            try:
                self._seat.check_output(NOTHING, self.fetch)
            except BadValue:
                return True
            return False
        return not self._agent.call.may_return_nothing

    def _undecodable(self, error: BadValue) -> Exception:
        """Under the code that the run started with, that is the work's failure. Under other code, it is a deploy's."""
        name = self._seat.spec.agents[self.attempt.work.agent]
        stored = self.attempt.node.kernel.topology.grants.agents[name]
        if encode(stored.parameters) == encode(self._agent.grant.parameters):
            return _Rejected("invalid_input", str(error), called=False)
        return _Unready(f"a stored value no longer fits {error}")

    def _failure(self, error: BaseException) -> facts.Failed:
        id, engine = self.attempt.id, self._coordinator.engine
        performed = self.attempt.reconciling  # A `reconcile` function that was not called has found nothing out.
        if isinstance(error, _Rejected):
            return facts.Failed(id, error.failure, not_performed=not (error.called or performed))
        text = storable("".join(traceback.format_exception_only(error)).strip())[:MAX_MESSAGE]
        if isinstance(error, _Unready):
            self._coordinator.park(str(error))
            return facts.Failed(id, Failure("parked", storable(str(error))), None, not performed, 0.0)
        if isinstance(error, RetryAfter):
            engine.scheduler.cool(self._seat.lane, engine.now() + error.seconds)
            failure = Failure("rate_limited", f"told to retry after {error.seconds:g} s")
            # A request that was turned away did nothing, but says nothing of an effect committed before it.
            refused = not performed and self.attempt.work.effects in ((), (self.attempt.node.name,))
            return facts.Failed(id, failure, None, refused, error.seconds)
        if self.interrupted and isinstance(error, asyncio.CancelledError | Fenced):
            return facts.Failed(id, Failure("cancelled", "it stopped when told to"))
        if isinstance(error, asyncio.CancelledError) and self.task.cancelling():  # As when its loop shuts down.
            return facts.Failed(id, Failure("cancelled", "its task was cancelled from outside"), retry_after=0.0)
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        trace = storable("".join(traceback.format_exception(type(error), error, frames)))[-MAX_TRACE:]
        return facts.Failed(id, Failure("exception", text), trace, isinstance(error, NotPerformed))

    def _finish(self, fact: facts.Succeeded | facts.Failed) -> None:
        coordinator, seat, usage = self._coordinator, self._seat, self.attempt.usage
        engine = coordinator.engine
        if self._grace:
            self._grace.cancel()
        if self._watch:
            self._watch.pause()
        if self._reports:
            coordinator.apply(fact)
            self._reports = False
        self.interrupted = True  # For any task of the agent's that outlives it.
        self._stop_lending()
        if seat.lane.metered:
            engine.scheduler.settle(seat.lane, usage.tokens if usage else seat.tokens, engine.now(), self._granted_at)
        if not self._release(keep_workspace=False):
            engine.scheduler.release_exclusive(seat.lane)
            engine.stir()
        coordinator.executions.pop(self.attempt.id, None)
        seat.executions -= 1
        if not seat.executions:
            coordinator.permits.vacate(seat)
        del self.task

    def _release(self, *, keep_workspace: bool) -> bool:
        held, self.holds_permits = self.holds_permits, False
        if held:
            self._coordinator.engine.scheduler.release(self._seat.lane, keep_exclusive=keep_workspace)
            self._coordinator.engine.stir()
        return held

    def _stop_lending(self) -> None:
        if self._lent:
            self._lent.set_result(None)
            self._lent = None

    def _time_out(self, message: str) -> None:
        if self._reports:
            self._coordinator.apply(facts.TimedOut(self.attempt.id, Failure("timeout", message)))

    def _abandon(self) -> None:
        if self._reports:
            self._coordinator.apply(facts.Abandoned(self.attempt.id))
        self._reports = False
        self._coordinator.executions.pop(self.attempt.id, None)
        self._release(keep_workspace=True)


class _Unready(Exception):
    """The work cannot be done by this host as it is, which is no fault of the work's."""
