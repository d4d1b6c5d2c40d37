"""Shapes: what an annotation means for stored data.

A shape builds an object from plain data, or raises `Misfit`, and carries the JSON Schema of the data that it accepts.
Each constructor here gives both, so that admission and decoding cannot drift apart.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import repeat
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from streamgraph.values._encode import encode
from streamgraph.values._format import freeze, unwrap
from streamgraph.values._misfit import Misfit, brief, expected, name_of, nearest
from streamgraph.values._pydantic import misfit_of
from streamgraph.values._views import as_json
from streamgraph.vocabulary.errors import BadValue

Schema = dict[str, Any]
Build = Callable[[Any], Any]

CLOSED = "x-closed"
"""Marks the schema of a class: its values have no other fields, though a decoder would ignore any."""


class Shape(NamedTuple):
    build: Build
    schema: Schema
    kept: frozenset[type] = frozenset()  # data of these types is its own result, so containers can skip the call


class Field(NamedTuple):
    key: str
    shape: Shape
    required: bool
    aliases: Sequence[str] = ()


_LISTS = (list, tuple)

ANYTHING = Shape(lambda data: data, {})

SCALAR_SCHEMAS: dict[type, Schema] = {
    type(None): {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    bytes: {"type": "string", "contentEncoding": "base64"},
    bytearray: {"type": "string", "contentEncoding": "base64"},
    memoryview: {"type": "string", "contentEncoding": "base64"},
    Decimal: {"type": ["string", "number"], "format": "decimal"},
    UUID: {"type": "string", "format": "uuid"},
    datetime: {"type": "string", "format": "date-time"},
    date: {"type": "string", "format": "date"},
    time: {"type": "string", "format": "time"},
    timedelta: {"type": "string", "format": "duration"},
    msgspec.Raw: {},
    msgspec.msgpack.Ext: {},
}


def attempt(make: Build, data: Any) -> Any:
    """Calls code that is not ours, which may refuse its input with any exception."""
    try:
        return make(data)
    except Exception as error:
        raise misfit_of(error) from error


def refined(shape: Shape, make: Build) -> Shape:
    return Shape(lambda data: attempt(make, shape.build(data)), shape.schema)


def lenient(shape: Shape) -> Shape:
    """For data that a validator sees first: what does not fit is left for it to judge."""

    def build(data: Any) -> Any:
        try:
            return shape.build(data)
        except Misfit:
            return data

    return Shape(build, {})


def scalar(kind: type) -> Shape:
    """Takes its own type, and the form that JSON has for it: text for a time or a UUID, an integer for a float."""

    def build(data: Any) -> Any:
        if type(data) is kind:
            return data
        if type(data) in (str, int, float, bytes) and kind is not msgspec.Raw:  # msgspec would round a Decimal
            with suppress(msgspec.ValidationError, OverflowError, UnicodeEncodeError):
                return msgspec.convert(data, kind, builtin_types=(bytes, bytearray, memoryview))
        raise expected(name_of(kind), data)

    return Shape(build, SCALAR_SCHEMAS[kind], frozenset({kind}))


def path(kind: type) -> Shape:
    def build(data: Any) -> Any:
        if not isinstance(data, str | PurePath):
            raise expected("a path", data)
        return data if isinstance(data, kind) else attempt(kind, data)

    return Shape(build, {"type": "string", "format": "path"})


def choice(options: Iterable[Any]) -> Shape:
    """Matched by stored form, where True is not 1 and an enum's member is its value."""
    table = {encode(option): option for option in options}
    stored = [msgspec.msgpack.decode(data, ext_hook=unwrap) for data in table]

    def build(data: Any) -> Any:
        if (key := encode(data)) not in table:
            raise expected(f"one of {brief(stored, 200)}", data)
        return table[key]

    return Shape(build, {"enum": as_json(stored)})


def enumeration(kind: type[Enum], *, is_open: bool) -> Shape:
    """An open enum, such as a `Flag`, also makes members that it does not list."""
    listed = choice(kind)
    value_types = {type(member.value) for member in kind}
    if not is_open:
        return listed
    return Shape(lambda data: attempt(kind, data) if type(data) in value_types else listed.build(data), {})


def union(members: Sequence[Shape], *, optional: bool) -> Shape:
    """No class name is stored, so the member is the first that gives the data back unchanged, or else that fits."""

    def build(data: Any) -> Any:
        if data is None and optional:
            return None
        if len(members) == 1:
            return members[0].build(data)
        fits, misfits, stored = [], [], None
        for member in members:
            try:
                fits.append(member.build(data))
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            if fits[-1] is data or len(misfits) == len(members) - 1:
                return fits[-1]
            with suppress(BadValue):
                stored = stored or encode(data)
                if encode(fits[-1]) == stored:
                    return fits[-1]
        if fits:
            return max(fits, key=lambda fit: _keys_kept(fit, data))
        raise nearest(misfits)

    kept = members[0].kept | ({type(None)} if optional else set())
    return Shape(build, {"anyOf": [member.schema for member in members] + [{"type": "null"}] * optional}, kept)


