"""What edges carry, how items pair and are ordered, and how cancellation travels."""

import asyncio

import pytest
from graphs.helpers import (
    after,
    apply,
    broken,
    end_of,
    ended,
    failing_on,
    gather,
    later,
    recorded,
    result_of,
    running,
    same,
    sleepy,
    starts,
    statuses,
    took,
)
from support import now

import streamgraph as sg
from streamgraph import field
from streamgraph.testing import virtual_time


async def talk(ctx, words):
    for word in words:
        await ctx.emit(word, key=word)
        await asyncio.sleep(10)
    return "done"


def arrivals(seen):
    async def arrive(value):
        seen.append((value, round(now())))
        return value

    return arrive


@virtual_time
async def test_items_flow_out_of_order_but_a_task_gets_them_in_order(db):
    g, seen = sg.Graph("g"), []
    g.output = g.task("all", same, g.map("next", arrivals(seen), g.map("wait", sleepy, g.input.items)))
    assert await result_of(db, g, [3, 1, 2]) == [3, 1, 2]
    assert seen == [(1, 1), (2, 2), (3, 3)]


@virtual_time
async def test_an_ordered_edge_releases_each_item_once_those_before_it_are_in(db):
    g, seen = sg.Graph("g"), []
    g.map("next", arrivals(seen), g.map("wait", sleepy, g.input.items).when(field("") != 3).ordered)
    await result_of(db, g, [2, 1, 3, 4, 9])
    assert seen == [(2, 2), (1, 2), (4, 4), (9, 9)]


@virtual_time
async def test_items_of_items_are_flattened_in_order(db):
    async def keyed(ctx, value):
        return [ctx.key, value]

    g = sg.Graph("g")
    g.output = g.map("inner", keyed, g.map("outer", same, g.input.items).items)
    assert await result_of(db, g, [["a", "b"], [], ["c"]]) == [["0.0", "a"], ["0.1", "b"], ["2.0", "c"]]


@virtual_time
async def test_an_order_does_not_wait_for_the_items_of_an_empty_list(db):
    async def spread(seconds):
        await asyncio.sleep(seconds)
        return [seconds] if seconds > 1 else []

    g, seen = sg.Graph("g"), []
    g.map("next", arrivals(seen), g.map("spread", spread, g.input.items).items.ordered)
    await result_of(db, g, [1, 2, 50])
    assert seen == [(2, 2), (50, 50)]


@virtual_time
async def test_messages_start_work_while_their_producer_runs(db):
    g, seen = sg.Graph("g"), []
    g.output = g.map("hear", arrivals(seen), g.task("talk", talk, g.input).messages)
    assert await result_of(db, g, ["b", "a"]) == ["b", "a"]
    assert seen == [("b", 0), ("a", 10)]


@virtual_time
async def test_a_test_on_a_missing_field_is_false_and_a_task_gets_the_rest(db):
    g = sg.Graph("g")
    g.output = g.task("kept", same, g.input.items.when(field("score") > 1))
    assert await result_of(db, g, [{"score": 2}, {}, {"score": 0}, "text", {"score": "high"}]) == [{"score": 2}]


@virtual_time
async def test_a_skipped_input_skips_tasks_and_maps_and_the_run_gives_none(db):
    g = sg.Graph("g")
    never = g.task("never", same, g.input.when(field("go") == 1))
    g.output = g.task("last", same, g.map("each", same, never.items))
    end = await ended(db, g, {"go": 0})
    assert (end.status, end.output, set(statuses(end).values())) == ("completed", None, {"skipped"})
    assert not starts(db)


@virtual_time
async def test_maps_pair_by_origin_and_nothing_waits_for_a_filtered_item(db):
    g = sg.Graph("g")
    slow = g.map("slow", sleepy, g.input.items)
    quick = g.map("quick", same, g.input.items)
    g.output = g.map("pair", gather, slow, quick.when(field("") != 2), g.task("all", after(5, "shared")))
    assert await result_of(db, g, [3, 2, 1]) == [[3, 3, "shared"], [1, 1, "shared"]]
    assert starts(db)["pair"] == 2


@virtual_time
async def test_inputs_of_different_origins_pair_on_a_key(db):
    g = sg.Graph("g")
    users = g.task("users", after(1, [{"id": "a"}, {"id": "b"}, {"id": "c"}]))
    orders = g.task("orders", after(2, [{"user": "c"}, {"user": "z"}, {"user": "a"}]))
    g.output = g.map("pair", gather, users.items.keyed("id"), orders.items.keyed("user"))
    end = await ended(db, g)
    assert end.output == [[{"id": "a"}, {"user": "a"}], [{"id": "c"}, {"user": "c"}]]
    assert end.operators["pair"].items == {"completed": 2, "skipped": 2}


@virtual_time
async def test_streams_of_one_size_but_other_keys_promise_no_count(db):
    g = sg.Graph("g")
    left = g.map("left", same, g.task("a", after(1, [{"id": "x"}, {"id": "y"}, {"id": "both"}])).items.keyed("id"))
    right = g.map("right", same, g.task("b", after(2, [{"id": "v"}, {"id": "w"}, {"id": "both"}])).items.keyed("id"))
    g.output = g.quorum("one", g.map("pair", after(5), left, right), k=1)
    assert await result_of(db, g) == [{"id": "both"}]


