"""Wakes, deadlines and fallbacks, and supervisors that misbehave."""

import asyncio
import contextlib

import pytest
from support import all_records, commits, crashed_copy, now, until

import streamgraph as sg
from streamgraph.testing import virtual_time

NOTE = {"type": "report_partial_result", "value": "so far"}


def sleeper(seconds):
    async def sleep() -> int:
        await asyncio.sleep(seconds)
        return seconds

    return sleep


async def broken():
    raise ValueError("no luck")


async def hang(turn):
    await asyncio.Event().wait()


def watched(supervisor, *seconds, **settings):
    g = sg.Graph("watched", objective="Wait well.")
    for each in seconds:
        g.output = g.task(f"t{each}", sleeper(each))
    g.supervise(supervisor, **settings)
    return g


def escalating(supervisor, *seconds, **settings):
    g = watched(supervisor, *seconds, **settings)
    g.task("broken", broken, on_failure="supervisor")
    return g


async def finished(db, g, **options):
    async with sg.Host(db, deps="clients") as host:
        run = await host.start(g, id="r", **options)
        return await all_records(run)


def only(records, type):
    return [record for record in records if record.type == type]


def topics(digest):
    return [(signal.topic, signal.operator) for signal in digest.signals]


@virtual_time
async def test_children_that_end_during_a_turn_make_one_further_wake(db):
    turns = []

    async def supervisor(turn):
        turns.append((now(), turn.settled, topics(turn)))
        assert (turn.objective, turn.deps, turn.run_id) == ("Wait well.", "clients", "r")
        await asyncio.sleep(10)

    records = await finished(db, watched(supervisor, 1, 2, 3))
    assert turns == [
        (1, False, [("completed", "t1")]),
        (11, True, [("quiescent", None), ("completed", "t2"), ("completed", "t3")]),
    ]
    assert [each.time - records[0].time for each in only(records, "OperatorCompleted")] == [1, 2, 3]
    assert not any(each.error for each in only(records, "TurnEnded"))


@virtual_time
async def test_a_crash_at_any_commit_applies_each_control_once(db, tmp_path):
    deliveries = []

    async def supervisor(turn):
        if turn.number == 1:
            deliveries.append(turn.number)
            add = {"name": "more", "kind": "task", "agent": turn.agents[0]}
            receipts = [
                await turn.control(sg.AddOperator(operator=add, reason=f"worded anew, {len(deliveries)}")),
                await turn.control(NOTE if len(deliveries) % 2 else sg.ReportPartialResult(value="so far")),
                await turn.control(NOTE),
            ]
            assert len({receipt.position for receipt in receipts if receipt.applied}) == 3

    g = watched(supervisor, 1)
    await finished(db, g)
    again = 0
    for count in range(1, commits(db, "r")):
        records = await finished(crashed_copy(db, "r", count, tmp_path / f"{count}.db"), g)
        assert (len(only(records, "ControlApplied")), only(records, "ControlRefused")) == (3, [])
        assert not any(each.error for each in only(records, "TurnEnded"))
        again += any(each.data["delivery"] == 2 for each in only(records, "SupervisorWoken"))
    assert again >= 4


@virtual_time
async def test_a_refusal_is_not_remembered_and_does_not_shift_the_keys(db):
    answers = []

    async def supervisor(turn):
        if turn.number == 1:
            retry = sg.RetryOperator(operator="t9")
            first = await turn.control(retry)
            await turn.control(sg.CancelOperator(operator="t9"))
            answers.append((first.applied, (await turn.control(retry)).applied))
            if len(answers) == 1:
                raise ConnectionError

    records = await finished(db, watched(supervisor, 1, 9))
    assert answers == [(False, True), (True, True)]
    assert len(only(records, "ControlApplied")) == 2


@virtual_time
async def test_a_key_holds_across_turns_and_leaves_a_users_keys_alone(db):
    async def supervisor(turn):
        await turn.control(NOTE, key="once")

    async with sg.Host(db) as host:
        run = await host.start(watched(supervisor, 1, 2, 9))
        await asyncio.sleep(3)
        await run.control(sg.Stop(), key="once")
        assert [each.actor.kind for each in await all_records(run, "ControlApplied")] == ["supervisor", "user"]


