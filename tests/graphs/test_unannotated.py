import streamgraph as sg


async def test_outcomes_arrive_as_such_without_an_annotation(db):
    g = sg.Graph("g")
    shares = g.map("share", lambda number: 6 // number, g.input.items)
    statuses = g.task("statuses", lambda outcomes: [each.status for each in outcomes], g.all_settled("all", shares))
    codes = g.map("codes", lambda failure: failure["code"], shares.failure)
    g.output = g.task("both", lambda *lists: list(lists), statuses, codes)
    async with sg.Host(db) as host:
        run = await host.start(g, [2, 0])
        assert await run.result() == [["completed", "failed"], ["exception"]]
        first, second = [each async for each in run.outcomes("share")]
        assert [each async for each in run.outcomes("share", after=first.position)] == [second]


async def test_a_verifier_may_give_the_bare_verdict(db):
    async def judge(artifact: int) -> str:
        return "pass"

    g = sg.Graph("g")
    g.output = g.verify("check", judge, g.input)
    async with sg.Host(db) as host:
        assert await (await host.start(g, 1)).result() == sg.Verified("pass", [], 1)


async def test_a_loop_whose_condition_never_holds_fails(db):
    g = sg.Graph("g")
    g.output = g.loop("count", lambda number: number + 1, g.input, until=sg.field() >= 30)
    async with sg.Host(db) as host:
        (outcome,) = [each async for each in (await host.start(g, 0)).outcomes("count")]
    assert (outcome.status, outcome.code) == ("failed", "max_rounds")
