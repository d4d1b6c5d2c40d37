"""A long-lived host: adopting, parking, finding, stopping, archiving and deleting runs."""

import asyncio
import gc
from dataclasses import dataclass

import pytest
from service.parts import Gauge, answer, failure_of, fan, items
from support import all_records, until

import streamgraph as sg
from streamgraph.kernel import Kernel
from streamgraph.testing import virtual_time


async def echo(value):
    return value


async def shout(value):
    return value.upper()


def gated(then=echo, **options):
    g = sg.Graph("gated")
    g.output = g.task("then", then, g.gate("ask", g.input), **options)
    return g


async def approved(run):
    await answer(run)
    return await run.result()


async def test_orphans_are_adopted_at_the_start_and_only_those_of_its_graphs(db):
    other = sg.Graph("other")
    other.gate("ask", other.input)
    async with sg.Host(db) as host:
        await host.start(gated(), "x", id="mine")
        await host.start(other, "x", id="foreign")
    async with sg.Host(db, graphs=[gated()]) as host:
        assert {each.id for each in await host.runs() if each.coordinator} == {"mine"}
        assert await approved(await host.get("mine")) == "x"


async def test_a_running_host_adopts_what_another_leaves_and_no_sooner(db):
    async with sg.Host(db, graphs=[gated()]) as heir:
        async with sg.Host(db) as first:
            await first.start(gated(), "x", id="r")
            run = await heir.get("r")
            assert (await run.control(sg.ReportPartialResult(value=1))).applied
        left = await until(run, "RunSuspended")
        assert (await until(run, "RunResumed")).position > left.position
        assert await approved(run) == "x"


async def test_a_control_that_races_with_adoption_leaves_no_orphan(db):
    async with sg.Host(db, graphs=[gated()]) as heir:
        async with sg.Host(db) as first:
            await first.start(gated(), "x", id="r")
            run = await heir.get("r")
            (gate,) = (await run.snapshot()).gates
        assert (await run.control(sg.AnswerGate(gate=gate.id, decision="approve"))).applied
        assert await run.result() == "x"


async def test_after_a_deploy_runs_keep_their_plans_and_one_that_lacks_an_agent_is_parked(db):
    def version(legacy):
        g = sg.Graph("gated")
        g.output = g.task("then", echo, g.gate("ask", g.task("first", legacy, g.input)))
        return g

    async def legacy(value):
        if value == "slow":
            await proceed.wait()
        return value

    proceed = asyncio.Event()
    async with sg.Host(db, shutdown_grace=0) as host:
        runs = [await host.start(version(legacy), id, id=id) for id in ("a", "b", "slow")]
        for run in runs[:2]:
            await until(run, "GateOpened")
    new = sg.Graph("gated")
    new.output = new.task("loud", shout, new.task("then", echo, new.input))
    async with sg.Host(db, graphs=[new]) as host:
        assert [await approved(await host.get(id)) for id in "ab"] == ["a", "b"]
        assert await (await host.start(new, "c")).result() == "C"
        parked = await host.get("slow")
        assert "'legacy'" in (await parked.snapshot()).parked
        with pytest.raises(sg.RunSuspended, match="legacy"):
            await parked.result()
        proceed.set()
        async with sg.Host(db, graphs=[new], agents={"legacy": legacy}):
            await until(parked, "GateOpened")
            assert (await parked.snapshot()).parked is None
            assert await approved(parked) == "slow"


async def test_a_value_that_no_longer_decodes_parks_its_run_until_the_code_fits(db):
    @dataclass
    class Before:
        title: str

    @dataclass
    class After:
        title: str
        author: str

    def version(type):
        async def write(title) -> type:
            return Before(title)

        async def publish(draft: type):
            return draft.title

        g = sg.Graph("gated")
        g.output = g.task("publish", publish, g.gate("ask", g.task("write", write, g.input)))
        return g

    async with sg.Host(db) as host:
        await until(await host.start(version(Before), "x", id="r"), "GateOpened")
    async with sg.Host(db, graphs=[version(After)]) as host:
        with pytest.raises(sg.RunSuspended, match="author"):
            await approved(await host.get("r"))
    with sg.open(db) as store:
        assert "author" in store.runs()[0].parked
    async with sg.Host(db, graphs=[version(Before)]) as host:
        assert await (await host.get("r")).result() == "x"


