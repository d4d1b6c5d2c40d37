"""Claude Code transcripts: a session's file, with its sub-agents inline (1.x) or in files of their own.

A child's file does not name the call that spawned it. The parent's result does, but only once the child has finished,
so the parents are searched for those links first. Without one, a child belongs to the call whose prompt is its first
message, and that link is inferred. A child ends when its parent hears of it; a session has no recorded end.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from streamgraph.projections.importers._contract import Called, Ended, Event, Importer, Returned, Said, Spent, Started
from streamgraph.projections.importers._interleaving import Interleaving
from streamgraph.projections.importers._recording import Count, Recording, seconds
from streamgraph.vocabulary.errors import BadRecording
from streamgraph.vocabulary.outcomes import Usage

ROOT = "root"
_SIGNATURE = re.compile(r'"(parentUuid|isSidechain|leafUuid)"\s*:|(?m:^(?=.*"sessionId")(?=.*"type"\s*:\s*"user"))')
_NOTIFICATION = re.compile(r"<task-notification>.*?<task-id>(.*?)</task-id>.*?<status>(.*?)</status>", re.DOTALL)
_RESULT = re.compile(r"<result>(.*)</result>", re.DOTALL)
_SPAWNING = ("Task", "Agent")
_ENDINGS: dict[str, Literal["completed", "failed", "cancelled"]] = {
    "completed": "completed",
    "failed": "failed",
    "killed": "cancelled",
    "stopped": "cancelled",
}
# Understood, but they say nothing of the work, or only repeat it.
_QUIET = {
    *("progress", "system", "summary", "file-history-snapshot", "last-prompt", "mode", "permission-mode"),
    *("ai-title", "custom-title", "agent-name", "pr-link", "tag"),
}


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None


class _Block(msgspec.Struct, gc=False):
    type: str = ""
    text: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None


class _Message(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: str | list[_Block] | None = None
    usage: _Usage | None = None

    @property
    def blocks(self) -> list[_Block]:
        return [_Block("text", self.content)] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks)


class _Details(msgspec.Struct, rename="camel", gc=False):
    """The few fields that matter of a tool's result, a progress report or an attachment."""

    agent_id: Any = None
    status: Any = None
    prompt: Any = None


class _Line(msgspec.Struct, rename="camel", gc=False):
    type: str
    uuid: str | None = None
    parent_uuid: str | None = None
    logical_parent_uuid: str | None = None
    session_id: str | None = None
    timestamp: str | None = None
    is_sidechain: bool | None = None
    is_meta: bool | None = None
    message: _Message | None = None
    content: Any = None
    attachment: _Details | None = None
    data: _Details | None = None
    tool_use_result: _Details | str | list[Any] | float | bool | None = None
    parent_call: str | None = msgspec.field(default=None, name="parentToolUseID")

    @property
    def result(self) -> _Details | None:
        return self.tool_use_result if isinstance(self.tool_use_result, _Details) else None


class ClaudeCode(Importer):
    name = "claude-code"

    def recognises(self, head: str) -> bool:
        return bool(_SIGNATURE.search(head))

    def read(self, recording: Recording) -> Iterator[Event]:
        sessions = [file for file in recording.files if not file.match("agent-*")] or recording.files
        if len(sessions) > 1:
            raise BadRecording(
                f"{recording.path} has {len(sessions)} transcripts, such as {sessions[0].name} and {sessions[1].name}. "
                "Give the file of one session: its sub-agents are found from there."
            )
        return _Session(recording, sessions[0]).events()


