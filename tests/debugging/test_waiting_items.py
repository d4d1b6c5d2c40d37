import asyncio

from support import until

import streamgraph as sg
from streamgraph.testing import virtual_time


@virtual_time
async def test_an_item_that_waits_to_retry_and_one_behind_it_each_have_their_reason(db):
    async def work(ctx, item):
        await asyncio.sleep(1 + item)
        if item == 0 and ctx.attempt == 1:
            raise ValueError("once")

    g = sg.Graph("g")
    g.map("work", work, g.input.items, needs={"models": 1}, retry={"times": 1, "backoff": 100})
    async with sg.Host(db, limits={"models": 2}) as host:
        run = await host.start(g, [0, 1, 2, 3, 4], id="r")
        failed = await until(run, "AttemptFailed")
        await run.result()
    with sg.open(db) as store:
        reasons = {
            key: [hold.reason for hold in store["r"].why("work", key, at=failed.position + 1).held_by.shown]
            for key in "04"
        }
    assert reasons == {"0": ["retry"], "4": ["permit"]}
