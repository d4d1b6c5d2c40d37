import asyncio

import pytest
from support import all_records

import streamgraph as sg
from streamgraph.testing import virtual_time


@pytest.mark.parametrize("policy", ["block", "partial"])
@pytest.mark.parametrize("effect", ["none", "external"])
@virtual_time
async def test_redoing_a_panels_failures_leaves_its_other_decisions_alone(db, policy, effect):
    broken, published = {3, 7}, []

    def judge(name, seconds):
        async def vote(number):
            await asyncio.sleep(seconds)
            if number in broken:
                raise ConnectionError
            return name

        return vote

    async def publish(ctx, votes):
        published.append(ctx.key)
        return "".join(votes)

    g = sg.Graph("panel")
    votes = [g.map(name, judge(name, seconds), g.input.items) for name, seconds in [("a", 3), ("b", 2), ("c", 1)]]
    agreed = g.quorum("agreed", *votes, k=2, per_key=True, on_failure=policy)
    g.output = g.map("publish", publish, agreed, effect=effect)
    async with sg.Host(db, graphs=[g]) as host:
        run = await host.start(g, list(range(10)))
        await all_records(run)
        for mended in (3, 7):
            broken.remove(mended)
            published.clear()
            run = await host.fork(run.id, redo="failed")
            await all_records(run)
            assert published == [str(mended)]
        assert await run.result() == ["cb"] * 10
