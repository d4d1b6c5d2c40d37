"""What each format's importer makes of the format's peculiarities."""

import json

import pytest
from importers.recordings import (
    CHILD,
    EPOCH,
    PARENT,
    Imported,
    claude,
    codex,
    delegation,
    function,
    header,
    result,
    session,
    span,
    stamp,
    tokens,
    trajectory,
    use,
    write,
)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


def test_claude_code_child_runs_between_its_call_and_the_return(tmp_path, db):
    run = Imported(session(tmp_path), db)
    totals, root, kid = run.totals, run.operators["root"], run.operators["kid"]
    assert (totals.tool_calls, totals.failed_tool_calls, totals.usd) == (2, 1, None)
    assert (totals.input_tokens, totals.cached_input_tokens, totals.output_tokens) == (6, 90, 11)
    assert (run.snapshot.status, run.snapshot.suspended, root.status, root.ended) == (
        "imported",
        False,
        "unknown",
        None,
    )
    assert (kid.kind, kid.agent, kid.status, kid.ended - kid.started) == ("agent", "Explore", "completed", 6)
    assert kid.inputs == [{"from": "root", "take": "messages"}]
    assert run.led_to(run.one("ToolCalled", "root"), run.one("OperatorStarted", "kid"))
    assert run.led_to(run.one("OperatorCompleted", "kid"), run.one("ToolReturned", "root"))
    assert not any("time" in record["data"] for record in run.records)


def test_claude_code_inline_children_are_matched_by_prompt(tmp_path, db):
    lines = [
        use(0, "a", "Task", {"prompt": "A"}),
        use(1, "b", "Task", {"prompt": "B"}),
        use(2, "refused", "Task", {}),
        claude(3, "user", "B", isSidechain=True),
        claude(4, "user", "A", isSidechain=True),
        use(5, "ls", isSidechain=True, parentUuid="u3"),
        result(6, "b"),
        result(7, "refused", failed=True, toolUseResult="Error"),
    ]
    run = Imported(write(tmp_path / "s.jsonl", lines), db)
    assert {name: each.status for name, each in run.operators.items()} == {
        "root": "unknown",
        "u3": "completed",
        "u4": "unknown",
    }
    assert run.operators["u3"].inputs[0]["inferred"] and run.operators["u3"].usage.tool_calls == 1
    assert run.led_to(run.one("ToolCalled", "root", call="a"), run.one("OperatorStarted", "u4", inferred=["root"]))


def test_claude_code_background_child_ends_with_its_notification(tmp_path, db):
    text = "<task-notification><task-id>{}</task-id><status>killed</status></task-notification>"
    lines = [
        use(0, "spawn", "Agent"),
        result(1, "spawn", toolUseResult={"status": "async_launched", "agentId": "kid"}),
        {"type": "queue-operation", "timestamp": stamp(5), "content": text.format("kid")},
        claude(6, "user", text.format("shell") + text.format("kid")),
    ]
    run = Imported(write(tmp_path / "s.jsonl", lines), db)
    assert list(run.operators) == ["root", "kid"] and run.operators["kid"].ended == EPOCH + 5
    assert run.led_to(run.one("OperatorCancelled", "kid"), run.one("MessageProduced", "root", role="system"))
    assert run.report.skipped == {"missing sub-agent transcript": 1}
    assert run.snapshot.as_json()["operators"]["kid"]["usage"]["tokens"] is None


def test_claude_code_finds_children_beside_the_session_and_only_its_own(tmp_path, db):
    write(tmp_path / "agent-kid.jsonl", CHILD)
    write(tmp_path / "agent-stranger.jsonl", [claude(20, "user", "Hi", sessionId="other")])
    write(tmp_path / "s/subagents/agent-acompact-1.jsonl", [use(21, "x")])
    run = Imported(session(tmp_path, child=None), db)
    assert (list(run.operators), run.totals.tool_calls) == (["root", "kid"], 2)


def test_claude_code_lines_may_be_repeated_or_out_of_order(tmp_path, db):
    run = Imported(write(tmp_path / "s.jsonl", [result(2, "c", failed=True), use(1, "c")] * 2), db)
    assert (run.totals.tool_calls, run.totals.failed_tool_calls, run.totals.output_tokens) == (1, 1, 1)


def test_claude_code_usage_that_starts_at_zero_survives_another_import(tmp_path, db):
    lines = [use(1, "a", message="m"), use(2, "b", message="m", output=7)]
    lines[0]["message"]["usage"] = {"input_tokens": 0, "output_tokens": 0}
    file = write(tmp_path / "s.jsonl", lines)
    assert [Imported(file, db).totals.output_tokens for _ in range(2)] == [7, 7]


