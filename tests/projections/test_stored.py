"""`sg.open` on the store of a real run."""

import pytest

import streamgraph as sg
from streamgraph.vocabulary.errors import RunFailed, RunNotFound, RunSuspended, StreamgraphError


async def invert(n: int) -> float:
    return 1 / n


async def total(numbers: list[float]) -> float:
    return sum(numbers)


def inverses(**options):
    g = sg.Graph("inverses")
    g.output = g.task("total", total, g.map("invert", invert, g.input.items, output=float, **options))
    return g


async def finish(db, graph, input):
    async with sg.Host(db) as host:
        run = await host.start(graph, input, id="r", owner="team")
        async for _ in run.records():
            pass
        return await run.snapshot()


async def test_a_stored_run_reads_as_the_live_one_did(tmp_path):
    live = await finish(tmp_path / "db", inverses(on_failure="partial"), [1, 0, 2])
    with sg.open(tmp_path / "db") as store:
        assert [info.id for info in store.runs(status="completed", owner="team")] == ["r"]
        run = store.get("r")
        assert run.snapshot() == run.snapshot(at=live.position) == live
        assert (run.result(), live.totals.failures) == (1.5, 1)
        assert [record.position for record in run.records(after=3)] == [*range(4, live.position + 1)]
        assert [spec["name"] for spec in run.plan()["operators"]] == ["invert", "total"]
        outcomes = sorted(run.outcomes("invert"), key=lambda outcome: outcome.key)
        assert [(each.status, each.value) for each in outcomes] == [
            ("completed", 1),
            ("failed", None),
            ("completed", 0.5),
        ]
        with pytest.raises(StreamgraphError, match="invert, total"):
            run.outcomes("other")
        with pytest.raises(RunNotFound):
            store.get("other")


async def test_an_artifact_names_its_schema_and_sources(tmp_path):
    await finish(tmp_path / "db", inverses(), [2])
    with sg.open(tmp_path / "db") as store:
        run = store.get("r")
        item, whole = run.artifacts()
        assert (item.run, item.revision, item.attempt, item.schema, item.value) == ("r", 1, 1, {"type": "number"}, 0.5)
        assert {record.operator for record in run.records() if record.position in whole.sources} == {"invert"}
        assert run.artifacts("total") == [whole]


async def test_a_failed_run_has_no_result_and_its_retries_are_in_the_audit(tmp_path):
    await finish(tmp_path / "db", inverses(retry={"times": 2, "backoff": 0.0}), [0])
    with sg.open(tmp_path / "db") as store:
        run = store.get("r")
        with pytest.raises(RunFailed, match="division by zero"):
            run.result()
        retries = run.audit()
        assert [(each.actor.kind, each.record.type) for each in retries] == [("policy", "AttemptFailed")] * 2
        assert "division by zero" in retries[0].reason


async def test_a_run_that_has_not_ended_is_suspended_once_its_host_has_left(tmp_path):
    g = sg.Graph("gated")
    g.output = g.gate("review", g.input)
    async with sg.Host(tmp_path / "db") as host:
        await host.start(g, "draft", id="r")
        with sg.open(tmp_path / "db") as store:
            assert not store.get("r").snapshot().suspended
    with sg.open(tmp_path / "db") as store:
        snapshot = store.get("r").snapshot()
        assert (snapshot.suspended, snapshot.gates[0].subject) == (True, "draft")
        with pytest.raises(RunSuspended):
            store.get("r").result()
