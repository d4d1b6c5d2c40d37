"""Codex rollouts: a file for each thread, whose header names the thread that spawned it or that it was forked from.

A fork begins with a copy of its source's history, which must not count twice. So a thread is read only once the thread
that it came from has been read up to that moment.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from streamgraph.projections.importers._contract import Called, Ended, Event, Importer, Returned, Said, Spent, Started
from streamgraph.projections.importers._interleaving import Interleaving
from streamgraph.projections.importers._recording import Count, Recording, seconds
from streamgraph.vocabulary.outcomes import Usage

_SIGNATURE = re.compile(r'^[ \t]*\{.*"type"\s*:\s*"session_meta"', re.MULTILINE)
_EXIT_CODE = re.compile(r"^(?:Exit code: |Process exited with code )(-?\d+)", re.MULTILINE)
_OUTPUT = re.compile(r"^Output:", re.MULTILINE)
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_LINES = ("session_meta", "turn_context", "event_msg", "response_item", "compacted")
# Messages are taken from their events, which leave out what the harness injects.
_QUIET_ITEMS = ("message", "reasoning", "compaction", "ghost_snapshot")


class _Tokens(msgspec.Struct, gc=False):
    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_input_tokens: Count = 0


class _Info(msgspec.Struct, gc=False):
    total_token_usage: _Tokens
    last_token_usage: _Tokens


class _Payload(msgspec.Struct, gc=False):
    type: str = ""
    id: str | None = None
    source: Any = None
    forked_from_id: str | None = None
    agent_nickname: str | None = None
    model: str | None = None
    turn_id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    message: Any = None
    last_agent_message: str | None = None
    new_thread_id: str | None = None
    info: _Info | None = None


class _Line(msgspec.Struct, gc=False):
    type: str
    timestamp: str | None = None
    payload: _Payload = msgspec.field(default_factory=_Payload)


class _Thread(msgspec.Struct):
    id: str
    file: Path
    time: float | None
    header: _Payload
    parent: str | None
    history: set[object] = set()
    """Its turns, calls and cumulative token counts, copied ones included."""


class Codex(Importer):
    name = "codex"

    def recognises(self, head: str) -> bool:
        return bool(_SIGNATURE.search(head))

    def read(self, recording: Recording) -> Iterator[Event]:
        threads = _threads(recording, recording.files)
        if recording.path.is_file():
            nearby = _threads(recording, recording.find(recording.folder, "*.jsonl", deep=False))
            while children := {id: each for id, each in nearby.items() if each.parent in threads and id not in threads}:
                threads |= children
        return _Rollouts(recording, threads).events()


def _threads(recording: Recording, files: list[Path]) -> dict[str, _Thread]:
    threads = []
    for file in files:
        _, line = next(recording.lines(file, _Line, having=b"{"), (0, None))
        if line and line.type == "session_meta" and line.payload.id:
            parent = _at(line.payload.source, "subagent", "thread_spawn", "parent_thread_id")
            parent = parent if isinstance(parent, str) else None
            threads.append(_Thread(line.payload.id, file, seconds(line.timestamp), line.payload, parent))
    return {thread.id: thread for thread in sorted(threads, key=lambda thread: thread.time or 0)}


class _Rollouts:
    def __init__(self, recording: Recording, threads: dict[str, _Thread]) -> None:
        self._recording, self._threads = recording, threads
        self._unread = dict(threads)
        self._merged = Interleaving()
        self._offspring: dict[str | None, list[_Thread]] = {}
        for thread in threads.values():
            origin = thread.parent or thread.header.forked_from_id
            self._offspring.setdefault(origin if origin in threads else None, []).append(thread)

    def events(self) -> Iterator[Event]:
        for thread in self._offspring.get(None, ()):
            self._begin(thread)
        yield from self._merged
        for thread in list(self._unread.values()):  # Their headers name each other.
            self._begin(thread)
        yield from self._merged

    def _begin(self, thread: _Thread, call: str | None = None, time: float | None = None) -> None:
        if self._unread.pop(thread.id, None):
            source = thread.header.forked_from_id
            started = Started(thread.id, time or thread.time, 0, thread.header.agent_nickname or "codex")
            started.parent, started.call, started.description = thread.parent, call, source and f"fork of {source}"
            self._merged.add(self._rollout(thread, started))

    def _rollout(self, thread: _Thread, started: Started) -> Iterator[Event]:
        yield started
        agent, offspring = thread.id, list(self._offspring.get(thread.id, ()))
        source = self._threads.get(thread.header.forked_from_id or "")
        copied = source.history if source and source is not thread else set()
        tools: dict[str, str] = {}  # Of the open calls.
        model, error, turn, is_copy = None, None, -1, False
        for number, line in self._recording.lines(thread.file, _Line):
            payload, time = line.payload, seconds(line.timestamp)
            kind, call = payload.type, payload.call_id or f"{agent}:{number}"
            while offspring and (offspring[0].time or 0) < (time or 0) and "spawn_agent" not in tools.values():
                self._begin(offspring.pop(0))
            if line.type not in _LINES:
                self._recording.skip(f"line of type {line.type[:60]}")
            elif line.type == "turn_context":
                model = payload.model
            elif kind == "token_count" and payload.info:
                total = payload.info.total_token_usage.input_tokens, payload.info.total_token_usage.output_tokens
                if total not in thread.history:
                    thread.history.add(total)
                    # A copy counts as nothing, which also corrects an import made without its source.
                    usage = None if total in copied else _usage(payload.info.last_token_usage)
                    yield Spent(agent, time, f"{agent}:{total[0]}:{total[1]}", usage, model)
            elif kind == "task_started":
                is_copy = payload.turn_id is not None and payload.turn_id in copied
                thread.history.add(payload.turn_id)
                if not is_copy:
                    turn, error = turn + 1, None
                    yield Started(agent, time, turn)
            elif call in copied or (is_copy and not payload.call_id):
                continue
            elif kind in _CALLS:
                thread.history.add(call)
                tools[call] = payload.name or ""
                yield Called(agent, time, call, tools[call], _decoded(payload.arguments or payload.input))
            elif kind in _OUTPUTS:
                yield self._returned(agent, time, call, tools.pop(call, ""), payload.output)
            elif kind == "collab_agent_spawn_end" and payload.new_thread_id in self._threads:
                self._begin(self._threads[payload.new_thread_id], call, time)
            elif line.type == "response_item":
                if kind not in _QUIET_ITEMS:
                    self._recording.skip(f"item of type {kind[:60]}")
            elif kind == "agent_message":
                yield Said(agent, time, f"{agent}:{number}", payload.message)
            elif kind == "user_message":
                yield Said(agent, time, f"{agent}:{number}", payload.message, "system" if thread.parent else "user")
            elif kind == "error":
                error = payload.message
            elif kind in ("task_complete", "turn_aborted"):
                ended = Ended(agent, time, "completed", payload.last_agent_message, max(turn, 0))
                if kind == "turn_aborted":
                    ended.status = "cancelled"
                elif error and not ended.value:
                    ended.status, ended.value = "failed", error
                yield ended
        for each in offspring:
            self._begin(each)

    def _returned(self, agent: str, time: float | None, call: str, tool: str, output: Any) -> Returned:
        parts = output if isinstance(output, list) else [{"text": output}]
        text = "\n".join(part for each in parts if isinstance(part := _at(each, "text"), str))
        fields = output if isinstance(output, dict) else _decoded(text)
        failed, awaited = _failed(text, fields), []
        if tool == "spawn_agent":
            if not isinstance(child := _at(fields, "agent_id"), str):
                failed = True
            elif child in self._threads:
                self._begin(self._threads[child], call, time)
            else:
                self._recording.skip("missing sub-agent rollout")
        elif tool in ("wait", "wait_agent") and isinstance(statuses := _at(fields, "status"), dict):
            awaited = list(statuses)
        return Returned(agent, time, call, output, failed, awaited)


def _failed(text: str, fields: Any) -> bool:
    """Failure is only ever text, in words that depend on the version. What the command printed is no evidence."""
    if isinstance(fields, dict):
        return bool(fields.get("exit_code") or _at(fields, "metadata", "exit_code"))
    code = _EXIT_CODE.search(_OUTPUT.split(text[:1000], maxsplit=1)[0])
    return text.startswith("Script failed") or bool(code and int(code[1]))


def _decoded(value: Any) -> Any:
    """Arguments and outputs are often JSON inside a string."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def _at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _usage(tokens: _Tokens) -> Usage:
    given, made = tokens.input_tokens, tokens.output_tokens
    return Usage(given + made, input_tokens=given, output_tokens=made, cached_tokens=tokens.cached_input_tokens)
