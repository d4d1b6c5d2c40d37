"""Plans as files and as text. Whatever is wrong is a `PlanRejected` whose paths begin with the file and the line."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streamgraph.admission import parse_plan
from streamgraph.builder._syntax import Document, Event, Malformed, json_events, yaml_events
from streamgraph.values import storable
from streamgraph.vocabulary.errors import PlanRejected, Violation
from streamgraph.vocabulary.plans import Plan

MAX_BYTES = 32 * 2**20
_PLAN_SHAPE = "A plan has a list of `operators`."
_TEXT = "<text>"  # In place of a file's name.


def plan_from(source: Plan | Mapping[str, Any] | os.PathLike[str] | str) -> Plan:
    """A plan in any of its forms. A `str` is JSON or YAML and never a path, since a model may have written it."""
    if isinstance(source, os.PathLike):
        return load_plan(source)
    if not isinstance(source, str):
        return parse_plan(source)
    if re.fullmatch(r"[^\n{]{0,1000}\.(json|ya?ml)", source, re.IGNORECASE) and ": " not in source:
        fix = f"For a file, pass Path({source!r}) or sg.load_plan({source!r})."
        raise PlanRejected([Violation("not_a_plan", _TEXT, "text is read as a plan, and never as a path", fix)])
    return _parsed(_TEXT, _document(_TEXT, _text_events(source), _PLAN_SHAPE))


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Read a plan: as JSON if the name ends in `.json`, and otherwise as YAML."""
    return _parsed(path, _read(path))


def read_plan(path: str | os.PathLike[str], *, shape: str = _PLAN_SHAPE) -> dict[str, Any]:
    """A plan file's data with its fields unchecked, so that `admit` can report those along with all else.

    Another kind of file can be read by the same rules: `shape` says what it should hold.
    """
    return dict(_read(path, shape).data)


def locate(path: str | os.PathLike[str], error: PlanRejected) -> PlanRejected:
    """The same violations, each with its file and line, in the order of the file."""
    with suppress(PlanRejected):  # The file has changed since it was loaded.
        return _located(path, _read(path), error)
    return error


def _parsed(path: str | os.PathLike[str], document: Document) -> Plan:
    try:
        return parse_plan(document.data)
    except PlanRejected as error:
        raise _located(path, document, error) from None


def _located(path: str | os.PathLike[str], document: Document, error: PlanRejected) -> PlanRejected:
    lined = sorted(((document.line_of(each.path), each) for each in error.violations), key=lambda pair: pair[0])
    return PlanRejected([replace(each, path=f"{path}:{line}: {each.path}") for line, each in lined])


def _read(path: str | os.PathLike[str], shape: str = _PLAN_SHAPE) -> Document:
    return _document(path, _file_events(path), shape)


def _document(path: str | os.PathLike[str], events: Iterator[Event], shape: str) -> Document:
    try:
        document = Document(events)
        faults = document.duplicates
        if not isinstance(document.data, dict):
            message = "it is empty" if document.data is None else "it does not hold a mapping"
            faults = [Malformed("not_a_plan", 1, message, shape)]
    except Malformed as fault:
        faults = [fault]
    except OSError as error:
        raise PlanRejected([Violation("unreadable_file", str(path), str(error.strerror), "Check the path.")]) from None
    if faults:
        raise PlanRejected([Violation(each.code, f"{path}:{each.line}", each.message, each.fix) for each in faults])
    document.data.pop("$schema", None)  # Where an editor finds the plan's JSON Schema.
    return document


def _file_events(path: str | os.PathLike[str]) -> Iterator[Event]:
    yield from (json_events if Path(path).suffix.lower() == ".json" else yaml_events)(_text(path))


def _text_events(text: str) -> Iterator[Event]:
    if len(text) > MAX_BYTES:
        raise _too_large()
    yield from (json_events if re.match(r'\s*\{\s*"', text) else yaml_events)(storable(text))


def _too_large() -> Malformed:
    fix = "Pass large data as the run's input, and map over it."
    return Malformed("file_too_large", 1, f"it is larger than {MAX_BYTES // 2**20} MiB", fix)


def _text(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise _too_large()
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Malformed("unreadable_file", line, "the text is not UTF-8", "Save the file as UTF-8.") from None
