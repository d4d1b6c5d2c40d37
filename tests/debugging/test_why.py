"""`why` for a run, an operator and an item, now and earlier."""

import asyncio
import json

import pytest
from debugging.common import ended, places, record, research, sleeper
from support import until

import streamgraph as sg
from streamgraph.testing import virtual_time


@virtual_time
async def test_a_failed_run_names_its_root_failure_and_waste(db, read):
    await record(db, research([], broken=[2], retry=1), 4, budget={"tokens": 1000})
    why = read().why()
    assert str(why) == "The run failed: research[2] failed: ValueError: no data for 2"
    assert places(why.ended_by) == [
        ("RunClosing", None, None),
        ("OperatorFailed", "research", None),
        ("ItemFailed", "research", "2"),
    ]
    assert [(it.operator, it.reason, it.spending.attempts) for it in why.wasted.shown] == [("research", "failed", 2)]
    assert why.wasted_total.usage.tokens == 200
    assert [(it.spent, it.left) for it in why.budget if it.unit == "tokens"] == [(510, 490)]
    assert [(it.action, it.subject) for it in why.openings.shown] == [("fork", "failed")]
    assert not why.interventions  # A retry is routine.

    report = read().why("report")
    assert report.summary == "report was blocked: research[2] failed: ValueError: no data for 2"
    assert report.independent_of.shown == ["owners"]
    item = read().why("research", "2")
    assert [it.type for it in item.started_by.shown] == [
        *("OperatorStarted", "AttemptFailed", "OperatorStarted", "OperatorCompleted", "OperatorStarted", "RunStarted")
    ]
    assert places(item.inputs) == [("OperatorCompleted", "scope", None)]
    assert not read().why("research", "1").interventions


@virtual_time
async def test_what_holds_work_up_is_followed_upstream(db, read):
    await record(db, research([], needs={"model": 1}), 3, limits={"model": 1})
    run = read()
    at = next(run.records(type="UsageReported", key="1")).position
    holds = [(it.operator, it.key, it.reason, it.on) for it in run.why("report", at=at).held_by.shown]
    assert holds == [
        ("report", None, "input", ("research",)),
        ("research", "1", "running", ()),
        ("research", None, "permit", ("model",)),
    ]
    assert run.why("research", "2", at=at).summary.startswith("research waits for a permit of model")
    assert run.why("research", "1", at=at).status == "running"
    assert run.why("research", "0", at=at).status == "completed"
    assert [(it.action, it.operator) for it in run.why(at=at).openings.shown] == [
        ("advise", "research"),
        ("revise", "report"),
    ]


@virtual_time
async def test_each_of_seven_slow_children_shows_its_time_and_last_activity(db, read):
    async def child(ctx: sg.Context, number: int) -> int:
        await asyncio.sleep(10 * (number + 1))
        await ctx.progress(f"step {number}")
        await asyncio.sleep(1000)
        return number

    g = sg.Graph("slow")
    g.map("child", child, g.input.items)
    async with sg.Host(db, shutdown_grace=0) as host:
        await host.start(g, list(range(7)), id="r")
        await asyncio.sleep(100)
        why, attempts = read().why("child"), read().snapshot().operators["child"].running
    for running in (
        [(it.since, it.last_activity) for it in why.held_by.shown],
        [(it.started, it.last_activity) for it in attempts],
    ):
        assert [round(why.time - since) for since, _ in running] == [70] * 7
        assert [round(active - since) for since, active in running] == [10, 20, 30, 40, 50, 60, 70]
    assert [it.progress for it in why.held_by.shown] == [f"step {number}" for number in range(7)]
    assert read().why().summary.startswith("The run is suspended")


@virtual_time
async def test_the_lineage_of_a_quorum_leaves_out_the_losers(db, read):
    async def judge(ctx: sg.Context, seconds: int) -> int:
        await ctx.usage(tokens=5)
        await asyncio.sleep(seconds)
        return seconds

    g = sg.Graph("race")
    g.task("aside", sleeper(1, tokens=7))
    g.output = g.quorum("two", g.map("judge", judge, g.input.items), k=2)
    await record(db, g, [9, 1, 8, 2])
    why = read().why()
    assert [(it.operator, it.keys) for it in why.lineage.shown] == [("two", []), ("judge", ["1", "3"])]
    wasted = {(it.operator, it.reason): it.spending.usage.tokens for it in why.wasted.shown}
    assert wasted == {("judge", "cancelled"): 10, ("aside", "unused"): 7}
    assert read().why("judge", "0").ended_by.shown[-1].operator == "two"


