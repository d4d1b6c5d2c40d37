"""A prediction is checked against a real run under the same limits."""

import asyncio
import random

import pytest
from debugging.common import record, research, sleeper
from pytest import approx

import streamgraph as sg
from streamgraph.testing import virtual_time


def random_dag(seed, priorities):
    dice, g, streams = random.Random(seed), sg.Graph("dag"), []
    for index in range(30):
        parents = dice.sample(streams, min(len(streams), dice.randrange(3)))
        agent = sleeper(dice.uniform(0.1, 5), name=f"agent{index}")
        needs = {"model": dice.choice([1, 2])} if dice.random() < 0.4 else None
        streams.append(g.task(f"t{index}", agent, *parents, needs=needs, priority=priorities.get(f"t{index}", 0)))
    return g


@pytest.mark.parametrize("seed", range(4))
@virtual_time
async def test_it_predicts_other_limits_and_priorities(db, read, seed):
    await record(db, random_dag(seed, {}), limits={"model": 100})
    for index, (limits, priorities) in enumerate(
        [
            ({"concurrency": 2, "model": 100}, {}),
            ({"concurrency": 8, "model": 2}, {}),
            ({"concurrency": 3, "model": 100}, {"t20": 5, "t3": -5}),
        ]
    ):
        await record(db, random_dag(seed, priorities), id=f"real{index}", limits=limits)
        real = read(f"real{index}").timeline().seconds
        assert read().whatif(limits, priorities=priorities).predicted.seconds == approx(real, rel=0.02)


@virtual_time
async def test_it_predicts_more_room_rates_and_retries(db, read):
    def graph():
        return research([], broken=[0], needs={"model": 1}, retry={"times": 1, "backoff": 0})

    await record(db, graph(), 8, limits={"model": 2})
    same = read().whatif()
    assert same.predicted.seconds == approx(same.recorded.seconds)
    assert same.limits == {"model": 2}
    assert any("model stays at 2" in it for it in same.assumptions)
    for id, pool in (("wide", 8), ("paced", {"rpm": 4})):
        await record(db, graph(), 8, id=id, limits={"model": pool})
        assert read().whatif({"model": pool}).predicted.seconds == approx(read(id).timeline().seconds, rel=0.01)


@virtual_time
async def test_the_losers_of_a_race_cost_nothing_if_they_never_start(db, read):
    async def judge(ctx: sg.Context, seconds: int) -> int:
        await ctx.usage(tokens=5)
        await asyncio.sleep(seconds)
        return seconds

    g = sg.Graph("race")
    g.output = g.quorum("two", g.map("judge", judge, g.input.items), k=2)
    await record(db, g, [1, 2, 9, 9])
    await record(db, g, [1, 2, 9, 9], id="real", limits={"concurrency": 1})
    forecast, real = read().whatif({"concurrency": 1}), read("real")
    assert (forecast.recorded.usage.tokens, forecast.predicted.usage.tokens) == (20, real.cost().total.usage.tokens)
    assert forecast.predicted.seconds == approx(real.timeline().seconds)
    assert any("same winners" in it for it in forecast.assumptions)


@virtual_time
async def test_a_suspension_is_left_out(db, read):
    async with sg.Host(db, shutdown_grace=0) as host:
        await host.start(research([]), 2, id="r")
        await asyncio.sleep(2)
    assert any("has not ended" in it for it in read().whatif().assumptions)
    await asyncio.sleep(3600)
    await record(db, research([]), 2)
    forecast = read().whatif()
    assert (forecast.recorded.seconds, forecast.predicted.seconds, read().timeline().seconds) == approx((5, 5, 5))


@virtual_time
async def test_limits_that_make_no_sense_are_refused(db, read):
    await record(db, research([], needs={"model": 2}), 2, limits={"model": 2})
    for limits, priorities, message in [
        ({"modle": 2}, {}, "Its limits are: concurrency, per_run, model"),
        ({"concurrency": 0}, {}, "greater than 0"),
        ({"model": 1}, {}, "research"),
        ({}, {"nope": 1}, "no operator 'nope'"),
        ({}, {"scope": "high"}, "whole number"),
    ]:
        with pytest.raises(sg.StreamgraphError, match=message):
            read().whatif(limits, priorities=priorities)
