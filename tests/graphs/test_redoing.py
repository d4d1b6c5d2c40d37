"""A control that redoes some work leaves the rest as it was: nothing is doubled, lost, reordered or let through."""

import asyncio

import pytest
from graphs.helpers import apply, same
from support import until

import streamgraph as sg
from streamgraph.testing import virtual_time


def kept_open():
    """A graph whose run lasts until `finish`, so that controls can reach finished work."""
    g = sg.Graph("redoing")
    g.gate("open", g.input)
    return g


async def finish(run):
    await asyncio.sleep(1000)
    (gate,) = (await run.snapshot()).gates
    await apply(run, sg.AnswerGate(gate=gate.id, decision="approve"))
    return await run.result()


@virtual_time
async def test_reviving_an_operator_for_one_reader_repeats_nothing_for_another(db):
    paid = []

    async def fast(number):
        await asyncio.sleep(100 if number == 2 else 1)
        return number

    async def slow(number):
        await asyncio.sleep(100 if number else 0)
        return number

    @sg.agent(effect="external")
    async def pay(numbers):
        paid.append(numbers)
        return numbers

    g = kept_open()
    slowly = g.map("slow", slow, g.input.items)
    g.map("log", same, slowly)
    g.output = g.map("pay", pay, g.quorum("first", g.map("fast", fast, g.input.items), slowly, k=1, per_key=True))
    async with sg.Host(db) as host:
        run = await host.start(g, [0, 1, 2])
        await apply(run, sg.CancelOperator(operator="log"))
        await asyncio.sleep(10)
        await apply(run, sg.RetryOperator(operator="log"))
        assert await finish(run) == paid == [[0], [1], [2]]


@virtual_time
async def test_a_message_sent_while_work_drains_goes_out_when_it_is_retried(db):
    async def send(ctx):
        for number in range(ctx.restore(int) or 0, 3):
            await ctx.commit_effect(f"mail {number}")
            await asyncio.sleep(1)
            await ctx.emit(f"receipt {number}")
            await ctx.checkpoint(number + 1)

    g = kept_open()
    g.output = g.task("collect", same, g.task("send", send).messages)
    async with sg.Host(db) as host:
        run = await host.start(g)
        await until(run, "EffectCommitted")
        await apply(run, sg.CancelOperator(operator="send"))
        await until(run, "AttemptDiscarded")
        await apply(run, sg.RetryOperator(operator="send"))
        assert await finish(run) == ["receipt 0", "receipt 1", "receipt 2"]


@virtual_time
async def test_messages_keep_their_order_in_a_new_generation(db):
    batches = []

    async def talk(ctx, name):
        if name == "bad" and ctx.attempt == 1:
            raise ValueError
        for number in () if name == "bad" else (1, 2):
            await asyncio.sleep(10 if name == "a" else 11)
            await ctx.emit(f"{name}{number}")

    async def batch(messages):
        batches.append(messages)

    g = kept_open()
    messages = g.map("talk", talk, g.input.items).messages
    g.accumulate("batch", batch, messages, count=2)
    g.output = g.quorum("two", messages, k=2)
    async with sg.Host(db) as host:
        run = await host.start(g, ["a", "b", "bad"])
        await until(run, "OperatorFailed", "talk")
        await apply(run, sg.RetryOperator(operator="talk", key="2"))
        assert await finish(run) == ["a1", "b1"]
    assert batches == [["a1", "b1"], ["a2", "b2"]]


@virtual_time
async def test_old_pauses_do_not_cut_new_messages_into_batches(db):
    async def talk(ctx, pause):
        for number in range(3):
            await ctx.emit([pause, number])
            await asyncio.sleep(pause)

    g = kept_open()
    g.output = g.accumulate("batch", same, g.task("talk", talk, g.input).messages, quiet=5)
    async with sg.Host(db) as host:
        run = await host.start(g, 10)
        await until(run, "OperatorCompleted", "batch")
        await apply(run, sg.ReplaceInput(value=1))
        assert await finish(run) == [[[1, 0], [1, 1], [1, 2]]]


async def with_another_item(host, accepted, item):
    """A run in which the failure of "x" has been accepted, and whose input has then grown."""

    async def parse(ctx, text):
        return 2 if text == "flaky" and ctx.attempt > 1 else int(text)

    g = kept_open()
    g.output = g.task("collect", same, g.map("pass", same, g.map("parse", parse, g.input.items)))
    run = await host.start(g, ["1", "x"])
    await asyncio.sleep(1)
    await apply(run, sg.AcceptPartialResult(operator=accepted))
    await apply(run, sg.ReplaceInput(value=["1", "x", item]))
    await asyncio.sleep(1)
    return run


@pytest.mark.parametrize("accepted", ["parse", "pass"])
@virtual_time
async def test_accepting_a_failure_accepts_no_later_one(db, accepted):
    async with sg.Host(db) as host:
        with pytest.raises(sg.RunFailed, match="'bad'"):
            await finish(await with_another_item(host, accepted, "bad"))


@virtual_time
async def test_an_acceptance_outlasts_a_later_failure_that_is_mended(db):
    async with sg.Host(db) as host:
        run = await with_another_item(host, "parse", "flaky")
        await apply(run, sg.RetryOperator(operator="parse", key="2"))
        assert await finish(run) == [1, 2]


@pytest.mark.parametrize("keys", [[None], ["1", "0"]])
@virtual_time
async def test_a_retry_reaches_items_that_the_kind_failed(db, keys):
    mended = False

    async def step(value):
        if value == "raise" and not mended:
            raise ValueError
        return mended

    g = kept_open()
    g.output = g.loop("loop", step, g.input.items, until=sg.field() == True, max_rounds=2)  # noqa: E712
    async with sg.Host(db) as host:
        run = await host.start(g, ["raise", "never"])
        await until(run, "OperatorFailed")
        mended = True
        for key in keys:
            await apply(run, sg.RetryOperator(operator="loop", key=key))
        assert await finish(run) == [True, True]


@virtual_time
async def test_a_revision_keeps_a_budget_that_a_control_set(db):
    async def work(ctx, number):
        await ctx.usage(tokens=100)

    g = sg.Graph("capped")
    g.output = g.map("work", work, g.gate("open", g.input).items, reserve={"tokens": 100})
    async with sg.Host(db) as host:
        run = await host.start(g, [1, 2, 3, 4])
        spec = (await run.plan())["operators"][-1]
        await apply(run, sg.SetBudget(operator="work", budget={"tokens": 200}))
        await apply(run, sg.Revise(replace=[{**spec, "timeout": 60}]))
        with pytest.raises(sg.RunFailed, match="200 of 200 tokens"):
            await finish(run)
