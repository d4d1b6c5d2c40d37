"""The conformance suite for runtimes. Each check runs an adapter under a real host, on a store of its own.

The caller makes the work behind the adapter follow a `Script`. The work leaves its traces in files, so the suite sees
what really happened, in whatever process it runs, and does not take the adapter's word for it.

A crash is a copy of the store as it was while the work ran, which a new host then resumes. The old host is left, as its
work would have died with it, unless the runtime can reattach: that work goes on.
"""

import asyncio
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from streamgraph.host import Host
from streamgraph.projections import RecordView
from streamgraph.runtimes import Runtime
from streamgraph.testing._errors import LawBroken, require
from streamgraph.vocabulary.errors import BadValue

BEAT_SECONDS = 0.02
QUIET_SECONDS = 0.3
INPUT = "marmalade"
ADVICE = "prefer the quince"
PLAN = {
    "name": "conformance",
    "output": "work",
    "operators": [{"name": "work", "kind": "task", "agent": "runtime", "inputs": ["input"]}],
}
_BAD_ENDS = ("OperatorFailed", "AttemptFailed")


@dataclass(frozen=True)
class Script:
    """What the work behind an adapter must do.

    answer  Send a message that has `MESSAGE` in it, use some tokens, and give a result that has its input in it.
    wait    Call `step`, unless it goes on from an attempt that did. Then call `wait`. Then take advice, and give a
            result that has the advice in it.
    fail    Fail with an error that has `ERROR` in it.
    """

    behaviour: Literal["answer", "wait", "fail"]
    folder: Path

    MESSAGE: ClassVar[str] = "scripted message"
    ERROR: ClassVar[str] = "scripted failure"

    def step(self) -> None:
        """Stands for work that must not be done twice. It adds a byte to the file `steps`."""
        self._mark("steps")

    async def wait(self) -> None:
        """Stands for long work. It adds a byte to the file `beats` every 20 ms, until the file `release` exists."""
        while not (self.folder / "release").exists():
            self._mark("beats")
            await asyncio.sleep(BEAT_SECONDS)

    def _mark(self, name: str) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(b".")


Make = Callable[[Script], Runtime | AbstractAsyncContextManager[Runtime]]


