"""Subscriptions: every record once, in order, from any position."""

import asyncio

import httpx
from server.parts import approval, at_gate, client, events_in, finished

import streamgraph as sg
from streamgraph.server import Caller, create_app


def positions(response):
    return [int(id) for name, id, data in events_in(response.text) if name == "record" and data["position"] == int(id)]


async def test_it_resumes_from_any_position_with_no_gap_or_repeat(db):
    async with sg.Host(db) as host:
        last = (await (await finished(host, "r", 60)).snapshot()).position
    async with client(db) as api:
        for after in (0, 1, 199, 200, last - 1, last, last + 5):
            by_query = await api.get("/runs/r/events", params={"after": after})
            by_header = await api.get("/runs/r/events", params={"after": 3}, headers={"Last-Event-ID": str(after)})
            assert positions(by_query) == positions(by_header) == list(range(after + 1, last + 1))
            name, _, head = events_in(by_query.text)[-1]
            assert (name, head["position"], head["status"]) == ("end", last, "completed")


async def test_many_follow_a_live_run_and_one_too_many_is_told_so_until_a_place_is_free(db):
    async with sg.Host(db) as host, client(db, max_subscribers=20) as api:
        run = await at_gate(host, "r")
        requests = [asyncio.create_task(api.get("/runs/r/events")) for _ in range(21)]
        (refused,), following = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
        assert refused.result().status_code == 429
        await run.control(await approval(run))
        await run.result()
        expected = list(range(1, (await run.snapshot()).position + 1))
        assert [positions(await each) for each in following] == [expected] * 20
        assert positions(await api.get("/runs/r/events")) == expected


async def test_one_that_stalls_delays_nobody_and_then_misses_nothing(db):
    app, stalled, go_on = create_app(db, lambda request: Caller()), asyncio.Event(), asyncio.Event()

    async def network(scope, receive, send):
        async def clogged(message):
            if scope["query_string"] == b"slow" and message.get("body"):
                stalled.set()
                await go_on.wait()
            await send(message)

        await app(scope, receive, clogged)

    web = httpx.AsyncClient(transport=httpx.ASGITransport(network), base_url="http://localhost/api/runs/r")
    async with sg.Host(db) as host, web:
        run = await at_gate(host, "r")
        slow, quick = (asyncio.create_task(web.get(path)) for path in ("/events?slow", "/events"))
        await stalled.wait()
        await run.control(await approval(run))
        seen = positions(await quick)
        assert seen == list(range(1, (await run.snapshot()).position + 1)) and not slow.done()
        go_on.set()
        assert positions(await slow) == seen


async def test_one_owner_cannot_take_the_places_of_the_others(db):
    app = create_app(db, lambda request: Caller(owner=request.headers["owner"]), max_subscribers=4)
    web = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost/api/runs")
    async with sg.Host(db) as host, web:
        run = await at_gate(host, "theirs", owner="north")
        await finished(host, "ours", owner="south")
        greedy = [asyncio.create_task(web.get("/theirs/events", headers={"owner": "north"})) for _ in range(5)]
        await next(asyncio.as_completed(greedy))
        assert positions(await web.get("/ours/events", headers={"owner": "south"}))
        await run.control(await approval(run))
        assert sorted([(await each).status_code for each in greedy]) == [200, 200, 429, 429, 429]