@virtual_time
async def test_waiting_gives_news_and_then_says_at_once_that_nothing_can_happen(db):
    told = []

    async def supervisor(turn):
        for timeout in (1, None, None):
            digest = await turn.wait(timeout)
            told.append((now(), digest.state, topics(digest)))

    records = await finished(db, watched(supervisor, 1, 5))
    assert told == [(2, "working", []), (5, "idle", [("quiescent", None), ("completed", "t5")]), (5, "idle", [])]
    assert len(only(records, "SupervisorWoken")) == 1


@virtual_time
async def test_a_retry_that_waits_for_a_permit_is_not_idle(db):
    states = []

    async def supervisor(turn):
        if turn.number == 1:
            await asyncio.sleep(2)
            await turn.control(sg.RetryOperator(operator="broken"))
            states.append((await turn.wait(1)).state)

    async with sg.Host(db, limits={"concurrency": 1}) as host:
        run = await host.start(escalating(supervisor))
        await asyncio.sleep(1)
        await host.start(watched(None, 50, deadline=1))
        await all_records(run)
    assert states == ["working"]


@virtual_time
async def test_a_supervisor_that_is_missing_at_recovery_is_awaited_and_then_done_without(db):
    plan = {
        "name": "p",
        "supervisor": {"agent": "boss", "deadline": 60},
        "operators": [{"name": "a", "kind": "task", "agent": "a"}],
    }
    async with sg.Host(db, agents={"a": sleeper(1), "boss": hang}) as host:
        await until(await host.start(plan, id="r"), "SupervisorWoken")
    async with sg.Host(db, agents={"a": sleeper(1)}) as host:
        run = await host.resume("r")
        await (await host.start({**plan, "supervisor": None})).result()
        assert (now(), (await run.snapshot()).status) == (2, "running")
        await run.result()
        assert now() == 61
        assert (await until(run, "TurnEnded")).data["fallback"]


@virtual_time
async def test_an_escalation_does_not_expire_while_the_run_has_no_host(db):
    async def accept(turn):
        await turn.control(sg.AcceptPartialResult(operator="broken"))

    async def supervisor(turn):
        await turn.deps(turn)

    g = escalating(supervisor, deadline=60)
    async with sg.Host(db, deps=hang) as host:
        await until(await host.start(g, id="r"), "SupervisorWoken")
    await asyncio.sleep(3600)
    async with sg.Host(db, deps=accept) as host:
        run = await host.start(g, id="r")
        await run.result()
        assert await all_records(run, "OperatorFailed") == []


async def ignore(turn):
    pass


@pytest.mark.parametrize(
    ("supervisor", "others", "failed_at"), [(hang, (), 60), (None, (), 60), (ignore, (500,), 60), (ignore, (), 0)]
)
@virtual_time
async def test_an_unanswered_escalation_fails_at_its_deadline_or_once_nothing_else_moves(
    db, supervisor, others, failed_at
):
    records = await finished(db, escalating(supervisor, *others, deadline=60))
    (failed,) = only(records, "OperatorFailed")
    assert (failed.time - records[0].time, failed.actor.kind, records[-1].status) == (failed_at, "policy", "failed")


async def raises(turn):
    raise RuntimeError("confused")


async def exits(turn):
    raise SystemExit(1)


async def cancels_itself(turn):
    raise asyncio.CancelledError


async def controls_for_ever(turn):
    while True:
        await turn.control(NOTE)


async def errs_for_ever(turn):
    while True:
        await turn.control({"type": "nonsense"})


async def charges_for_ever(turn):
    while True:
        with contextlib.suppress(sg.Fenced):
            await turn.usage(1)


async def waits_for_ever(turn):
    while True:
        await turn.wait()