async def check_runtime(make: Make, *, checks: Iterable[str] | None = None, timeout: float = 30.0) -> None:
    """Raise `LawBroken`, whose `law` is the name of the check, unless an adapter keeps the runtime contract.

    `make` is called once for each check, and gives the adapter or an async context manager for it. `checks` are some
    of start, facts, advice, cancel, failure, resume and identity; by default, all. Each has `timeout` seconds.
    """
    names = list(_CHECKS if checks is None else [checks] if isinstance(checks, str) else checks)
    if not names or not set(names) <= set(_CHECKS):
        raise BadValue(f"checks must be some of {', '.join(_CHECKS)}, but are {names!r}")
    for name in names:
        behaviour, check = _CHECKS[name]
        async with AsyncExitStack() as stack:
            script = Script(behaviour, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            made = make(script)
            runtime = made if isinstance(made, Runtime) else await stack.enter_async_context(made)
            trial = _Trial(name, script, runtime, stack, timeout)
            await trial.begin()
            stack.callback(trial.release)
            try:
                async with asyncio.timeout(timeout):
                    await check(trial)
            except TimeoutError:
                raise LawBroken(name, f"waited {timeout:g} s for {trial.awaited}", trial.story()) from None
            except LawBroken as broken:
                raise LawBroken(name, broken.finding, trial.story()) from None


class _Trial:
    """One run of the adapter, over as many hosts as it takes."""

    def __init__(self, law: str, script: Script, runtime: Runtime, stack: AsyncExitStack, timeout: float) -> None:
        self.law, self.script, self.runtime = law, script, runtime
        self.awaited = "the run"
        self.seen: list[RecordView] = []
        self._stack, self._timeout = stack, timeout
        self._db = script.folder / "first.db"

    async def begin(self) -> None:
        self._host = await self._stack.enter_async_context(AsyncExitStack())
        host = Host(self._db, agents={"runtime": self.runtime}, shutdown_grace=0, cancel_grace=self._timeout / 2)
        await self._host.enter_async_context(host)
        self.run = await host.start(PLAN, INPUT, id="trial")
        self.seen = []

    def require(self, holds: object, finding: str) -> None:
        require(holds, self.law, finding)

    def count(self, name: str) -> int:
        path = self.script.folder / name
        return path.stat().st_size if path.exists() else 0

    def release(self) -> None:
        (self.script.folder / "release").touch()

    def all(self, type: str) -> list[RecordView]:
        return [record for record in self.seen if record.type == type]

    async def until(self, awaited: str, *types: str) -> RecordView:
        """The next record of one of these types. A failure that is not among them breaks the law."""
        self.awaited = awaited
        async for record in self._unseen():
            if record.type in types:
                return record
            if record.type in _BAD_ENDS and record.error:
                self.require(self._reattaching(), f"waiting for {awaited}, the work failed: {record.error.message}")
        raise LawBroken(self.law, f"the run ended without {awaited}")

    async def working(self) -> None:
        """Return once the work is inside `Script.wait`."""
        self.awaited, beats = "the work to call `Script.wait`", self.count("beats")
        while self.count("beats") == beats:
            now = await self.run.snapshot()
            if now.ended or now.unknown_outcomes:
                await self.until(self.awaited)
            await asyncio.sleep(BEAT_SECONDS)

    async def control(self, type: str, **fields: object) -> None:
        receipt = await self.run.control({"type": type, "operator": "work", **fields})
        self.require(receipt.applied, f"the control {type} was refused: {receipt.reason}")

    async def result(self) -> str:
        await self.until("a result", "OperatorCompleted")
        return str(await self.run.result())

    async def crash(self) -> None:
        """Go on as a new host would if this one died now, and return once the work is under way again."""
        await self.working()
        position = (await self.run.snapshot()).position
        survivor = self._db.with_name(f"after-{self._db.name}")
        with closing(sqlite3.connect(self._db)) as source, closing(sqlite3.connect(survivor)) as copy:
            source.backup(copy)
        if not self.runtime.reconcile:
            await self._host.aclose()
        self._db = survivor
        await self.begin()
        while True:
            record = await self.until("a new attempt", "OperatorStarted", "OutcomeUnknown")
            if record.position > position and record.type == "OperatorStarted":
                return await self.working()
            if record.position > position:
                self.require(not self.runtime.reconcile, "it did not reattach to work that was still running")
                await self.control("resolve_outcome", decision="retry")

    def story(self) -> str:
        return "The run so far: " + ", ".join(record.type for record in self.seen[-40:])

    def _reattaching(self) -> bool:
        """Then a failure may only say that there is nothing to reattach to, and what follows decides."""
        return bool((self.all("OperatorStarted")[-1].data or {}).get("reconcile"))

    async def _unseen(self) -> AsyncIterator[RecordView]:
        async for record in self.run.records(self.seen[-1].position if self.seen else 0):
            self.seen.append(record)
            yield record


async def _start(trial: _Trial) -> None:
    result = await trial.result()
    trial.require(INPUT in result, f"the result must have the input {INPUT!r} in it, but is {result!r:.200}")


async def _facts(trial: _Trial) -> None:
    await trial.result()
    sent = sum(Script.MESSAGE in str(record.payload) for record in trial.all("MessageProduced"))
    trial.require(sent == 1, f"one whole message must have {Script.MESSAGE!r} in it, but {sent} had")
    trial.require((await trial.run.snapshot()).usage.tokens, "the tokens that the work used were not reported")


async def _advice(trial: _Trial) -> None:
    await trial.working()
    await trial.control("advise", text=ADVICE)
    trial.release()
    result = await trial.result()
    trial.require(ADVICE in result, f"the advice {ADVICE!r} did not reach the work, whose result is {result!r:.200}")


async def _cancel(trial: _Trial) -> None:
    await trial.working()
    await trial.control("cancel_operator", force=True)
    ended = await trial.until("the attempt to stop", "AttemptDiscarded")
    trial.require(not (ended.data or {}).get("abandoned"), "the adapter ignored the cancellation")
    beats = trial.count("beats")
    await asyncio.sleep(QUIET_SECONDS)
    trial.require(trial.count("beats") == beats, "the attempt ended, but its work is still running")


async def _failure(trial: _Trial) -> None:
    ended = await trial.until("a failure", *_BAD_ENDS, "OperatorCompleted")
    message = ended.error.message if ended.error else None
    trial.require(message, "the work failed, but the adapter gave a result")
    trial.require(Script.ERROR in str(message), f"the error must have {Script.ERROR!r} in it, but is {message!r:.200}")


async def _resume(trial: _Trial) -> None:
    await trial.crash()
    trial.release()
    await trial.result()
    steps = trial.count("steps")
    trial.require(steps == 1, f"the step before the crash must be done once, but was done {steps} times")


async def _identity(trial: _Trial) -> None:
    await trial.working()
    first = (await trial.run.snapshot()).operators["work"].runtime_id
    trial.require(first, "the work is running, but `ctx.identify` has not recorded its id")
    await trial.crash()
    await trial.crash()
    trial.release()
    await trial.result()
    ids = [(record.data or {})["id"] for record in trial.all("RuntimeIdentified")]
    trial.require(ids == [first], f"the work must keep one id across crashes, but had {ids}")


_CHECKS: dict[str, tuple[Any, Callable[[_Trial], Awaitable[None]]]] = {
    "start": ("answer", _start),
    "facts": ("answer", _facts),
    "advice": ("wait", _advice),
    "cancel": ("wait", _cancel),
    "failure": ("fail", _failure),
    "resume": ("wait", _resume),
    "identity": ("wait", _identity),
}