def _keys_kept(fit: object, data: object) -> int:
    if not isinstance(data, dict):
        return 0
    return sum(key in fit if isinstance(fit, dict) else hasattr(fit, str(key)) for key in data)


def _build_each(builds: Iterable[Build], items: Iterable[Any]) -> list[Any]:
    built: list[Any] = []
    try:
        for build, item in zip(builds, items, strict=False):
            built.append(build(item))
    except Misfit as misfit:
        misfit.under(len(built))
        raise
    return built


def sequence(item: Shape, make: Build) -> Shape:
    def build(data: Any) -> Any:
        if not isinstance(data, _LISTS):
            raise expected("a list", data)
        is_built = item.kept.issuperset(map(type, data))
        return attempt(make, data if is_built else _build_each(repeat(item.build), data))

    return Shape(build, {"type": "array", "items": item.schema})


def hashable(shape: Shape) -> Shape:
    return Shape(freeze, {}) if shape is ANYTHING else shape


def row(items: Sequence[Shape], required: int, make: Build) -> Shape:
    """A list with a type for each position."""
    builds = [item.build for item in items]
    length = str(required) if required == len(items) else f"{required} to {len(items)}"

    def build(data: Any) -> Any:
        if not isinstance(data, _LISTS):
            raise expected(f"a list of {length} items", data)
        if not required <= len(data) <= len(items):
            raise Misfit(f"expected a list of {length} items, got {len(data)}")
        return attempt(make, _build_each(builds, data))

    positions = {"prefixItems": [item.schema for item in items]} if items else {}
    return Shape(build, {"type": "array", **positions, "items": False, "minItems": required})


def mapping(key: Shape, value: Shape, make: Build) -> Shape:
    def build(data: Any) -> Any:
        if not isinstance(data, dict):
            raise expected("a mapping", data)
        built = {}
        for name, item in data.items():
            try:
                built[key.build(name)] = value.build(item)
            except Misfit as misfit:
                misfit.under(name)
                raise
        if len(built) < len(data):
            raise Misfit("two keys of this mapping would become one")
        return attempt(make, built)

    return Shape(build, {"type": "object", "additionalProperties": value.schema})


def record(title: str, fields: Sequence[Field], extra: str | None = None) -> Shape:
    """Builds a dict of the fields. Unknown ones are dropped, unless `extra` is "allow" or "forbid"."""
    # Tags come first, so that the wrong member of a union is refused before anything large is built.
    ordered = sorted(fields, key=lambda field: "enum" not in field.shape.schema)
    shapes = {alias: field.shape for field in ordered for alias in field.aliases}
    shapes |= {field.key: field.shape for field in ordered}
    steps = [(key, shape.kept, shape.build) for key, shape in shapes.items()]
    known = frozenset(shapes)
    required = [field for field in fields if field.required]

    def fields_in(data: dict[Any, Any]) -> dict[Any, Any]:
        for field in required:
            if field.key not in data and data.keys().isdisjoint(field.aliases):
                raise Misfit(f"{title} needs the field {field.key!r}, but the value has {brief(list(data), 200)}")
        found = {key: item for key, item in data.items() if key in known or extra == "allow"}
        if extra == "forbid" and len(found) < len(data):
            raise Misfit(f"{title} has no field {brief(next(key for key in data if key not in found))}")
        return found

    def build(data: Any) -> dict[Any, Any]:
        if not isinstance(data, dict):
            raise expected(f"a mapping with the fields of {title}", data)
        built = dict(data) if data.keys() == known else fields_in(data)
        for key, kept, build_field in steps:
            if key in built and type(built[key]) not in kept:
                try:
                    built[key] = build_field(built[key])
                except Misfit as misfit:
                    misfit.under(key)
                    raise
        return built

    schema: Schema = {
        "title": title,
        "type": "object",
        "properties": {field.key: field.shape.schema for field in fields},
        "required": [field.key for field in required if not field.aliases],
    }
    if either := [{"anyOf": [{"required": [key]} for key in (f.key, *f.aliases)]} for f in required if f.aliases]:
        schema["allOf"] = either
    if extra == "allow" or (extra == "forbid" and len(known) == len(fields)):
        return Shape(build, {**schema, "additionalProperties": extra == "allow"})
    return Shape(build, {**schema, CLOSED: True})