@pytest.mark.parametrize(
    ("supervisor", "why", "most_records"),
    [
        (raises, "confused", 20),
        (exits, "SystemExit", 20),
        (cancels_itself, "CancelledError", 20),
        (hang, "no answer within 5 s", 20),
        (waits_for_ever, "no answer within 5 s", 20),
        (controls_for_ever, "more than 100 controls", 120),
        (errs_for_ever, "more than 100 controls", 320),
        (charges_for_ever, "more than 1000 usage", 3020),
    ],
)
@virtual_time
async def test_a_bad_supervisor_neither_hangs_the_run_nor_fills_its_log(db, supervisor, why, most_records):
    records = await finished(db, watched(supervisor, 1, deadline=5))
    last = only(records, "TurnEnded")[-1]
    assert (records[-1].status, records[-1].payload, last.data["fallback"]) == ("completed", 1, True)
    assert why in last.error.message
    assert len(records) <= most_records
    assert now() <= 6


@virtual_time
async def test_a_turn_that_swallows_its_cancellation_controls_nothing_more(db):
    receipts, told = [], []

    async def supervisor(turn):
        told.append(topics(turn))
        if turn.number == 1:
            await turn.control(sg.PauseSubgraph())
            with contextlib.suppress(asyncio.CancelledError):
                await hang(turn)
            receipts.append(await turn.control(sg.Stop()))

    records = await finished(db, watched(supervisor, 1, 50, deadline=5))
    assert [(receipt.applied, "turn 1 is over" in receipt.reason) for receipt in receipts] == [(False, True)]
    assert records[-1].status == "completed"
    assert {each.actor.kind for each in only(records, "OperatorResumed")} == {"policy"}
    assert ("completed", "t1") in told[1]


@virtual_time
async def test_a_turn_that_has_returned_controls_nothing_more(db):
    turns = []

    async def supervisor(turn):
        turns.append(turn)
        assert turn.number == 1 or not (await turns[0].control(sg.Stop())).applied

    records = await finished(db, watched(supervisor, 1, 2))
    assert (len(turns), records[-1].status, only(records, "ControlRefused")) == (2, "completed", [])


@virtual_time
async def test_a_turn_is_cancelled_when_a_user_ends_the_run(db):
    ended = []

    async def supervisor(turn):
        try:
            await hang(turn)
        finally:
            ended.append(now())

    async with sg.Host(db) as host:
        run = await host.start(watched(supervisor, 1, 900))
        await asyncio.sleep(2)
        await run.control(sg.Stop())
        await asyncio.sleep(10)
        assert ended == [3]


@virtual_time
async def test_a_supervisor_that_keeps_failing_retires(db):
    records = await finished(db, watched(hang, 10, 20, 30, 40, 50, deadline=1))
    assert (len(only(records, "SupervisorWoken")), len(only(records, "SupervisorRetired")), now()) == (3, 1, 50)


@pytest.mark.parametrize(("cap", "starts", "refusals"), [({"max_turns": 3}, 4, 0), ({"max_replans": 2}, 3, 1)])
@virtual_time
async def test_turns_and_replans_are_capped(db, cap, starts, refusals):
    async def supervisor(turn):
        await turn.control(sg.InvalidateResult(operator="t1"))

    records = await finished(db, watched(supervisor, 1, **cap))
    assert (len(only(records, "OperatorStarted")), len(only(records, "ControlRefused"))) == (starts, refusals)
    assert records[-1].status == "completed"


async def spends(turn):
    await turn.usage(input_tokens=60, output_tokens=40)


@virtual_time
async def test_turns_count_against_the_budget(db):
    g = watched(spends, 1, 2)
    records = await finished(db, g, budget={"tokens": 100})
    assert records[-1].usage.tokens == 100
    assert "budget" in only(records, "SupervisorRetired")[0].data["reason"]