def test_claude_code_resumed_child_takes_another_turn(tmp_path, db):
    again = [
        use(10, "again", "Agent", {"resume": "kid"}),
        result(12, "again", toolUseResult={"status": "completed", "agentId": "kid"}),
    ]
    run = Imported(session(tmp_path, PARENT + again, [*CHILD, use(11, "cat")]), db)
    kid = run.operators["kid"]
    assert (kid.attempts, kid.started, kid.ended) == (2, EPOCH + 2, EPOCH + 12)
    assert run.led_to(run.one("OperatorStarted", "kid", call="again"), run.one("ToolCalled", "kid", call="cat"))


@pytest.mark.parametrize(
    ("tool", "output", "failed"),
    [
        ("shell", "Exit code: 1\nOutput:\n", 1),
        ("shell", "Wall time: 1\nProcess exited with code 0\nOutput:\nExit code: 1", 0),
        ("shell", '{"output": "", "metadata": {"exit_code": 2}}', 1),
        ("exec", [{"type": "input_text", "text": "Script failed\n"}], 1),
        ("spawn_agent", "Not allowed.", 1),
        ("spawn_agent", '{"agent_id": "elsewhere"}', 0),
    ],
)
def test_codex_failure_is_read_from_text(tmp_path, db, tool, output, failed):
    run = Imported(write(tmp_path / "r.jsonl", [header(0, "t"), *function(1, "c", tool, output)]), db)
    assert (run.totals.tool_calls, run.totals.failed_tool_calls, run.totals.input_tokens) == (1, failed, None)


@pytest.mark.parametrize("late", [False, True])
def test_codex_child_is_caused_by_its_spawn(tmp_path, db, late):
    spawn = function(1, "spawn", "spawn_agent", '{"agent_id": "kid"}')
    wait = function(3, "wait", "wait_agent", '{"status": {"kid": {"completed": "42"}}}')
    parent = write(tmp_path / "a.jsonl", [header(0, "main"), codex(0, "task_started"), *spawn, *wait])
    if late:
        assert Imported(parent, db).report.skipped == {"missing sub-agent rollout": 1}
    write(tmp_path / "b.jsonl", [header(2, "kid", "main"), codex(2, "task_started"), codex(3.5, "task_complete")])
    write(tmp_path / "c.jsonl", [header(0, "stranger")])
    run = Imported(parent, db)
    assert {name: each.status for name, each in run.operators.items()} == {"main": "unknown", "kid": "completed"}
    assert run.operators["kid"].ended == EPOCH + 3.5
    assert run.led_to(run.one("ToolCalled", "main", call="spawn"), run.one("OperatorStarted", "kid"))
    assert run.led_to(run.one("OperatorCompleted", "kid"), run.one("ToolReturned", "main", call="wait")) != late


def test_codex_fork_does_not_count_its_copied_history(tmp_path, db):
    history = [codex(1, "task_started", turn_id="1"), tokens(2, 10, 10), tokens(2, 10, 10), codex(3, "task_complete")]
    write(tmp_path / "in/z.jsonl", [header(0, "source"), *history])
    own = [codex(6, "task_started", turn_id="2"), codex(6, "token_count", info=None), tokens(7, 15, 5)]
    write(tmp_path / "in/a.jsonl", [header(5, "fork", forked_from_id="source"), header(5, "source"), *history, *own])
    run = Imported(tmp_path / "in", db)
    fork = run.operators["fork"]
    assert (run.totals.input_tokens, fork.usage.input_tokens, fork.inputs, fork.status) == (15, 5, [], "unknown")


SPANS = [
    span("chat", "wrapper", 3, 4, "chat", tokens=7),
    span("wrapper", "kid", 3, 4, tokens=7),
    span("kid", "ask", 2, 5, "invoke_agent", tokens=7),
    span("ask", "boss", 2, 5, "execute_tool", failed=True),
    span("boss", "elsewhere", 1, 6, "invoke_agent"),
]


def otlp(flat):
    attributes = [
        {"key": key, "value": {"stringValue" if isinstance(value, str) else "intValue": str(value)}}
        for key, value in flat["attributes"].items()
    ]
    times = {"startTimeUnixNano": str(flat["start_time"]), "endTimeUnixNano": flat["end_time"]}
    status = {"code": 2 if flat["status"]["code"] == "ERROR" else 1}
    ids = {"spanId": flat["span_id"], "parentSpanId": flat["parent_span_id"]}
    return {**ids, "name": flat["name"], **times, "attributes": attributes, "status": status}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SPANS, indent=1),
        json.dumps({"spans": SPANS}),
        "\n".join(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [otlp(each)]}]}]}) for each in SPANS),
        json.dumps({"batches": [{"instrumentationLibrarySpans": [{"spans": list(map(otlp, SPANS))}]}]}, indent=1),
    ],
    ids=["list", "flat", "otlp", "tempo"],
)
def test_otel_envelopes_give_the_same_run(tmp_path, db, text):
    (tmp_path / "trace").write_text(text)
    run = Imported(tmp_path / "trace", db)
    assert (list(run.operators), run.totals.input_tokens, run.totals.failed_tool_calls) == (["boss", "kid"], 7, 1)
    assert run.led_to(run.one("ToolCalled", "boss"), run.one("OperatorStarted", "kid"))
    assert run.led_to(run.one("OperatorCompleted", "kid"), run.one("ToolReturned", "boss"))