@pytest.mark.parametrize(
    ("rows", "code"), [([{"id": 1}, {"id": 1}], "duplicate_key"), ([{"id": 1}, {}], "missing_key")]
)
@virtual_time
async def test_an_item_without_a_key_of_its_own_fails_the_run(db, rows, code):
    g = sg.Graph("g")
    g.output = g.task("all", same, g.map("each", same, g.input.items.keyed("id")))
    end = await ended(db, g, rows)
    assert (end.status, end.error.code, starts(db)) == ("failed", code, {"each": 1})


@virtual_time
async def test_taking_the_items_of_what_is_no_list_fails_the_run(db):
    g = sg.Graph("g")
    g.output = g.map("each", same, g.input.items)
    end = await ended(db, g, "text")
    assert (end.status, end.error.code) == ("failed", "not_a_list")


@virtual_time
async def test_an_items_key_cannot_collide_with_the_failure_of_its_stream(db):
    async def talk_and_fail(ctx):
        await ctx.emit("last words", key="end")
        await asyncio.sleep(1)
        raise RuntimeError("boom")

    g = sg.Graph("g")
    heard = g.map("hear", same, g.task("talk", talk_and_fail).messages)
    g.output = g.map("mend", same, heard.failure)
    assert [each["status"] for each in await result_of(db, g)] == ["blocked"]


@virtual_time
async def test_every_stream_has_exactly_one_terminal_record(db):
    g = sg.Graph("g")
    g.task("blocked", same, g.task("failed", broken))
    g.task("skipped", same, g.input.when(field("") == 1))
    g.quorum("completed", g.input, g.task("cancelled", after(9, 1)), k=1)
    await ended(db, g)
    ends = [each for each in recorded(db) if each["type"].startswith("Operator") and each["status"]]
    assert len(ends) == 5
    assert all(each["type"] == f"Operator{each['operator'].title()}" for each in ends)


@virtual_time
async def test_a_met_quorum_stops_only_what_nobody_else_needs(db):
    g = sg.Graph("g")
    shared, far = g.task("shared", after(20, "shared")), g.task("far", after(500, "far"))
    g.output = g.quorum("first", g.task("quick", after(1, "quick")), shared, g.task("near", same, far), k=1)
    g.task("other", same, shared)
    end = await ended(db, g)
    assert (end.output, took(end)) == (["quick"], 20)
    assert [name for name, status in statuses(end).items() if status == "cancelled"] == ["far", "near"]


@virtual_time
async def test_cancelling_a_consumer_stops_its_producers(db):
    g = sg.Graph("g")
    g.map("hear", same, g.task("talk", talk, g.input).messages)
    g.output = g.task("other", after(5, "fine"))
    async with running(db, g, list("abcdef")) as run:
        await later(run)
        await apply(run, sg.CancelOperator(operator="hear"))
        end = await end_of(run)
    assert (end.output, took(end), end.operators["talk"].status) == ("fine", 5, "cancelled")


@virtual_time
async def test_nested_graphs_are_flattened_into_groups_that_keep_their_policy(db):
    inner = sg.Graph("inner", on_failure="partial")
    inner.output = inner.map("pick", failing_on(2), inner.input.items)
    middle = sg.Graph("middle")
    middle.output = middle.task("collect", same, middle.nest("in", inner, middle.input))
    g = sg.Graph("g")
    g.output = g.task("both", gather, g.nest("a", middle, g.input), g.nest("b", middle, g.task("more", after(1, [4]))))
    end = await ended(db, g, [1, 2, 3])
    assert end.output == [[1, 3], [4]]
    assert end.operators["a/in/pick"].group == "a/in"


@virtual_time
async def test_a_run_neither_waits_for_detached_work_nor_fails_with_it(db):
    g = sg.Graph("g")
    g.task("slow", after(500, 1), detached=True)
    g.task("bad", broken, detached=True)
    g.gate("ask", g.input, detached=True)
    g.output = g.task("main", after(2, "done"))
    end = await ended(db, g)
    assert (end.output, took(end), end.gates) == ("done", 2, [])
    assert statuses(end) == {"slow": "cancelled", "bad": "failed", "ask": "cancelled", "main": "completed"}


@pytest.mark.parametrize(("work", "status"), [(same, "completed"), (broken, "failed"), (after(50), "cancelled")])
@virtual_time
async def test_a_finalizer_runs_once_however_the_run_closes(db, work, status):
    async def tidy(ctx, outcomes: list[sg.Outcome]):
        seen.append((ctx.closing, outcomes[0].status))

    g, seen = sg.Graph("g"), []
    g.output = main = g.task("main", work, g.input)
    g.task("tidy", tidy, g.all_settled("how", main, finalizer=True), finalizer=True)
    async with running(db, g, 1) as run:
        await later(run)
        await run.control(sg.Stop())
        assert (await end_of(run)).status == status
    assert seen == [(status, status)]


@virtual_time
async def test_a_failed_finalizer_fails_a_run_that_would_have_completed(db):
    g = sg.Graph("g")
    g.output = g.task("main", same, g.input)
    g.task("tidy", broken, finalizer=True)
    with pytest.raises(sg.RunFailed, match=r"tidy.*boom"):
        await result_of(db, g)
