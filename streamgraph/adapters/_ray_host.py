"""One attempt as its host sees it: submit a task, answer its calls on the real context, and see it to its end.

The host's process owns the task and the relay, so Ray ends both when that process dies. Nothing here may reach Ray
before `connect`, since most of Ray's calls would start a cluster of their own.
"""

import asyncio
import inspect
import os
import pickle
import signal
import socket
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from streamgraph.adapters._ray_relay import Relay
from streamgraph.adapters._ray_worker import RemoteError, dumps, work
from streamgraph.runtimes import Call, Context
from streamgraph.values import plain
from streamgraph.vocabulary.errors import AttemptLost, BadValue, Fenced, NotPerformed, StreamgraphError

CONNECT_SECONDS = 5
QUEUED_BEAT_SECONDS = 0.1
_FIXED = ("run_id", "operator", "key", "attempt", "round", "step", "kind", "idempotency_key", "tools")
_VANISHED = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
)
_NEVER_BEGAN = (exceptions.RuntimeEnvSetupError, exceptions.TaskUnschedulableError)


class Task:
    """A function, ready to be run on the cluster."""

    def __init__(self, call: Call, options: dict[str, Any], kill_after: float) -> None:
        self._call, self._kill_after = call, kill_after
        try:
            self._code = dumps(call.function)
            self._remote = ray.remote(**{"name": call.name, **options}, max_retries=0)(work)
        except (AssertionError, TypeError, ValueError, pickle.PicklingError) as error:
            raise BadValue(
                f"agent {call.name!r} cannot be sent to Ray: {error}. Check its options, and what it refers to."
            ) from None

    def connect(self) -> None:
        if ray.is_initialized():
            return
        address = os.environ.get("RAY_ADDRESS", "")
        try:
            if address in ("", "local"):  # Either would start one.
                raise ConnectionError("this process is not connected to one")
            _join(address)
        except (OSError, ValueError) as error:
            raise StreamgraphError(
                f"agent {self._call.name!r} needs a Ray cluster, and streamgraph starts none: {error}. "
                "Set RAY_ADDRESS to a running cluster's HOST:PORT, or call ray.init(address=...) first."
            ) from None

    async def attempt(self, ctx: Context, inputs: Sequence[Any], keywords: dict[str, Any], deps: dict[str, Any]) -> Any:
        call, line = self._call, _Line(ctx)
        try:
            try:
                self.connect()
                link = await line.open(deps) if call.wants_context or call.is_async else None
                task = self._remote.remote(self._code, call.wants_context, dumps((inputs, keywords)), link)
            except Exception as error:
                raise NotPerformed(f"{call.name} was not sent to Ray: {error}") from error
            return await self._see_out(task, line)
        finally:
            line.close()

    async def _see_out(self, task: Any, line: "_Line") -> Any:
        ended = asyncio.wrap_future(task.future())
        stopped: BaseException | None = None
        try:
            await asyncio.wait([ended, line.broken], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError as cancel:
            stopped = cancel
            if await line.ask_to_stop():
                await asyncio.wait([ended, line.broken], timeout=self._kill_after, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not ended.done() and ray.is_initialized():
                ray.cancel(task, force=True)
                await asyncio.wait([ended])
        if not ended.done():
            raise stopped or AttemptLost("this process has left its Ray cluster")
        error = ended.exception()
        if error is None:
            return plain(ended.result(), bytes)
        await line.ask_to_stop()  # The worker may have been the first to find the line dead.
        if line.broken.done():
            raise stopped or AttemptLost("the relay has died")
        if isinstance(error, exceptions.RayTaskError) and isinstance(error.cause, RemoteError):
            raise error.cause.original() from error.cause
        if isinstance(error, _NEVER_BEGAN):
            raise NotPerformed(str(error)) from None
        raise stopped or (AttemptLost(str(error)) if isinstance(error, _VANISHED) else error)


class _Line:
    """The host's end of an attempt's line through the relay."""

    def __init__(self, ctx: Context) -> None:
        self.broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._ctx, self._id = ctx, uuid.uuid4().hex
        self._relay: Any = None
        self._begun = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, deps: dict[str, Any]) -> tuple[Any, str, dict[str, Any]]:
        runtime = ray.get_runtime_context()
        self._relay = _relay(runtime.get_node_id(), runtime.get_worker_id())
        await self._relay.open.options(max_task_retries=-1).remote(self._id)  # It waits for a relay that restarts.
        self._spawn(self._serve())
        if self._ctx.watched:
            self._spawn(self._beat_while_queued())
        return self._relay, self._id, {name: getattr(self._ctx, name) for name in _FIXED} | deps

    async def ask_to_stop(self) -> bool:
        """Whether anyone is there to hear it."""
        if not (self._relay and ray.is_initialized()):
            return False
        with self._noting_a_break():
            return bool(await self._relay.stop.remote(self._id))
        return False

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._relay:
            self._tell("close")

    async def _serve(self) -> None:
        with self._noting_a_break():
            while True:
                question = await self._relay.next.remote(self._id)
                self._begun = True
                if question:  # Each has a task, since one may wait for a person while others go on.
                    self._spawn(self._answer(*question))

    @contextmanager
    def _noting_a_break(self) -> Iterator[None]:
        try:
            yield
        except exceptions.RayError:
            if not self.broken.done():
                self.broken.set_result(None)

    async def _beat_while_queued(self) -> None:
        """Waiting for a worker is not the agent's silence."""
        while not self._begun:
            await self._ctx.heartbeat()
            await asyncio.sleep(QUEUED_BEAT_SECONDS)

    async def _answer(self, number: int, question: bytes) -> None:
        try:
            answer = dumps((await self._perform(*plain(question, bytes)), None))
        except Exception as error:
            answer = dumps((None, error))
        self._tell("answer", number, answer)

    async def _perform(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any], blocking: bool) -> Any:
        ctx = self._ctx
        member = getattr(ctx, name)
        if not inspect.iscoroutinefunction(member):
            return member(*arguments, **keywords) if inspect.ismethod(member) else member
        if blocking and ctx.cancelled and name != "usage":  # A plain function cannot be cancelled in any other way.
            raise Fenced(f"attempt {ctx.attempt} of {ctx.operator!r} was told to stop")
        return await member(*arguments, **keywords)

    def _tell(self, method: str, *arguments: object) -> None:
        if ray.is_initialized():
            getattr(self._relay, method).remote(self._id, *arguments)

    def _spawn(self, coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


@cache
def _relay(node: str, connection: str) -> Any:
    """One for each connection, on the host's own node, so that the death of another node cuts no other's line."""
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    relay = ray.remote(Relay).options(num_cpus=0, max_concurrency=100_000, max_restarts=-1, scheduling_strategy=place)
    return relay.remote()


def _join(address: str) -> None:
    if address != "auto":  # Ray would try for minutes, and hold up the host's loop.
        place = urlsplit(address if "://" in address else f"//{address}")
        try:
            socket.create_connection((place.hostname, place.port or 0), CONNECT_SECONDS).close()
        except OSError as error:
            raise ConnectionError(f"nothing answers at {address} ({error})") from None
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address=address)
    if threading.current_thread() is threading.main_thread():  # Ray's own would exit without suspending the runs.
        signal.signal(signal.SIGTERM, handler)
