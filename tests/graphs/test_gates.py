"""A person's answer is attributed, bound to what was shown, and can come at any time from anywhere."""

import asyncio
import sys

import pytest
from graphs.helpers import (
    after,
    answer,
    apply,
    ended,
    gather,
    later,
    noting,
    recorded,
    refusal,
    result_of,
    running,
    same,
    starts,
    statuses,
    took,
)
from support import until

import streamgraph as sg
from streamgraph.testing import virtual_time


def gated(**options):
    g = sg.Graph("g")
    g.output = g.task("act", same, g.gate("ask", g.input, **options))
    return g


@virtual_time
async def test_each_item_is_a_question_and_a_rejection_skips_that_item(db):
    g = sg.Graph("g")
    g.output = g.task("act", same, g.gate("ask", g.input.items, prompt="Send it?"))
    async with running(db, g, ["a", "b", "c"]) as run:
        a, b, c = gates = (await later(run)).gates
        assert [(gate.subject, gate.prompt) for gate in gates] == [(each, "Send it?") for each in "abc"]
        await apply(run, sg.AnswerGate(gate=c.id, decision="supply", value="C"))
        await apply(run, sg.AnswerGate(gate=b.id, decision="reject"))
        await apply(run, sg.AnswerGate(gate=a.id, decision="approve"))
        assert await run.result() == ["a", "C"]


@virtual_time
async def test_an_answer_that_names_no_open_gate_is_refused(db):
    g = sg.Graph("g")
    g.all_settled("both", g.gate("one", g.input), g.gate("two", g.input))
    async with running(db, g) as run:
        gates = (await later(run)).gates
        await refusal(run, {"type": "answer_gate", "decision": "approve"})
        reason = await refusal(run, {"type": "answer_gate", "gate": "one", "decision": "approve"})
        assert [gate.id in reason for gate in gates] == [True, True]
        assert (await later(run)).gates == gates
        await apply(run, sg.AnswerGate(gate=gates[0].id, decision="reject"))
        await refusal(run, sg.AnswerGate(gate=gates[0].id, decision="approve"))


@virtual_time
async def test_only_an_approver_may_answer_and_the_answer_names_them(db):
    async with running(db, gated(approvers=["release-manager"]), "v2") as run:
        (gate,) = (await later(run)).gates
        for actor in (None, "intern", "supervisor", sg.Actor("supervisor", "release-manager")):
            assert "only" in await refusal(run, sg.AnswerGate(gate=gate.id, decision="approve"), actor)
        await answer(run, actor="release-manager")
        assert (await until(run, "GateAnswered")).actor == sg.Actor("user", "release-manager")
        assert await run.result() == "v2"


@virtual_time
async def test_supplied_input_must_fit_the_gates_type(db):
    async with running(db, gated(output=int), "How many?") as run:
        (gate,) = (await later(run)).gates
        for fields in ({"decision": "approve"}, {"decision": "supply"}, {"decision": "supply", "value": "three"}):
            await refusal(run, sg.AnswerGate(gate=gate.id, **fields))
        await answer(run, "supply", value=3)
        assert await run.result() == 3


@virtual_time
async def test_a_gates_result_is_decoded_to_the_type_that_it_asked_for(db):
    async def question() -> str:
        return "How many?"

    g = sg.Graph("g")
    g.output = g.gate("ask", g.task("question", question), output=int)
    async with running(db, g) as run:
        await answer(run, "supply", value=3)
        assert await run.result() == 3


@pytest.mark.parametrize(
    ("default", "ask", "act"),
    [("approve", "completed", "completed"), ("reject", "skipped", "skipped"), (None, "failed", "blocked")],
)
@virtual_time
async def test_a_deadline_outlasts_a_restart_and_then_takes_the_default(db, default, ask, act):
    g = gated(deadline=100, default=default)
    async with running(db, g) as run:
        await later(run, 40)
    await asyncio.sleep(30)
    end = await ended(db, g)
    assert (statuses(end), took(end), end.gates) == ({"ask": ask, "act": act}, 100, [])
    assert [each["actor"]["kind"] for each in recorded(db, "GateAnswered")] == ["policy"] * bool(default)


@virtual_time
async def test_a_waiting_gate_holds_no_permit_and_no_task(db):
    g = sg.Graph("g")
    g.gate("ask", g.input.items)
    g.task("work", after(1, 1))
    async with running(db, g, list(range(200)), host={"limits": {"concurrency": 1}}) as run:
        now = await later(run, 2)
        assert (len(now.gates), now.operators["work"].status) == (200, "completed")
        assert len(asyncio.all_tasks()) < 10


@virtual_time
async def test_restarts_repeat_neither_the_send_nor_the_question(db):
    g, sent = sg.Graph("g"), []
    g.output = g.gate("ask", g.task("send", noting(sent, effect="external"), g.input))
    for _ in range(2):
        async with running(db, g, "hello") as run:
            (asked,) = (await later(run)).gates
        await asyncio.sleep(7 * 86400)
    async with running(db, g, "hello") as run:
        assert await answer(run) == asked
        assert await run.result() == "hello"
    assert (sent, len(recorded(db, "GateOpened"))) == (["hello"], 1)


@pytest.mark.parametrize("live", [True, False], ids=["live", "suspended"])
async def test_another_process_can_answer(db, live):
    async def approve():
        command = ["control", "r", "approve", opened.data["gate"], "--db", str(db), "--as", "reviewer"]
        process = await asyncio.create_subprocess_exec(sys.executable, "-m", "streamgraph", *command)
        assert await process.wait() == 0

    g = gated(approvers=["reviewer"])
    async with running(db, g, "v2") as run:
        opened = await until(run, "GateOpened")
        if live:
            await approve()
            await run.result()
    if not live:
        await approve()
    assert await result_of(db, g, "v2") == "v2"


@pytest.mark.parametrize("actor", ["user", "supervisor"])
@pytest.mark.parametrize("operator", ["input", "ask", "act"])
@virtual_time
async def test_an_approval_does_not_carry_over_to_another_artifact(db, operator, actor):
    async with running(db, gated(), "v1") as run:
        await apply(run, sg.PauseSubgraph(operator="act"))
        first = await answer(run)
        await apply(run, sg.ReplaceInput(operator=operator, value="v2"), actor)
        await apply(run, sg.ResumeSubgraph())
        await refusal(run, sg.AnswerGate(gate=first.id, decision="approve"))
        assert not starts(db)
        assert (await answer(run)).subject == await run.result() == "v2"


@virtual_time
async def test_replacing_an_artifact_withdraws_its_question(db):
    async with running(db, gated(), "v1") as run:
        (first,) = (await later(run)).gates
        await apply(run, sg.ReplaceInput(value="v2"))
        await refusal(run, sg.AnswerGate(gate=first.id, decision="approve"))
        assert (await answer(run)).subject == "v2"


@virtual_time
async def test_a_supervisor_that_changes_another_input_of_guarded_work_voids_the_approval(db):
    g = sg.Graph("g")
    g.output = g.task("send", gather, g.gate("ask", g.input), g.task("to", after(50, "team")))
    async with running(db, g, "memo") as run:
        await answer(run)
        await apply(run, sg.ReplaceInput(operator="send", index=1, value="everyone"), "supervisor")
        await later(run)
        assert not starts(db)["send"]
        await answer(run)
        assert await run.result() == ["memo", "everyone"]
