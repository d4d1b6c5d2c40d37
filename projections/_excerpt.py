"""A stored value as text, decoded a piece at a time.

So its start costs little however large it is, and the whole of it never keeps other threads waiting.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Raw, ValidationError, msgpack

from streamgraph.projections._json import as_json
from streamgraph.values import Fetch, Ref, list_of, pick, plain, pointers

WHOLE_BYTES = 10_000  # Up to here it is faster to decode a part than to open it.
BATCH = 50

_open = msgpack.Decoder(list[Raw] | dict[str, Raw]).decode
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Excerpt(NamedTuple):
    text: str
    length: int | None
    """Of the whole text; None if it is long, and was not read to its end."""


def text_of(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else _dumps(value)


def excerpt_of(ref: Ref, fetch: Fetch, characters: int) -> Excerpt:
    """The first characters of the value's `text_of`."""
    pieces, shown, length = _pieces(ref, fetch, outermost=True), [], 0
    for piece in pieces:
        shown.append(piece)
        if (length := length + len(piece)) > characters:
            break
    return Excerpt("".join(shown)[:characters], length if next(pieces, None) is None else None)


def json_of(ref: Ref, fetch: Fetch) -> str:
    return "".join(_pieces(ref, fetch))


def _pieces(ref: Ref, fetch: Fetch, *, outermost: bool = False) -> Iterator[str]:
    data = pick(ref, "", fetch) or ref
    try:
        parts = _open(data) if len(data) > WHOLE_BYTES or pointers(data) else None
    except (ValidationError, UnicodeError):  # A scalar, or a mapping whose keys JSON has to spell otherwise.
        parts = None
    if not parts:
        yield (text_of if outermost else _dumps)(plain(data, fetch))
    elif isinstance(parts, list):
        for start in range(0, len(parts), BATCH):
            batch = [bytes(part) for part in parts[start : start + BATCH]]
            yield ", " if start else "["
            if sum(map(len, batch)) <= WHOLE_BYTES and not pointers(joined := list_of(batch)):
                yield _dumps(plain(joined, fetch))[1:-1]
                continue
            for index, part in enumerate(batch):
                yield ", " * bool(index)
                yield from _pieces(part, fetch)
        yield "]"
    else:
        for index, (name, field) in enumerate(parts.items()):
            yield f"{', ' if index else '{'}{_dumps(name)}: "
            yield from _pieces(bytes(field), fetch)
        yield "}"


def _dumps(value: Any) -> str:
    return _encode(as_json(value))
