"""A run as JSONL, with and without its payloads."""

import asyncio
import json
import re
from base64 import b64decode

import pytest
from debugging.common import ended, log, record, research
from support import until

import streamgraph as sg
from streamgraph.log import open_store
from streamgraph.replay import is_export, restore
from streamgraph.testing import virtual_time

SECRET = "hunter2"
NUMBER = 86753091


def restored(path, id=None):
    db = path.with_suffix(".db")
    with open_store(db, write=True) as store:
        restore(store, path, id)
    return db


async def record_secrets(db):
    """A run with the secret wherever a user or an agent can put text."""

    async def talk(ctx: sg.Context, given):
        await ctx.emit({"id": NUMBER}, key=SECRET)
        await ctx.emit({"id": SECRET})
        await ctx.progress(1, 2, SECRET, tool=SECRET, **{SECRET: SECRET})
        await ctx.tool_called("search", SECRET, SECRET)
        await ctx.tool_returned("search", SECRET, SECRET, failed=True)
        await ctx.tool_called(f"cat {SECRET}", "titled")
        await ctx.tool_returned(f"cat {SECRET}", "titled")
        await ctx.identify(SECRET)
        await ctx.checkpoint(SECRET * 100)
        await ctx.milestone(SECRET)
        await asyncio.sleep(5)
        await ctx.advice()
        await ctx.commit_effect(SECRET)
        raise ValueError(SECRET)

    async def hear(message):
        raise KeyError(message["id"])

    operators = [
        {
            "name": "talk",
            "kind": "task",
            "agent": "talk",
            "inputs": ["input"],
            "objective": SECRET,
            "output": {"title": SECRET},
        },
        {"name": "hear", "kind": "map", "agent": "hear", "inputs": [{"from": "talk", "take": "messages", "key": "id"}]},
        {
            "name": "ask",
            "kind": "gate",
            "prompt": SECRET,
            "inputs": [{"from": "input", "when": {"not": {"op": "==", "value": SECRET}}}],
        },
    ]
    plan = {"name": "secrets", "objective": SECRET, "operators": operators}
    details = {"owner": SECRET, "labels": {SECRET: SECRET}, "context": {SECRET: SECRET}, "source": SECRET}
    async with sg.Host(db, agents={"talk": talk, "hear": hear}) as host:
        run = await host.start(plan, [SECRET, b"\xff", float("inf")], id="r", **details)
        gate = (await until(run, "GateOpened")).data["gate"]
        for control in [
            {"type": "advise", "operator": "talk", "text": SECRET},
            {"type": "answer_gate", "gate": gate, "decision": "supply", "value": SECRET},
            {"type": "add_operator", "operator": {**operators[2], "name": "more"}},
            {"type": "report_partial_result", "value": {SECRET: 1}},
            {"type": "cancel_operator", "operator": SECRET},
            {"type": SECRET},
        ]:
            await run.control(
                {**control, "reason": SECRET}, key=SECRET + control["type"], actor=sg.Actor("user", SECRET)
            )
        await until(run, "OutcomeUnknown")
        await run.control(sg.Stop(reason=SECRET))
        await ended(run)


@virtual_time
async def test_an_export_is_the_same_run_elsewhere(db, read, tmp_path):
    await record_secrets(db)
    read().export(path := tmp_path / "run.jsonl")
    copy = restored(path)
    assert is_export(path)
    assert log(copy, "r") == log(db, "r")
    assert read(db=copy).replay() == read().position
    assert read(db=copy).info().source is None
    assert restored(path) == copy  # Again changes nothing.