async def test_a_run_parked_for_a_pool_goes_on_once_the_pool_is_declared(db):
    g = gated(needs={"model": 1})
    async with sg.Host(db, limits={"model": 1}) as host:
        await host.start(g, "x", id="r")
    async with sg.Host(db, graphs=[g]) as host:
        run = await host.get("r")
        assert "'model'" in (await run.snapshot()).parked
        host.set_limits({"model": 1})
        assert await approved(run) == "x"


async def test_runs_are_found_by_status_owner_and_labels_from_any_host(db):
    async with sg.Host(db) as host, sg.Host(db) as other:
        await host.start(gated(), 1, id="a", owner="acme", labels={"env": "prod", "team": "x"})
        await host.start(gated(), 1, id="b", owner="acme", labels={"env": "test"})
        await approved(await host.start(gated(), 1, id="c", labels={"env": "prod"}))

        async def found(**filters):
            return "".join(each.id for each in await other.runs(**filters))

        assert [await found(), await found(limit=1), await found(owner="acme")] == ["cba", "c", "ba"]
        assert await found(labels={"env": "prod"}) == "ca"
        assert await found(labels={"env": "prod", "team": "x"}) == "a"
        assert await found(status="completed", labels={"env": "prod"}) == "c"
        assert await found(owner="' OR 1=1 --") == ""
        assert await (await other.get("c")).result() == 1
        with pytest.raises(sg.RunNotFound, match="nobody"):
            await other.get("nobody")


@pytest.mark.parametrize(
    "bad", [{"owner": 7}, {"owner": 0}, {"owner": ""}, {"labels": {"n": 0}}, {"labels": {"n": None}}, {"labels": ["a"]}]
)
async def test_a_bad_owner_or_label_starts_nothing(db, bad):
    async with sg.Host(db) as host:
        with pytest.raises(sg.BadValue, match=r"owner|label"):
            await host.start(gated(), 1, **bad)
        assert await host.runs() == []


async def test_a_known_id_does_not_hand_one_owner_the_run_of_another(db):
    async with sg.Host(db) as host:
        await host.start(gated(), 1, id="r", owner="acme")
        with pytest.raises(sg.RunConflict, match="owner"):
            await host.start(gated(), 1, id="r", owner="rival")


async def test_stop_all_reaches_an_owners_runs_wherever_they_are(db):
    async with sg.Host(db) as host:
        await host.start(gated(shout), "x", id="orphan", owner="acme")
    async with sg.Host(db) as host, sg.Host(db) as other:
        await host.start(gated(), "x", id="here", owner="acme")
        await other.start(fan(Gauge().agent(1000)), items(3), id="there", owner="acme")
        await approved(await host.start(gated(), "x", id="done", owner="acme"))
        spared = await host.start(gated(), "x", owner="rival")
        stopped = await host.stop_all("acme", "account closed")
        assert sorted(stopped) == ["here", "orphan", "there"]
        for id in stopped:
            assert (await failure_of(await host.get(id))).status == "cancelled"
        assert await approved(spared) == "x"
        with pytest.raises(sg.BadValue, match="owner"):
            await host.stop_all(None)


async def test_archived_runs_are_stopped_and_hidden_but_can_be_read(db):
    async with sg.Host(db) as host:
        await approved(await host.start(gated(), "x", id="done", owner="acme"))
        await host.start(fan(Gauge().agent(1000)), items(3), id="busy", owner="acme")
        await host.start(gated(), "x", id="spared")
        assert sorted(await host.archive_all("acme")) == ["busy", "done"]
        assert [each.id for each in await host.runs()] == ["spared"]
        assert len(await host.runs(archived=True)) == 2
        assert await (await host.get("done")).result() == "x"
        assert (await failure_of(await host.get("busy"))).status == "cancelled"


async def test_delete_takes_ended_runs_and_the_payloads_that_only_they_have(db):
    private, shared = "private " * 500, "shared " * 500
    async with sg.Host(db) as host:
        for id, value in {"a": private, "b": shared, "c": shared}.items():
            await approved(await host.start(gated(), value, id=id))
        await host.start(gated(), "x", id="live")
        with pytest.raises(sg.StreamgraphError, match="live"):
            await host.delete(["a", "live"])
        assert len(await host.runs()) == 4
        await host.delete(["a", "b"])
        with pytest.raises(sg.RunNotFound):
            await host.get("a")
        assert await (await host.get("c")).result() == shared
        assert await approved(await host.start(gated(), "again", id="a")) == "again"
    assert b"private private" not in db.read_bytes()


