"""One attempt, called again on what it had."""

import asyncio
import threading

import pytest
from debugging.common import log, record, research

import streamgraph as sg


def single(agent, **options):
    g = sg.Graph("single")
    g.output = g.task("work", agent, g.input, **options)
    return g


def test_an_attempt_gets_its_inputs_checkpoint_and_key_on_this_thread(db, read):
    seen = []

    def work(ctx: sg.Context, text: str) -> int:
        seen.append((ctx.attempt, ctx.restore(), ctx.idempotency_key, ctx.context, threading.current_thread()))
        ctx.emit("hello")
        ctx.checkpoint(text)
        ctx.usage(tokens=3)
        if ctx.attempt == 1:
            raise KeyError("first")
        return len(text)

    g = single(work, retry={"times": 1, "backoff": 0}, context=["tone"])
    asyncio.run(record(db, g, "x" * 1000, context={"tone": "dry"}))
    before, (_, second) = log(db, "r"), read().records(type="OperatorStarted")
    with pytest.raises(KeyError) as caught:
        read().rerun(g, "work")
    assert caught.traceback[-1].name == "work"
    result = read().rerun(g, "work", position=second.position)
    assert (result.value, result.same, result.messages, result.usage.tokens) == (1000, True, ["hello"], 3)
    assert [each[:4] for each in seen[2:]] == [each[:4] for each in seen[:2]]
    assert seen[3][4] is threading.current_thread()
    assert log(db, "r") == before


async def test_new_code_is_tried_on_the_item_that_failed_from_a_running_loop(db, read):
    async def half(number: int) -> float:
        return 1 / number

    async def mended(number: int) -> float:
        await asyncio.sleep(0)
        return -1.0 + number

    g = sg.Graph("items")
    g.map("each", half, g.input.items)
    await record(db, g, [2, 0, 4])
    result = read().rerun({"half": mended}, "each")
    assert (result.key, result.value, result.same, result.recorded.type) == ("1", -1, False, "ItemFailed")
    assert read().rerun(g, "each", "2").same
    for arguments, message in [
        ((research([]), "each"), "needs agent 'half'"),
        ((g, "each", "9"), "has had no attempt"),
    ]:
        with pytest.raises(sg.StreamgraphError, match=message):
            read().rerun(*arguments)


@pytest.mark.parametrize("how", ["declared", "committed", "new"])
def test_effects_need_consent(db, read, how):
    done = []

    async def quiet(value):
        done.append(value)

    async def loud(ctx: sg.Context, value):
        await ctx.commit_effect("send")
        done.append(value)

    old = {"declared": sg.agent(quiet, effect="external"), "committed": loud, "new": quiet}[how]
    asyncio.run(record(db, single(old), 1))
    code = {old.__name__: loud if how == "new" else quiet}
    with pytest.raises(sg.StreamgraphError, match="allow_effects=True"):
        read().rerun(code, "work")
    assert done == [1]
    read().rerun(code, "work", allow_effects=True)
    assert done == [1, 1]