@virtual_time
async def test_without_payloads_nothing_leaks_and_all_can_be_read(db, read, tmp_path):
    await record_secrets(db)
    read().export(path := tmp_path / "run.jsonl", payloads=False)
    decoded = []
    for line in path.read_text().splitlines():
        json.loads(
            line,
            object_hook=lambda it: decoded.extend(
                b64decode(it[k]) for k in ("$msgpack", "inputs", "content") if isinstance(it.get(k), str)
            ),
        )
    for secret in (SECRET, str(NUMBER)):
        assert secret.encode() not in path.read_bytes() + b"".join(decoded)
    bare, whole = read(db=restored(path)), read()
    assert [(it.type, it.time, it.causes) for it in bare.records()] == [
        (it.type, it.time, it.causes) for it in whole.records()
    ]
    assert bare.snapshot().totals == whole.snapshot().totals
    assert [it.data["tool"] for it in bare.records(type="ToolCalled")] == ["search", "tool"]
    assert bare.cost() == whole.cost()
    assert bare.whatif().predicted == whole.whatif().predicted
    assert bare.why().summary.startswith("The run was cancelled: user sent stop")
    assert [len(each) for each in (bare.audit(), bare.revisions())] == [len(whole.audit()), 2]
    assert bare.why("hear").status == whole.why("hear").status
    with pytest.raises(sg.StreamgraphError, match="without its payloads"):
        bare.replay()


@virtual_time
async def test_an_unfinished_export_is_never_adopted_but_can_be_forked(db, read, tmp_path):
    async with sg.Host(db, shutdown_grace=0) as host:
        await until(await host.start(research([]), 2, id="r"), "OperatorCompleted", "scope")
    read().export(path := tmp_path / "run.jsonl")
    calls, copy = [], restored(path, "copy")
    async with sg.Host(copy, graphs=[research(calls)]) as host:
        await asyncio.sleep(60)
        assert (calls, read("copy", copy).snapshot().status) == ([], "exported")
        assert await (await host.fork("copy")).result() == 10
    assert sorted(calls, key=str) == [0, 1, "report"]


@virtual_time
async def test_a_damaged_export_is_refused_by_line(db, read, tmp_path):
    await record(db, research([]), 2)
    await record(db, research([]), 1, id="other")
    read().export(path := tmp_path / "run.jsonl")
    lines = path.read_bytes().splitlines(keepends=True)
    record_line = next(index for index, line in enumerate(lines) if b"OperatorStarted" in line)
    for damaged, message in [
        (lines[:-1], "cut short"),
        ([*lines[:3], b"{oops\n", *lines[3:]], "run.jsonl:4"),
        (lines[:record_line] + lines[record_line + 1 :], "expected record 3"),
        ([line for line in lines if b'"line":"payload"' not in line], "missing"),
        ([lines[0].replace(b'"version":1', b'"version":9'), *lines[1:]], "format 9"),
        ([line.replace(b'"position":1,', b'"position":1' + b"0" * 30 + b",") for line in lines], "serialize ints"),
        ([re.sub(rb'"inputs":"[^"]*","checksum', b'"inputs":"kpCQ","checksum', line) for line in lines], "altered"),
        ([line.replace(b'"attempt":1', b'"attempt":2') for line in lines], "altered"),
    ]:
        path.write_bytes(b"".join(damaged))
        with pytest.raises(sg.StreamgraphError, match=message):
            restored(path)
    path.write_bytes(b"\xef\xbb\xbf" + b"".join(lines).replace(b"\n", b"\r\n"))
    assert read(db=restored(path)).result() == 10
    path.write_text("\n  \n".join(json.dumps(json.loads(line), sort_keys=True) for line in lines))
    assert is_export(path) and read(db=restored(path)).result() == 10
    read("other").export(path)
    with pytest.raises(sg.StreamgraphError, match="already has another run"):
        restored(path, "r")
    with pytest.raises(sg.StreamgraphError, match="left alone"):
        read().export(db)


@virtual_time
async def test_a_diff_says_when_values_were_left_out(tmp_path):
    await record_secrets(db := tmp_path / "own.db")
    with sg.open(db) as store:
        store["r"].export(path := tmp_path / "run.jsonl", payloads=False)
    with open_store(db, write=True) as store:
        restore(store, path, "bare")
    with sg.open(db) as store:
        assert [store["r"].diff(other).values_compared for other in ("r", "bare")] == [True, False]
