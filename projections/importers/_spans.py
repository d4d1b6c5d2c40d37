"""Reads spans out of their envelopes (OTLP, Tempo, a flat list), and keeps of each only what the importer uses."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from streamgraph.projections.importers._recording import MALFORMED, MAX_COUNT, Recording, parse, plausible, seconds
from streamgraph.vocabulary.outcomes import Usage

# For each meaning, its attributes in order of preference.
_MEANINGS = {
    "operation": ("gen_ai.operation.name",),
    "kind": ("openinference.span.kind",),
    "input": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cached": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "model": ("gen_ai.response.model", "gen_ai.request.model", "llm.model_name"),
    "agent": ("gen_ai.agent.name", "agent.name"),
    "tool": ("gen_ai.tool.name", "tool.name"),
    "arguments": ("gen_ai.tool.call.arguments", "input.value"),
    "result": ("gen_ai.tool.call.result", "output.value", "gen_ai.output.messages"),
    # What our own export adds.
    **{name: (f"streamgraph.usage.{name}",) for name in ("tokens", "usd", "tool_calls")},
    **{name: (f"streamgraph.{name}",) for name in ("status", "unknown", "operator", "inputs", "attempts")},
    "failed_items": ("streamgraph.failed_items",),
    "label": ("streamgraph.agent",),
}
_MEANING_OF = {name: (-rank, meaning) for meaning, names in _MEANINGS.items() for rank, name in enumerate(names)}
_ERROR = (2, "2", "ERROR", "STATUS_CODE_ERROR")

Ticket = tuple[int, int] | None
"""Where a value is in the spool."""


class Exported(msgspec.Struct, gc=False):
    """What only a span of our own export says."""

    status: str
    unknown: list[str] | None
    """On a run's span: the totals that its records do not give."""
    operator: str | None
    inputs: list[str]
    attempts: int
    failed_items: int


class Span(msgspec.Struct, gc=False):
    id: str
    parent: str | None
    role: str | None
    """agent, tool or handoff."""
    name: str
    start: float | None
    end: float | None
    error: str | None
    usage: Usage | None
    model: str | None
    arguments: Ticket = None
    result: Ticket = None
    exported: Exported | None = None


class _Attribute(msgspec.Struct, gc=False):
    key: str
    value: Any = None


class _Status(msgspec.Struct, gc=False):
    code: int | str | None = None
    status_code: int | str | None = None
    message: str | None = None
    description: str | None = None


class _Context(msgspec.Struct, gc=False):
    span_id: str | None = None


class _Node(msgspec.Struct, gc=False):
    """A span, or any envelope around spans, in either spelling."""

    resourceSpans: "tuple[_Node, ...]" = ()
    resource_spans: "tuple[_Node, ...]" = ()
    batches: "tuple[_Node, ...]" = ()
    scopeSpans: "tuple[_Node, ...]" = ()
    scope_spans: "tuple[_Node, ...]" = ()
    instrumentationLibrarySpans: "tuple[_Node, ...]" = ()
    spans: "tuple[_Node, ...]" = ()
    trace: "_Node | str | None" = None
    spanId: str | None = None
    span_id: str | None = None
    context: _Context | None = None
    parentSpanId: str | None = None
    parent_span_id: str | None = None
    parent_id: str | None = None
    name: str = ""
    startTimeUnixNano: int | float | str | None = None
    start_time_unix_nano: int | float | str | None = None
    start_time: int | float | str | None = None
    endTimeUnixNano: int | float | str | None = None
    end_time_unix_nano: int | float | str | None = None
    end_time: int | float | str | None = None
    attributes: msgspec.Raw = msgspec.Raw(b"null")  # Decoded a span at a time: they are nearly all of a file.
    status: _Status | int | str | None = None


_Document: Any = _Node | list[_Node]
_Attributes: Any = list[_Attribute] | dict[str, Any] | None