class _Session:
    def __init__(self, recording: Recording, file: Path) -> None:
        self._recording, self._file = recording, file
        self._merged = Interleaving()
        self._unread: dict[str, Path] = {}  # The children's files, by agent.
        self._child_of: dict[str, str] = {}  # By call.
        self._unlinked: dict[str, list[str]] = {}  # The children that no line links, by prompt.
        self._spawns: dict[str, Called] = {}  # The open spawning calls.
        self._turns: dict[str, int] = {}
        self._chains: dict[str | None, str] = {}  # The agent of each inline line.

    def events(self) -> Iterator[Event]:
        self._find_children()
        self._merged.add(self._transcript(self._file, ROOT))
        yield from self._merged
        while self._unread:  # No call is known to have spawned these.
            agent = next(iter(self._unread))
            first = self._first(self._unread[agent])
            self._merged.add(self._start(agent, seconds(first.timestamp) if first else None, None, inferred=True))
            yield from self._merged

    def _find_children(self) -> None:
        recording, file = self._recording, self._file
        if file.match("agent-*") or not (first := self._first(file)):
            return
        names = dict.fromkeys(filter(None, (file.stem, first.session_id)))
        folders = [file.parent / name for name in names if Path(name).name == name != ".." and "\0" not in name]
        nested = [path for folder in folders for path in recording.find(folder, "agent-*.jsonl")]
        prompts = {}
        for path in (*nested, *recording.find(file.parent, "agent-*.jsonl", deep=False)):
            agent, opening = path.stem.removeprefix("agent-"), self._first(path)
            if agent.startswith("acompact-"):
                recording.skip("compaction transcript")
            elif opening and (path.parent != file.parent or opening.session_id == first.session_id):
                self._unread[agent], prompts[agent] = path, opening.message.text if opening.message else ""
        for path in (file, *self._unread.values()) if self._unread else ():
            for _, line in recording.lines(path, _Line, having=b'"agentId"' if path == file else b'"toolUseResult"'):
                self._child_of.update(_links(line))
        linked = set(self._child_of.values())
        for agent, prompt in prompts.items():
            if agent not in linked:
                self._unlinked.setdefault(prompt, []).append(agent)

    def _first(self, file: Path) -> _Line | None:
        return next((line for _, line in self._recording.lines(file, _Line, having=b'"message"')), None)

    def _transcript(self, file: Path, owner: str) -> Iterator[Event]:
        has_inline = owner == ROOT and not file.match("agent-*")
        last_usage = None
        for number, line in self._recording.lines(file, _Line):
            agent, message = owner, line.message
            if line.is_sidechain and has_inline and line.uuid:
                agent = self._chains.get(line.parent_uuid or line.logical_parent_uuid, line.uuid)
                self._chains[line.uuid] = agent
            if line.type in _QUIET:
                continue
            time, id = seconds(line.timestamp), line.uuid or f"{line.session_id}:{agent}:{number}"
            if agent not in self._turns and message:
                yield from self._open(agent, time, message.text)
            if line.type == "assistant" and message:
                if message.usage and (message.id or id, message.usage) != last_usage:
                    last_usage = message.id or id, message.usage
                    yield Spent(agent, time, message.id or id, _usage(message.usage), message.model)
                for index, block in enumerate(message.blocks):
                    if block.type == "tool_use":
                        call = Called(agent, time, block.id or f"{id}:{index}", block.name, block.input)
                        yield call
                        if block.name in _SPAWNING:
                            yield from self._spawn(call)
                    elif block.text:
                        yield Said(agent, time, f"{id}:{index}", block.text)
            elif line.type == "user" and message:
                for index, block in enumerate(message.blocks):
                    if block.type == "tool_result":
                        if block.tool_use_id in self._spawns:
                            yield from self._collect(line, block, time)
                        yield Returned(agent, time, block.tool_use_id, block.content, bool(block.is_error))
                    elif block.text:
                        by_user = agent == ROOT and not line.is_meta
                        yield from self._hear(
                            Said(agent, time, f"{id}:{index}", block.text, "user" if by_user else "system")
                        )
            elif line.type == "attachment":
                if line.attachment and isinstance(prompt := line.attachment.prompt, str):
                    yield from self._hear(Said(agent, time, id, prompt, "user"))
            elif line.type == "queue-operation":
                yield from self._notified(str(line.content), time)
            else:
                self._recording.skip(f"line of type {line.type[:60]}")

    def _open(self, agent: str, time: float | None, prompt: str) -> Iterator[Event]:
        if agent == ROOT:
            self._turns[ROOT] = 0
            yield Started(ROOT, time, label="claude-code")
            return
        calls = (call for call in self._spawns.values() if call.id not in self._child_of)
        call = next((call for call in calls if _argument(call, "prompt") == prompt), None)
        yield from self._start(agent, time, call, inferred=True)

    def _spawn(self, call: Called) -> Iterator[Event]:
        child = self._child_of.get(call.id)
        if call.id in self._spawns or (child in self._turns and not _argument(call, "resume")):
            return  # The line is a copy.
        self._spawns[call.id] = call
        if child:
            yield from self._start(child, call.time, call)
        elif candidates := self._unlinked.get(_argument(call, "prompt") or "\0"):
            yield from self._start(candidates.pop(0), call.time, call, inferred=True)

    def _start(self, agent: str, time: float | None, call: Called | None, inferred: bool = False) -> Iterator[Event]:
        turn = self._turns[agent] = self._turns.get(agent, -1) + 1
        parent = call.agent if call else ROOT
        started = Started(agent, time, turn, parent=parent, inferred=[parent] if inferred else ())
        if call:
            self._child_of[call.id], started.call = agent, call.id
            started.label, started.description = _argument(call, "subagent_type"), _argument(call, "description")
        file = self._unread.pop(agent, None)
        yield started
        if file:
            self._merged.add(self._transcript(file, agent))
        elif not turn and agent not in self._chains:
            self._recording.skip("missing sub-agent transcript")

    def _collect(self, line: _Line, block: _Block, time: float | None) -> Iterator[Event]:
        """What the result of a spawning call says of the child."""
        call = self._spawns.pop(block.tool_use_id)
        child = dict(_links(line)).get(call.id) or self._child_of.get(call.id)
        if child is None:
            return
        if child not in self._turns or call.id not in self._child_of:
            yield from self._start(child, call.time, call)
        status = str(line.result.status or "") if line.result else ""
        if block.is_error or not status or status in _ENDINGS:
            ending = "failed" if block.is_error else _ENDINGS.get(status, "completed")
            yield Ended(child, time, ending, block.content, self._turns[child])

    def _hear(self, said: Said) -> Iterator[Event]:
        for ended in self._notified(said.value, said.time):
            said.role, said.awaited = "system", [*said.awaited, ended.agent]
            yield ended
        yield said

    def _notified(self, text: str, time: float | None) -> Iterator[Ended]:
        for part in text.split("</task-notification>")[:-1]:
            # Background shell commands use the same tag, with ids that are no agent's.
            if (found := _NOTIFICATION.search(part)) and found[1] in self._turns and found[2] in _ENDINGS:
                result = _RESULT.search(part)
                yield Ended(found[1], time, _ENDINGS[found[2]], result and result[1], self._turns[found[1]])


def _links(line: _Line) -> Iterator[tuple[str, str]]:
    """The calls that a line links to the children that they spawned."""
    if line.data and line.parent_call and isinstance(line.data.agent_id, str):
        yield line.parent_call, line.data.agent_id
    elif line.result and line.message and isinstance(line.result.agent_id, str):
        yield from ((block.tool_use_id, line.result.agent_id) for block in line.message.blocks if block.tool_use_id)


def _argument(call: Called, name: str) -> str | None:
    value = call.arguments.get(name) if isinstance(call.arguments, dict) else None
    return value if isinstance(value, str) else None


def _usage(usage: _Usage) -> Usage:
    fresh, output, cached = usage.input_tokens or 0, usage.output_tokens or 0, usage.cache_read_input_tokens or 0
    total = fresh + output + cached + (usage.cache_creation_input_tokens or 0)
    return Usage(total, input_tokens=fresh, output_tokens=output, cached_tokens=cached)