def test_otel_links_by_name_and_time_are_inferred(tmp_path, db):
    spans = [
        span("boss", None, 1, 6, "invoke_agent"),
        span("ask_maths", "boss", 2, 5, "execute_tool"),
        span("maths", None, 3, 4, "invoke_agent"),
        span("handoff", "boss", 5, 6, "agent_handoff", failed=True),
        span("closer", None, 7, 8, "invoke_agent"),
    ]
    run = Imported(write(tmp_path / "t.jsonl", spans), db)
    for name in ("maths", "closer"):
        links = [(edge["from"], edge.get("inferred")) for edge in run.operators[name].inputs]
        assert links == [("root", None), ("boss", True)]
    assert run.led_to(run.one("OperatorCompleted", "boss"), run.one("OperatorStarted", "closer"))
    assert (run.totals.failures, run.totals.failed_tool_calls, run.totals.input_tokens) == (0, 0, None)


@pytest.mark.parametrize("spans", [SPANS, SPANS[::-1]], ids=["children first", "parents first"])
def test_otel_usage_counts_once_as_a_trace_grows(tmp_path, db, spans):
    for count in range(1, len(spans) + 1):
        run = Imported(write(tmp_path / "t.jsonl", spans[:count]), db)
    assert (run.totals.input_tokens, run.totals.tool_calls) == (7, 1)
    assert run.operators["kid"].inputs[0]["from"] == "boss"


def test_otel_spans_that_name_each_other(tmp_path, db):
    spans = [span("a", "b", 1, 2, "invoke_agent", tokens=1), span("b", "a", 1, 2, "invoke_agent")]
    assert Imported(write(tmp_path / "t.jsonl", spans), db).totals.operators == 2


def test_atif_embedded_children_overlap_in_time(tmp_path, db):
    def child(name, *times):
        return trajectory(*({"message": "hm", "timestamp": stamp(time)} for time in times), trajectory_id=name)

    results = [{"source_call_id": "c", "subagent_trajectory_ref": [{"trajectory_id": "a"}, {"trajectory_id": "b"}]}]
    step = {"timestamp": stamp(0), "tool_calls": [{"tool_call_id": "c"}], "observation": {"results": results}}
    document = trajectory(step, subagent_trajectories=[child("a", 1, 4), child("b", 2, 3)])
    run = Imported(write(tmp_path / "t.json", [document]), db)
    ends = [run.one("OperatorCompleted", name) for name in "ab"]
    assert [end["time"] - EPOCH for end in ends] == [4, 3]
    assert all(run.led_to(end, run.one("ToolReturned", "root")) for end in ends)


def test_codex_turns_end_as_their_events_say(tmp_path, db):
    lines = [header(0, "t")]
    for ending in ([codex(1, "turn_aborted")], [codex(1, "error", message="quota"), codex(1, "task_complete")]):
        lines += [codex(1, "task_started"), *ending]
    run = Imported(write(tmp_path / "r.jsonl", lines), db)
    assert (run.operators["t"].attempts, run.operators["t"].error.message) == (2, "quota")
    assert run.led_to(run.one("OperatorCancelled", "t"), run.one("OperatorStarted", "t", turn=1))


def test_atif_follows_children_and_continuations(tmp_path, db):
    work = {"tool_calls": [{"tool_call_id": "c", "function_name": "ls"}], "metrics": {"prompt_tokens": 5}}
    steps = work, delegation("kid", "kid.json"), delegation("lost", "lost.json")
    write(tmp_path / "in/main.json", [trajectory(*steps, continued_trajectory_ref="more.json")])
    write(tmp_path / "in/more.json", [trajectory(work, continued_trajectory_ref="main.json")])
    write(tmp_path / "in/kid.json", [trajectory({**work, "is_copied_context": True}, work)])
    run = Imported(tmp_path / "in/main.json", db)
    assert (list(run.operators), run.totals.tool_calls, run.totals.input_tokens) == (["root", "kid", "lost"], 3, 15)
    kid = run.operators["kid"]
    assert (run.totals.failed_tool_calls, run.snapshot.started, run.snapshot.updated) == (None, None, None)
    assert (kid.status, kid.started, kid.ended, run.operators["lost"].unknown) == (
        "completed",
        None,
        None,
        ("tokens", "usd"),
    )
    assert run.report.skipped == {"missing or repeated trajectory": 2}
