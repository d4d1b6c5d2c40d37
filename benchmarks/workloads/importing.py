"""Importing a large recording, beside merely decoding its JSON."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import streamgraph as sg
from benchmarks import Case, Figure, Trial, expect
from streamgraph.projections.importers import import_recording

# The sizes of tool results, in turn: most are small, and a few are most of the bytes.
RESULT_BYTES = (100, 300, 100, 1000, 200, 3000, 500, 100, 2000, 20_000)
TEXT = '    if name == "total":\n        return values[name]  # One line of a file that an agent read.\n' * 250

Lines = Iterator[dict[str, Any]]


async def importing(trial: Trial, format: str, megabytes: int) -> None:
    file, calls = _write(trial.folder, format, megabytes)
    with trial.timed(calls):
        import_recording(file, trial.db, id="r")
    with sg.open(trial.db) as store:
        totals = store.get("r").snapshot().totals
    expect((totals.tool_calls, totals.output_tokens), (calls, 50 * calls))


async def decoding(trial: Trial, format: str, megabytes: int) -> None:
    file, calls = _write(trial.folder, format, megabytes)
    with trial.timed(calls), file.open("rb") as lines:
        decoded = sum(1 for line in lines if json.loads(line))
    expect(decoded >= calls, True)


def _write(folder: Path, format: str, megabytes: int) -> tuple[Path, int]:
    with (path := folder / "recording.jsonl").open("w") as file:
        for step in count():
            if file.tell() >= megabytes * 1_000_000:
                break
            output = f"{step}\n{TEXT[: RESULT_BYTES[step % len(RESULT_BYTES)]]}"
            file.writelines(json.dumps(line) + "\n" for line in _FORMATS[format](step, output))
    return path, step


def _timestamp(step: int) -> str:
    return datetime.fromtimestamp(1_800_000_000 + step, UTC).isoformat(timespec="milliseconds")


def _claude_code(step: int, output: str) -> Lines:
    def line(number: int, type: str, **fields: Any) -> dict[str, Any]:
        ids = {"parentUuid": f"{3 * step + number - 1:036}", "uuid": f"{3 * step + number:036}", "sessionId": "s" * 36}
        setting = {"isSidechain": False, "userType": "external", "cwd": "/src", "version": "2.1.0", "gitBranch": "main"}
        return {**ids, **setting, "type": type, "timestamp": _timestamp(step), **fields}

    usage = {
        "input_tokens": 3,
        "cache_creation_input_tokens": 900,
        "cache_read_input_tokens": 9000,
        "output_tokens": 50,
    }
    message = {"id": f"msg_{step:024}", "model": "model", "role": "assistant", "stop_reason": None, "usage": usage}
    call = {"type": "tool_use", "id": f"toolu_{step:024}", "name": "Bash", "input": {"command": f"cat {step}.py"}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": output}
    yield line(0, "assistant", message={**message, "content": [{"type": "text", "text": TEXT[:200]}]})
    yield line(1, "assistant", message={**message, "content": [call]})
    yield line(2, "user", message={"role": "user", "content": [result]}, toolUseResult={"stdout": output, "stderr": ""})


def _codex(step: int, output: str) -> Lines:
    def line(type: str, payload: dict[str, Any]) -> dict[str, Any]:
        return {"timestamp": _timestamp(step), "type": type, "payload": payload}

    call, last = f"call_{step:024}", {"input_tokens": 9000, "cached_input_tokens": 8000, "output_tokens": 50}
    info = {"total_token_usage": {name: tokens * (step + 1) for name, tokens in last.items()}, "last_token_usage": last}
    if not step:
        yield line("session_meta", {"id": "thread", "source": "cli"})
    yield line("event_msg", {"type": "agent_message", "message": TEXT[:200]})
    yield line("response_item", {"type": "message", "content": [{"type": "output_text", "text": TEXT[:200]}]})
    yield line("response_item", {"type": "function_call", "name": "sh", "arguments": '{"cmd": "ls"}', "call_id": call})
    yield line("event_msg", {"type": "token_count", "info": info})
    yield line("response_item", {"type": "function_call_output", "call_id": call, "output": output})


def _otel(step: int, output: str) -> Lines:
    def span(id: int, parent: int | None, attributes: dict[str, str]) -> dict[str, Any]:
        time = str((1_800_000_000 + step) * 10**9)
        pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
        ids = {"traceId": "0" * 32, "spanId": f"{id:016x}", "parentSpanId": parent and f"{parent:016x}"}
        return {**ids, "name": "span", "startTimeUnixNano": time, "endTimeUnixNano": time, "attributes": pairs}

    chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.output_tokens": "50", "gen_ai.input.messages": output}
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "sh", "gen_ai.tool.call.result": output}
    spans = [span(2 * step + 2, 1, chat), span(2 * step + 3, 1, tool)]
    if not step:
        spans.append(span(1, None, {"gen_ai.operation.name": "invoke_agent"}))
    yield {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


_FORMATS = {"claude-code": _claude_code, "codex": _codex, "otel": _otel}


def _figures(format: str) -> list[Figure]:
    large, small = (Case.of(importing, format=format, megabytes=size) for size in (200, 20))
    floor = Case.of(decoding, format=format, megabytes=200)
    return [
        Figure(f"200 MB of {format}", large["wall_s"]),
        Figure("the same, over json.loads of each line", large["wall_s"], over=floor["wall_s"], at_most=5),
        Figure("its peak memory", large["peak_mb"]),
        Figure("the peak memory of 20 MB", small["peak_mb"]),
    ]


BENCHMARKS = {"importing": [figure for format in _FORMATS for figure in _figures(format)]}
