"""JSON and YAML text as plain data that knows its lines.

Both formats are read as a stream of events, from which one builder makes the data. So no object is ever constructed,
nothing recurses, and a limit is enforced at the moment that it is passed. YAML's scalars are those of version 1.2.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import yaml

MAX_DEPTH = 64
MAX_ALIASED = 10_000_000  # Characters that aliases stand for, in all.
_VALUE_SIZE = 10  # What each value counts for, besides its text.

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}\n]|[^\s,:\[\]{}]+')
_STRAY_SPACE = re.compile(r"[ -]*\xa0|[^:]*:\xa0")  # A no-break space that indents, or follows a key.
_INTEGER = re.compile(r"[-+]?[0-9]+")
_PREFIXED_INTEGER = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_WORDS: dict[str, object] = {"": None, "~": None} | {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map"))}
_MERGE = "<<"


class Malformed(Exception):
    def __init__(self, code: str, line: int, message: str, fix: str) -> None:
        self.code, self.line, self.message, self.fix = code, line, message, fix


class Event(NamedTuple):
    type: Literal["mapping", "list", "end", "text", "bare", "alias"]
    line: int
    text: str = ""
    anchor: str | None = None


@dataclass(slots=True)
class _Node:
    value: Any
    line: int
    anchor: str | None = None
    size: int = _VALUE_SIZE  # With aliases expanded.
    height: int = 0
    key: str | None = None  # Of an open mapping: the key whose value comes next.
    lines: dict[Any, int] = field(default_factory=dict)


class Document:
    def __init__(self, events: Iterator[Event]) -> None:
        self.duplicates: list[Malformed] = []
        self._lines: dict[int, _Node] = {}  # By the identity of each list and mapping.
        self._anchors: dict[str, _Node] = {}
        self._aliased = 0
        self._open = [_Node([], 1)]
        for event in events:
            self._take(event)
        top = self._open[0]
        if len(top.value) > 1:
            raise Malformed("invalid_syntax", top.lines[1], "a second document begins here", "Keep only one in a file.")
        self.data: Any = top.value[0] if top.value else None

    def line_of(self, path: str) -> int:
        """The line of what a path such as `operators[2].agent` names, or of the nearest thing around it."""
        value, line, rest = self.data, 1, f".{path}"
        while node := self._lines.get(id(value)):
            if isinstance(value, list):
                match = re.match(r"\[(\d+)\]", rest)
                steps: dict[str, Any] = {match[0]: int(match[1])} if match and int(match[1]) < len(value) else {}
            else:  # A key may itself hold dots.
                keys = (rest[1 : stop.start()] for stop in re.finditer(r"(?!^)[.\[]|$", rest) if rest.startswith("."))
                steps = {f".{key}": key for key in keys if key in value}
            if not steps:
                break
            step = max(steps, key=len)
            value, line, rest = value[steps[step]], node.lines[steps[step]], rest.removeprefix(step)
        return line

    def _take(self, event: Event) -> None:
        parent = self._open[-1]
        if event.type == "end":
            self._place(self._close(self._open.pop()))
        elif isinstance(parent.value, dict) and parent.key is None:
            self._take_key(parent, event)
        elif event.type == "alias":
            self._place(self._expand(event))
        elif event.type in ("mapping", "list"):
            self._check_depth(1, event.line)
            self._open.append(_Node({} if event.type == "mapping" else [], event.line, event.anchor, height=1))
        else:
            value = _scalar(event) if event.type == "bare" else event.text
            self._place(_Node(value, event.line, event.anchor, _VALUE_SIZE + len(event.text)))

    def _take_key(self, mapping: _Node, event: Event) -> None:
        if event.type not in ("text", "bare"):
            raise Malformed("invalid_syntax", event.line, "a key must be text", "Put it in quotes.")
        if event.text in mapping.lines:
            message = f"the key {event.text!r:.80} is already on line {mapping.lines[event.text]}"
            self.duplicates.append(Malformed("duplicate_key", event.line, message, "Keep one of the two."))
        mapping.key, mapping.lines[event.text] = event.text, event.line
        mapping.size += len(event.text)

    def _place(self, node: _Node) -> None:
        if node.anchor:
            self._anchors[node.anchor] = node
        parent = self._open[-1]
        parent.size += node.size
        parent.height = max(parent.height, node.height + 1)
        if isinstance(parent.value, list):
            parent.lines[len(parent.value)] = node.line
            parent.value.append(node.value)
        else:
            parent.value[parent.key], parent.key = node.value, None

    def _close(self, node: _Node) -> _Node:
        self._lines[id(node.value)] = node
        if isinstance(node.value, dict) and _MERGE in node.value:
            merged = node.value.pop(_MERGE)
            for other in merged if isinstance(merged, list) else [merged]:
                if not isinstance(other, dict):
                    raise Malformed("invalid_syntax", node.lines[_MERGE], "`<<` merges mappings", "Give it one.")
                for key, value in other.items():
                    node.value.setdefault(key, value)
                    node.lines.setdefault(key, self._lines[id(other)].lines[key])
        return node

    def _expand(self, alias: Event) -> _Node:
        if (target := self._anchors.get(alias.text)) is None:
            message = f"no finished value has the anchor {alias.text!r:.80}"
            raise Malformed("invalid_syntax", alias.line, message, "Define it above. A value cannot contain itself.")
        self._aliased += target.size
        if self._aliased > MAX_ALIASED:
            message = f"aliases expand to more than {MAX_ALIASED:,} characters"
            raise Malformed("file_too_large", alias.line, message, "Use fewer aliases of aliases.")
        self._check_depth(target.height, alias.line)
        return _Node(target.value, alias.line, None, target.size, target.height)

    def _check_depth(self, height: int, line: int) -> None:
        if len(self._open) - 1 + height > MAX_DEPTH:
            raise _too_deep(line)


def json_events(text: str) -> Iterator[Event]:
    try:
        json.loads(
            text if text.strip() else "null", parse_int=str
        )  # From here on, the tokens are known to be in order.
    except json.JSONDecodeError as error:
        fix = "Correct the JSON. It allows no comments and no trailing commas; a .yaml file does."
        raise _bad_syntax(text, error.lineno, error.colno, f"{error.msg} (column {error.colno})", fix) from None
    except RecursionError:
        raise _too_deep(1) from None
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        match token := match[0]:
            case "\n":
                line += 1
            case "{" | "[":
                yield Event("mapping" if token == "{" else "list", line)
            case "}" | "]":
                yield Event("end", line)
            case "NaN" | "Infinity" | "-Infinity":
                raise Malformed("invalid_syntax", line, f"{token} is not JSON", "Write a finite number.")
            case _:
                yield Event("text", line, json.loads(token)) if token[0] == '"' else Event("bare", line, token)


def yaml_events(text: str) -> Iterator[Event]:
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            line = event.start_mark.line + 1 if event.start_mark else 1
            if (tag := getattr(event, "tag", None)) not in _TAGS:
                raise Malformed(
                    "invalid_syntax", line, f"only plain data is read, with no tag {tag!r:.80}", "Remove it."
                )
            if isinstance(event, yaml.ScalarEvent):
                yield Event("text" if tag or event.style else "bare", line, event.value, event.anchor)
            elif isinstance(event, yaml.CollectionStartEvent):
                yield Event("mapping" if isinstance(event, yaml.MappingStartEvent) else "list", line, "", event.anchor)
            elif isinstance(event, yaml.CollectionEndEvent):
                yield Event("end", line)
            elif isinstance(event, yaml.AliasEvent):
                yield Event("alias", line, event.anchor or "")
    except yaml.MarkedYAMLError as error:
        line, column = (mark.line + 1, mark.column + 1) if (mark := error.problem_mark) else (1, 1)
        fix = "Indent with spaces, and quote text that has `: `."
        raise _bad_syntax(text, line, column, str(error.problem), fix) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        message = f"YAML does not allow the character U+{error.character:04X}"
        raise Malformed("invalid_syntax", line, message, "Remove it, and save the file as UTF-8.") from None


def _bad_syntax(text: str, line: int, column: int, problem: str, fix: str) -> Malformed:
    """What pasting leaves behind is named, since a parser trips over it later, or in words that do not help."""
    lines = text.splitlines()
    source = "".join(lines[line - 1 : line])
    if source.startswith("```"):
        return Malformed("invalid_syntax", line, "this is a Markdown fence", "Remove the lines of ```.")
    for number in range(min(line, len(lines)), max(line - 2, 0), -1):
        if _STRAY_SPACE.match(lines[number - 1]):
            message = f"a no-break space stands for a space, in {lines[number - 1]!r:.80}"
            return Malformed("invalid_syntax", number, message, "Replace it with an ordinary space.")
    return Malformed("invalid_syntax", line, f"{problem}, in {source[max(column - 60, 0) :]!r:.80}", fix)


def _scalar(event: Event) -> object:
    text = event.text
    if text in _WORDS:
        return _WORDS[text]
    if number := _FLOAT.fullmatch(text) or _PREFIXED_INTEGER.fullmatch(text):
        if len(text) > 1000:
            raise Malformed("invalid_syntax", event.line, "a number has over 1,000 digits", "Put it in quotes.")
        if number.re is _PREFIXED_INTEGER:
            return int(text, 0)
        if _INTEGER.fullmatch(text):
            return int(text)
        value = float(text)
        # People write `tokens: 1e6` for a count.
        return int(value) if number[1] and value.is_integer() and abs(value) <= 2**53 else value
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else text


def _too_deep(line: int) -> Malformed:
    return Malformed("file_too_deep", line, f"values are nested more than {MAX_DEPTH} deep", "Flatten them.")
