"""Two readings of a stored value that need no annotation: a digest of its content, and JSON."""

import json
import math
from base64 import b64encode
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw, msgpack, to_builtins

from streamgraph.values._encode import encode, is_native
from streamgraph.values._format import list_header, map_header
from streamgraph.values._refs import Fetch, Ref, follow, plain

_pack_sorted = msgpack.Encoder(order="sorted").encode
_TEXT_MARKS = frozenset([*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB])  # Text has only one stored form.
_PRINTABLE_BITS = 14_000  # Python refuses to print an integer of more than 4,300 digits
_BEYOND_FLOATS = "9" * 400 + ".5"  # like infinity, it is above every bound and is no integer


def fingerprint(ref: Ref, fetch: Fetch) -> str:
    """32 hex digits that depend on content alone: not on the order of keys, nor on which parts are pointers."""
    data = follow(ref, fetch)
    return sha256(data if data[0] in _TEXT_MARKS else _sorted(plain(data, fetch))).hexdigest()[:32]


def _sorted(value: Any) -> bytes:
    try:
        return _pack_sorted(value) if is_native(value) else _canonical(value)
    except (TypeError, OverflowError, UnicodeEncodeError):  # msgspec sorts only string keys, and lacks our scalars
        return _canonical(value)


def _canonical(value: Any) -> bytes:
    if isinstance(value, dict):
        return map_header(len(value)) + b"".join(sorted(_canonical(k) + _canonical(v) for k, v in value.items()))
    if isinstance(value, list | tuple):
        return list_header(len(value)) + b"".join(map(_canonical, value))
    return encode(value)


def jsonable(ref: Ref, fetch: Fetch, *, keep_numbers: bool = False) -> Any:
    """The value as builtins that strict JSON can hold. Whatever JSON lacks becomes a string."""
    value = plain(ref, fetch)
    with suppress(TypeError, ValueError, OverflowError):
        if msgspec.json.decode(msgspec.json.encode(value)) == value:  # most values are JSON, and this finds out in C
            return value
    return as_json(value, keep_numbers=keep_numbers)


def as_json(value: Any, *, keep_numbers: bool = False) -> Any:
    """With `keep_numbers`, NaN, the infinities and huge integers become numbers that a schema can be tested on."""
    match value:
        case str():
            return value if value.isascii() else value.encode(errors="backslashreplace").decode()
        case float() if not math.isfinite(value):
            return Decimal(f"{'-' if value < 0 else ''}{_BEYOND_FLOATS}") if keep_numbers else json.dumps(value)
        case int() if value.bit_length() > _PRINTABLE_BITS:
            return value >> (value.bit_length() - _PRINTABLE_BITS) if keep_numbers else hex(value)
        case None | int() | float():
            return value
        case list() | tuple():
            return [as_json(item, keep_numbers=keep_numbers) for item in value]
        case dict():
            fields: dict[str, Any] = {}
            for key, item in value.items():
                name = shown if isinstance(shown := as_json(key), str) else json.dumps(shown)
                while name in fields:  # as for 1 beside "1"
                    name += "'"
                fields[name] = as_json(item, keep_numbers=keep_numbers)
            return fields
        case bytes() | Raw():
            return b64encode(bytes(value)).decode()
        case msgpack.Ext():
            return [value.code, as_json(value.data)]
        case date() | time():
            return value.isoformat()
        case timedelta():
            return to_builtins(value)
    return as_json(str(value))


def storable(text: str) -> str:
    """Text that a record's own fields can hold. Unlike values, they cannot keep the lone surrogates of a file name."""
    return text.encode(errors="backslashreplace").decode()
