"""Small graphs and gauges that these tests share."""

import asyncio
from collections import Counter
from contextlib import contextmanager

import pytest
from support import all_records, now

import streamgraph as sg


class Gauge:
    """Counts what really runs, under any names, and remembers the peaks and the starts."""

    def __init__(self):
        self.held, self.peak, self.starts = Counter(), Counter(), []

    @contextmanager
    def holding(self, *names, **weights):
        amounts = Counter(dict.fromkeys(names, 1) | weights)
        self.starts.append(now())
        self.held.update(amounts)
        self.peak |= self.held
        try:
            yield
        finally:
            self.held.subtract(amounts)

    def agent(self, seconds=1, **usage):
        """An agent that takes its time, counted as `all`, under its run and under its operator."""

        async def work(ctx: sg.Context, item):
            with self.holding("all", ctx.run_id, ctx.operator):
                await asyncio.sleep(seconds)
                if usage:
                    await ctx.usage(**usage)
            return item

        return work


def fan(agent, name="fan", **options):
    """A graph that maps an agent over its input, in an operator called `work`."""
    g = sg.Graph(name)
    g.output = g.map("work", agent, g.input.items, **options)
    return g


def items(count):
    return list(range(count))


async def failure_of(run):
    with pytest.raises(sg.RunFailed) as caught:
        await run.result()
    return caught.value


async def waits(run, operator=None):
    return [record.data for record in await all_records(run, "ResourceWaiting", operator)]


async def answer(run, decision="approve"):
    """Answer every open question."""
    for gate in (await run.snapshot()).gates:
        assert (await run.control(sg.AnswerGate(gate=gate.id, decision=decision))).applied