async def test_a_reused_id_shows_nothing_of_the_run_that_another_host_deleted(db):
    async with sg.Host(db) as host, sg.Host(db) as janitor:
        old = await host.start(gated(), "old", id="r")
        await approved(old)
        await janitor.delete(["r"])
        new = await host.start(gated(), "new", id="r")
        assert await approved(new) == "new"


@virtual_time
async def test_ended_runs_leave_the_hosts_memory(db):
    def kernels():
        gc.collect()
        return sum(type(each) is Kernel for each in gc.get_objects())

    g = fan(Gauge().agent(tokens=1), needs={"model": 1}, timeout=3600)
    before = kernels()
    async with sg.Host(db, limits={"model": {"concurrency": 2, "tpm": 6000}}, graphs=[g]) as host:
        runs = [await host.start(g, items(3), owner="a", budget={"seconds": 3600}) for _ in range(20)]
        for run in runs[10:]:
            await run.control(sg.Stop())
        for run in runs:
            await all_records(run)
        assert kernels() == before


async def test_a_handle_on_a_deleted_run_is_not_given_out_for_its_successor(db):
    async with sg.Host(db) as host, sg.Host(db) as other:
        old = await host.start(gated(), "old", id="r")
        await approved(old)
        await other.delete(["r"])
        await approved(await other.start(gated(), "new", id="r"))
        assert await (await host.get("r")).result() == "new"


@pytest.mark.parametrize("turns", range(3))
@virtual_time
async def test_a_request_that_is_cancelled_as_it_resumes_a_run_does_not_strand_it(db, turns):
    async with sg.Host(db) as host:
        await host.start(gated(), "x", id="r")
    async with sg.Host(db) as host:
        request = asyncio.create_task(host.resume("r", gated()))
        await asyncio.sleep(0)
        for _ in range(turns):
            await host.runs()
        request.cancel()
        await asyncio.sleep(1)
        run = await host.get("r")
        assert (await run.snapshot()).suspended or await asyncio.wait_for(until(run, "RunResumed"), 1)


async def test_two_versions_of_a_graph_serve_the_runs_of_both(db):
    async with sg.Host(db) as host:
        await host.start(gated(echo), "x", id="old")
        await host.start(gated(shout), "x", id="new")
    async with sg.Host(db, graphs=[gated(echo), gated(shout)]) as host:
        assert [await approved(await host.get(id)) for id in ("old", "new")] == ["x", "X"]


async def test_a_mistyped_status_or_id_is_an_error_and_not_an_empty_answer(db):
    async with sg.Host(db) as host:
        with pytest.raises(sg.BadValue, match="runing"):
            await host.runs(status="runing")
        with pytest.raises(sg.BadValue, match="id"):
            await host.get(None)


def panel(*names, shape="closure"):
    def judge(name):
        async def vote(value):
            return name

        return vote if shape == "closure" else lambda value: name

    g = sg.Graph("panel")
    asked = g.gate("ask", g.input)
    g.output = g.all_settled("votes", *(g.task(name, judge(name), asked) for name in names))
    return g


@pytest.mark.parametrize("shape", ["closure", "lambda"])
@pytest.mark.parametrize("deployed", [["new", "strict", "mild"], ["mild", "strict"], ["mild"]])
async def test_no_deploy_gives_an_operator_the_function_of_its_namesake(db, shape, deployed):
    old, new = panel("strict", "mild", shape=shape), panel(*deployed, shape=shape)
    async with sg.Host(db) as host:
        await until(await host.start(old, id="r"), "GateOpened")
    async with sg.Host(db, graphs=[new] if "strict" in deployed else [old, new]) as host:
        assert [vote.value for vote in await approved(await host.get("r"))] == ["strict", "mild"]


@pytest.mark.parametrize("effect", ["none", "external"])
async def test_a_function_that_now_needs_more_inputs_parks_its_run(db, effect):
    def version(agent, inputs):
        g = sg.Graph("gated")
        g.output = g.task("pay", agent, *[g.gate("ask", g.input)] * inputs, effect=effect)
        return g

    old, new = version(lambda a: a, 1), version(lambda a, b: a, 2)
    async with sg.Host(db) as host:
        await until(await host.start(old, "paid", id="r"), "GateOpened")
    async with sg.Host(db, graphs=[new]) as host:
        with pytest.raises(sg.RunSuspended, match="takes 2 input"):
            await approved(await host.get("r"))
    async with sg.Host(db, graphs=[old]) as host:
        assert await (await host.get("r")).result() == "paid"