class Spool:
    """Keeps the spans' text on disk until it is its turn, since all spans are read before the first is used."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0

    def put(self, value: Any) -> Ticket:
        if value is None:
            return None
        start = self._size
        self._size += self._file.write(msgspec.json.encode(value))
        return start, self._size - start

    def get(self, ticket: Ticket) -> Any:
        if ticket is None:
            return None
        self._file.seek(ticket[0])
        return msgspec.json.decode(self._file.read(ticket[1]))


def spans_in(recording: Recording, file: Path, spool: Spool) -> Iterator[Span]:
    if _has_lines(recording.head(file)):
        documents = (document for _, document in recording.lines(file, _Document))
    else:
        documents = (document for document in [recording.document(file, _Document)] if document)
    for document in documents:
        found = list(_unpack(document if isinstance(document, list) else [document]))
        if not found:
            recording.skip("JSON value without spans")
        for id, node in found:
            try:
                meanings = _meanings(parse(bytes(node.attributes), _Attributes))
            except MALFORMED:
                meanings = {}
                recording.skip("attributes of an unknown shape")
            yield _span(id, node, meanings, spool)


def _meanings(attributes: list[_Attribute] | dict[str, Any] | None) -> dict[str, Any]:
    values = {each.key: each.value for each in attributes} if isinstance(attributes, list) else attributes or {}
    names = sorted(values.keys() & _MEANING_OF.keys(), key=_MEANING_OF.__getitem__)  # The preferred one comes last.
    return {_MEANING_OF[name][1]: _unwrapped(values[name]) for name in names if values[name] is not None}


def _has_lines(head: str) -> bool:
    """A value for each line, unless the first line leaves one open."""
    first, newline, _ = head.lstrip().partition("\n")
    return not newline or first.rstrip().endswith(("}", "]"))


def _unpack(nodes: Iterable[_Node]) -> Iterator[tuple[str, _Node]]:
    for node in nodes:
        if id := node.spanId or node.span_id or (node.context and node.context.span_id):
            yield id, node
        elif isinstance(node.trace, _Node):
            yield from _unpack([node.trace])
        else:
            resources = node.resourceSpans or node.resource_spans or node.batches
            scopes = node.scopeSpans or node.scope_spans or node.instrumentationLibrarySpans
            yield from _unpack(resources or scopes or node.spans)


def _span(id: str, node: _Node, meanings: dict[str, Any], spool: Spool) -> Span:
    get = meanings.get
    operation, kind = get("operation"), get("kind")
    role = None
    if operation == "invoke_agent" or kind == "AGENT":
        role = "agent"
    elif operation == "execute_tool" or kind == "TOOL":
        role = "tool"
    elif operation == "agent_handoff":
        role = "handoff"
    status = node.status if isinstance(node.status, _Status) else _Status(node.status)
    failed = (status.code or status.status_code) in _ERROR
    given, made, usage, model = _count(get("input")), _count(get("output")), None, get("model")
    if given is not None or made is not None:
        given, made, cached = given or 0, made or 0, _count(get("cached")) or 0
        usage = Usage(given + made, input_tokens=given, output_tokens=made, cached_tokens=cached)
    span = Span(
        id=id,
        parent=node.parentSpanId or node.parent_span_id or node.parent_id,
        role=role,
        name=str(get(role or "") or node.name),
        start=_time(node.startTimeUnixNano or node.start_time_unix_nano or node.start_time),
        end=_time(node.endTimeUnixNano or node.end_time_unix_nano or node.end_time),
        error=(status.message or status.description or "") if failed else None,
        usage=usage,
        model=str(model) if model else None,
    )
    if (tokens := _count(get("tokens"))) is not None:
        usd, counts = get("usd"), [_count(get(name)) or 0 for name in ("tool_calls", "input", "output", "cached")]
        span.usage = Usage(tokens, usd if isinstance(usd, float) and 0 <= usd <= MAX_COUNT else 0.0, *counts)
    if "status" in meanings:
        span.exported = _exported(meanings)
        if span.exported.operator:
            span.role, span.name = "agent", str(get("label") or "")
        elif role == "agent":  # An attempt, which is part of its operator, or a supervisor's turn.
            span.role = None
    if span.role:
        span.arguments, span.result = spool.put(get("arguments")), spool.put(get("result"))
    return span


def _exported(meanings: dict[str, Any]) -> Exported:
    get = meanings.get
    return Exported(
        status=str(get("status")),
        unknown=_texts(get("unknown")) if get("operation") == "invoke_workflow" else None,
        operator=str(get("operator") or "") or None,
        inputs=_texts(get("inputs")),
        attempts=_count(get("attempts")) or 0,
        failed_items=_count(get("failed_items")) or 0,
    )


def _texts(value: Any) -> list[str]:
    items = value.get("values") if isinstance(value, dict) else value
    return [str(_unwrapped(each)) for each in items] if isinstance(items, list) else []


def _unwrapped(value: Any) -> Any:
    """OTLP puts each value in an object whose one key names its type."""
    if isinstance(value, dict) and len(value) == 1:
        [(key, inner)] = value.items()
        if key.endswith(("Value", "_value")):
            return inner
    return value


def _count(value: Any) -> int | None:
    if value is not None:
        with suppress(ValueError, TypeError, OverflowError):
            return count if 0 <= (count := int(float(value))) <= MAX_COUNT else None
    return None


def _time(value: float | str | None) -> float | None:
    try:
        return plausible(float(value or 0) / 1e9)
    except (ValueError, OverflowError):
        return seconds(str(value))