@virtual_time
async def test_a_skip_is_traced_to_the_branch_the_filter_or_the_person(db, read):
    g = sg.Graph("skips")
    way = g.route("way", g.input, branches={"big": sg.field() > 10}, default="small")
    g.task("after", sleeper(1), g.task("heavy", sleeper(1), way["big"]))
    g.task("picky", sleeper(1), way["small"].when(sg.field() == 0))
    g.task("ship", sleeper(1), g.gate("review", g.input))
    async with sg.Host(db) as host:
        run = await host.start(g, 3, id="r")
        gate = (await until(run, "GateOpened")).data["gate"]
        assert read().why("ship").summary == f"ship waits for review; review waits for an answer to {gate}."
        assert read().why().openings.shown[0].subject == gate
        await run.control(sg.AnswerGate(gate=gate, decision="reject", reason="too small"), actor=sg.Actor("user", "qa"))
        await ended(run)
    assert read().why("after").summary == "after was skipped: way chose the branch 'small'"
    assert read().why("picky").summary == "picky was skipped: its input from way did not pass its condition: 3"
    assert read().why("ship").summary == "ship was skipped: user qa sent reject (too small)"
    (answer,) = read().why("review").interventions.shown
    assert (answer.record.actor, answer.reason) == (sg.Actor("user", "qa"), "too small")


@virtual_time
async def test_interventions_effects_and_revisions(db, read):
    async def pay(ctx: sg.Context) -> str:
        await ctx.commit_effect("charge the card")
        await asyncio.sleep(5)
        return "paid"

    g = sg.Graph("steered")
    g.task("pay", pay)
    g.task("slow", sleeper(100))
    async with sg.Host(db) as host:
        run = await host.start(g, id="r")
        await until(run, "EffectCommitted")
        assert [it.operator for it in read().why().openings.shown] == ["slow"]
        spec = {"name": "extra", "kind": "task", "agent": "sleep", "inputs": ["pay"]}
        await run.control({"type": "add_operator", "operator": spec, "reason": "a receipt"})
        await run.control(sg.CancelOperator(operator="slow", reason="off topic"), actor=sg.Actor("supervisor"))
        await run.control(sg.CancelOperator(operator="slow"))
        await run.control(sg.Stop(reason="enough"))
        await ended(run)
    why = read().why()
    assert why.summary == "The run was cancelled: user sent stop (enough)"
    assert "charge the card" in why.effects.shown[0].detail
    assert "pay" not in [it.operator for it in why.wasted.shown]
    slow = read().why("slow")
    assert slow.summary == "slow was cancelled: supervisor sent cancel_operator (off topic)"
    assert [(it.record.actor.kind, bool(it.refusal)) for it in slow.interventions.shown] == [
        ("supervisor", False),
        ("user", True),
    ]
    _, second = read().revisions()
    assert (second.changes.added, second.reason, second.actor.kind) == (["extra"], "a receipt", "user")
    assert len(read().plan(at=second.position - 1)["operators"]) == 2


@virtual_time
async def test_answers_are_bounded_and_exist_at_every_position(db, read):
    await record(db, research([], broken=range(30)), 30)
    run = read()
    assert (run.why().failures.total, len(run.why().failures.shown)) == (30, 20)
    assert len(run.why(limit=None).failures.shown) == 30
    for at in range(1, run.position + 1):
        for answer in (
            run.why(at=at),
            run.timeline(at=at),
            run.cost(at=at),
            *([run.why("report", at=at)] if at > 1 else []),
        ):
            assert json.loads(json.dumps(answer.as_json()))["position"] == at


@virtual_time
async def test_bad_questions_get_clear_errors(db, read):
    await record(db, research([]), 2)
    for ask, message in [
        (lambda: read().why("nope"), "has no operator 'nope'. It has: scope"),
        (lambda: read().why("research", "7"), "has no item '7'. It has: 0, 1"),
        (lambda: read().why(None, "7"), "Name the operator"),
        *((lambda at=at: read().why(at=at), "Give one from 1 to") for at in (0, -1, 10**6, 10**30)),
    ]:
        with pytest.raises(sg.StreamgraphError, match=message):
            ask()


@virtual_time
async def test_markup_stays_text_in_a_notebook(db, read):
    g = sg.Graph("markup")
    g.output = g.task("echo", sleeper(0), g.input)
    await record(db, g, "<script>alert(1)</script>")
    html = read().why("echo")._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
