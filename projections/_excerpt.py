"""The start of a value as text, which costs little however large the value is: the rest is never decoded."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Raw, ValidationError, msgpack

from streamgraph.projections._json import as_json
from streamgraph.values import Fetch, Ref, pick, plain, pointers

WHOLE_BYTES = 10_000  # Up to here it is faster to decode a part than to open it.

_open = msgpack.Decoder(list[Raw] | dict[str, Raw]).decode
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Excerpt(NamedTuple):
    text: str
    length: int | None
    """Of the whole text; None if it is long, and was not read to its end."""


def text_of(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else _json_of(value)


def excerpt_of(ref: Ref, fetch: Fetch, characters: int) -> Excerpt:
    """The first characters of the value's `text_of`."""
    pieces, shown, length = _pieces(ref, fetch, outermost=True), [], 0
    for piece in pieces:
        shown.append(piece)
        if (length := length + len(piece)) > characters:
            break
    return Excerpt("".join(shown)[:characters], length if next(pieces, None) is None else None)


def _pieces(ref: Ref, fetch: Fetch, *, outermost: bool = False) -> Iterator[str]:
    data = pick(ref, "", fetch) or ref
    try:
        parts = _open(data) if len(data) > WHOLE_BYTES or pointers(data) else None
    except (ValidationError, UnicodeError):  # A scalar, or a mapping whose keys JSON has to spell otherwise.
        parts = None
    if not parts:
        yield (text_of if outermost else _json_of)(plain(data, fetch))
    elif isinstance(parts, list):
        for index, part in enumerate(parts):
            yield ", " if index else "["
            yield from _pieces(bytes(part), fetch)
        yield "]"
    else:
        for index, (name, part) in enumerate(parts.items()):
            yield f"{', ' if index else '{'}{_json_of(name)}: "
            yield from _pieces(bytes(part), fetch)
        yield "}"


def _json_of(value: Any) -> str:
    return _encode(as_json(value))
