"""Stores that are empty, restored or in PostgreSQL, and the files that an export must leave alone."""

import asyncio

import postgres
import pytest
from server.parts import approval, at_gate, client, events_in, everything, finished, get

import streamgraph as sg
from streamgraph.log import open_store
from streamgraph.replay import restore
from streamgraph.server import export_html

server = pytest.fixture(postgres.for_tests, scope="module", name="server")


async def test_a_store_without_runs_has_empty_lists(db):
    open_store(db, write=True).close()
    async with client(db) as api:
        assert await everything(api, "/runs") == await everything(api, "/inbox") == []
        assert (await api.get("/runs/r/events")).status_code == 404


async def test_a_restored_run_is_found_by_its_status(db, tmp_path):
    async with sg.Host(db) as host:
        await at_gate(host, "r")
    with sg.open(db) as store:
        store["r"].export(tmp_path / "r.jsonl")
    with open_store(tmp_path / "theirs.db", write=True) as store:
        restore(store, tmp_path / "r.jsonl")
    async with client(tmp_path / "theirs.db") as api:
        assert [run["id"] for run in await everything(api, "/runs", status="exported")] == ["r"]
        assert await everything(api, "/inbox") == []


async def test_runs_in_postgresql_are_read_followed_controlled_and_forked(server):
    async with sg.Host(server.url()) as host, client(server.url()) as api:
        await finished(host, "done")
        run = await at_gate(host, "open")
        assert [it["run"]["id"] for it in await everything(api, "/inbox")] == ["open"]
        assert (await get(api, "/runs/done/operator", operator="square"))["operator"]["items"]["failed"] == 1
        following = asyncio.create_task(api.get("/runs/open/events"))
        assert (await api.post("/runs/open/controls", json=[await approval(run)])).json()["applied"]
        events = events_in((await following).text)
        head = (await get(api, "/runs/open/snapshot"))["head"]
        assert [int(id) for name, id, _ in events if name == "record"] == list(range(1, head + 1))
        assert (events[-1][0], events[-1][2]["status"]) == ("end", "completed")
        fork = (await api.post("/runs/done/forks", json={"redo": "failed"})).json()
        assert [it["id"] for it in await everything(api, "/runs", limit=1)] == [fork["id"], "open", "done"]
        assert (await get(api, f"/runs/{fork['id']}"))["suspended"]


async def test_an_exported_page_replaces_only_an_earlier_one(db, tmp_path):
    async with sg.Host(db) as host:
        await finished(host, "r")
    (own := tmp_path / "index.html").write_text("<!doctype html><p>Mine</p>")
    for path in (own, db):
        before = path.read_bytes()
        with pytest.raises(sg.StreamgraphError, match="left alone"):
            export_html(db, "r", path)
        assert path.read_bytes() == before
    for _ in range(2):
        export_html(db, "r", tmp_path / "r.html")


@pytest.mark.parametrize("export", ["earlier.jsonl", "bare.jsonl"])
async def test_a_run_that_is_deleted_and_restored_is_shown_as_it_is_now(tmp_path, export):
    db = tmp_path / "runs.db"  # Not the fixture, which would replay it.
    async with sg.Host(db) as host:
        run = await at_gate(host, "r", "a secret")
        with sg.open(db) as store:
            store["r"].export(tmp_path / "earlier.jsonl")
            await run.control(await approval(run))
            await run.result()
            store["r"].export(tmp_path / "bare.jsonl", payloads=False)

    async def shown(api):
        return await get(api, "/runs/r/snapshot"), await everything(api, "/runs/r/records")

    async with client(db) as api, client(db) as fresh:
        before = await shown(api)
        with open_store(db, write=True) as store:
            store.delete(["r"])
            restore(store, tmp_path / export)
        assert await shown(api) == await shown(fresh) != before