@virtual_time
async def test_a_supervisor_outlasts_a_held_budget(db):
    async def after(first: int) -> int:
        return first

    g = watched(spends)
    g.task("second", after, g.task("first", sleeper(1)), reserve={"tokens": 500})
    async with sg.Host(db) as host:
        run = await host.start(g, budget={"tokens": 500, "on_exhausted": "hold"})
        await run.control(sg.SetBudget(budget={"tokens": 100}))
        await asyncio.sleep(1000)
        await run.control(sg.SetBudget(budget={"tokens": 5000}))
        await run.result()
        supervisor = (await run.snapshot()).supervisor
        assert (supervisor.status, supervisor.turns > 1) == ("idle", True)


@virtual_time
async def test_a_forgotten_pause_lifts(db):
    async def supervisor(turn):
        if turn.number == 1:
            await turn.control([sg.PauseSubgraph(), sg.InvalidateResult(operator="t1")])

    records = await finished(db, watched(supervisor, 1, deadline=60))
    assert (records[-1].status, now()) == ("completed", 62)


@virtual_time
async def test_a_backlog_holds_new_work_until_it_is_read(db):
    async def report(ctx: sg.Context, item: int):
        await ctx.milestone(item)
        await asyncio.sleep(1)

    async def supervisor(turn):
        await asyncio.sleep(10)

    g = watched(supervisor, max_backlog=1)
    g.map("report", report, g.input.items, concurrency=1)
    records = await finished(db, g, input=[1, 2, 3])
    assert [each.time - records[0].time for each in only(records, "OperatorStarted")] == [0, 10, 20]


@virtual_time
async def test_a_person_supervises_by_steering(db):
    async with sg.Host(db) as host:
        run = await host.start(escalating(None, deadline=60))
        await until(run, "SupervisorWoken")
        await run.control(sg.TellSupervisor(text="are you there?"))
        assert (await run.snapshot()).supervisor.status == "awake"
        await run.control(sg.AcceptPartialResult(operator="broken"))
        assert await run.result() is None


@virtual_time
async def test_each_topic_arrives_and_a_review_shows_the_latest_output(db):
    seen = {}

    async def work(ctx: sg.Context) -> str:
        await ctx.milestone("half way")
        await ctx.request_decomposition(["a", "b"])
        await ctx.usage(tokens=90)
        await ctx.emit("on topic")
        await ctx.emit("drifting")
        await ctx.progress("reading")
        await asyncio.sleep(15)
        return "draft"

    async def judge(draft: str) -> sg.Verdict:
        return sg.Verdict("fail")

    async def supervisor(turn):
        seen.update({signal.topic: signal for signal in turn.signals})

    g = escalating(supervisor, review_every=10)
    g.verify("check", judge, g.task("work", work, reserve={"tokens": 1}), reserve={"tokens": 1})
    async with sg.Host(db) as host:
        run = await host.start(g, budget={"tokens": 100})
        await run.control(sg.TellSupervisor(text="be brief"))
        await all_records(run)
    assert set(seen) == {
        *("message", "quiescent", "escalation", "budget", "decomposition"),
        *("failure", "verdict", "milestone", "review", "completed"),
    }
    assert seen["milestone"].latest.payload == "half way"
    assert [each.payload for each in seen["review"].examples] == [{"message": "reading"}, "drifting"]


@virtual_time
async def test_wake_on_saves_other_topics_for_the_next_wake(db):
    told = []

    async def supervisor(turn):
        told.append(topics(turn))

    await finished(db, watched(supervisor, 1, 2, wake_on=["failure"]))
    assert told == [[("quiescent", None), ("completed", "t1"), ("completed", "t2")]]


def plain(turn): ...
async def greedy(turn, more): ...
async def deaf(): ...


@pytest.mark.parametrize(
    ("unfit", "fault"),
    [(plain, "plain function"), (greedy, "nothing else"), (deaf, "nothing else"), (None, "turn.tools")],
)
async def test_a_supervisor_that_could_take_no_turn_is_refused_at_the_start(unfit, fault, db):
    g = sg.Graph("watched")
    g.output = g.task("work", lambda: 1)
    g.supervise(unfit or pytest.importorskip("pydantic_ai").Agent("test"))
    async with sg.Host(db) as host:
        with pytest.raises(sg.PlanRejected, match=fault):
            await host.start(g)
