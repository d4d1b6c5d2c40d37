"""The suite passes sound adapters, and each of its checks catches an adapter that is broken in that way."""

import asyncio
import contextlib
import uuid

import pytest

import streamgraph as sg
from streamgraph.runtimes import Runtime
from streamgraph.testing import LawBroken, check_runtime
from streamgraph.vocabulary.errors import BadValue


class Local(Runtime):
    """Its work dies with its host, and goes on from a checkpoint."""

    def __init__(self, script, flaw=None, effect="none"):
        super().__init__("local", effect=effect)
        self.script, self.flaw = script, flaw

    async def run(self, ctx, text):
        script, flaw = self.script, self.flaw
        if flaw != "has no id":
            await ctx.identify((flaw != "makes a new id" and ctx.runtime_id) or uuid.uuid4().hex)
        if script.behaviour == "fail" and flaw != "swallows errors":
            raise RuntimeError("oops" if flaw == "hides the cause" else script.ERROR)
        if script.behaviour == "wait":
            return await self.wait(ctx)
        if flaw == "hangs":
            await asyncio.Event().wait()
        for part in script.MESSAGE.split() if flaw == "splits messages" else [script.MESSAGE]:
            await ctx.emit(part)
        await ctx.usage(tokens=0 if flaw == "reports no usage" else 5)
        return "something" if flaw == "drops its input" else text

    async def wait(self, ctx):
        if self.flaw == "starts over" or not ctx.restore():
            self.script.step()
            await ctx.checkpoint(True)
        if self.flaw == "ignores a cancel":
            with contextlib.suppress(asyncio.CancelledError):
                await self.script.wait()
        await (asyncio.shield(self.script.wait()) if self.flaw == "leaves work running" else self.script.wait())
        advice = await ctx.advice()
        return "done" if self.flaw == "drops advice" else f"done {advice}"


class Remote(Local):
    """Its work outlives its host, as a cluster's does."""

    def __init__(self, script, *, forgets=False):
        super().__init__(script, effect="external")
        self.jobs, self.forgets = {}, forgets

    async def wait(self, ctx):
        self.script.step()
        job = self.jobs[ctx.runtime_id] = asyncio.create_task(self.script.wait())
        await job
        return f"done {await ctx.advice()}"

    async def reattach(self, ctx, text):
        if self.forgets:
            raise sg.NotPerformed
        await self.jobs[ctx.runtime_id]
        return "done"


@pytest.mark.parametrize(
    "make", [Local, Remote, lambda script: contextlib.nullcontext(Local(script, None, "external"))]
)
async def test_a_sound_adapter_passes(make):
    behaviours = []
    await check_runtime(lambda script: behaviours.append(script.behaviour) or make(script))
    assert len(behaviours) == 7


@pytest.mark.parametrize(
    ("check", "flaw", "finding"),
    [
        ("start", "drops its input", "must have the input"),
        ("start", "hangs", "waited 1.5 s for a result"),
        ("facts", "splits messages", "one whole message"),
        ("facts", "reports no usage", "tokens"),
        ("advice", "drops advice", "did not reach the work"),
        ("cancel", "leaves work running", "still running"),
        ("cancel", "ignores a cancel", "ignored the cancellation"),
        ("failure", "swallows errors", "gave a result"),
        ("failure", "hides the cause", "oops"),
        ("resume", "starts over", "done 2 times"),
        ("identity", "has no id", "has not recorded its id"),
        ("identity", "makes a new id", "one id across crashes"),
    ],
)
async def test_a_broken_adapter_fails(check, flaw, finding):
    timeout = {"hangs": 1.5, "ignores a cancel": 4}.get(flaw, 30)
    with pytest.raises(LawBroken, match=finding) as raised:
        await check_runtime(lambda script: Local(script, flaw), checks=[check], timeout=timeout)
    assert raised.value.law == check


async def test_an_adapter_that_cannot_find_its_running_work_fails():
    with pytest.raises(LawBroken, match="done 2 times"):
        await check_runtime(lambda script: Remote(script, forgets=True), checks=["resume"])


async def test_an_unknown_check_is_refused():
    with pytest.raises(BadValue, match="some of start, facts"):
        await check_runtime(Local, checks=["speed"])
