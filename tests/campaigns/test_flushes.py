"""A kill seldom lands between an early acknowledgement and the sync, so this looks there directly."""

import streamgraph as sg


async def test_a_flush_and_an_effects_intent_are_on_disk_when_they_return(db):
    def last_stored(ctx):
        with sg.open(db) as runs:
            return [record.type for record in runs[ctx.run_id].records()][-1]

    async def agent(ctx):
        seen = []
        for n in range(5):
            await ctx.emit(n)
            await ctx.flush()
            seen.append(last_stored(ctx))
            await ctx.commit_effect("send")
            seen.append(last_stored(ctx))
        return seen

    g = sg.Graph("flushes")
    g.output = g.task("agent", agent)
    async with sg.Host(db) as host:
        assert await (await host.start(g)).result() == ["MessageProduced", "EffectCommitted"] * 5
