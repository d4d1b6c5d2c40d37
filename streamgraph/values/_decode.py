"""From bytes to an annotation.

Where msgspec reads an annotation as its shape does, msgspec tries first. Whatever it refuses (a pointer, an extension
scalar, a real misfit) goes to the shape, which has the last word and words the error.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any, TypeVar

from msgspec import msgpack

from streamgraph.values._annotations import Reader
from streamgraph.values._format import unwrap
from streamgraph.values._misfit import Misfit, name_of
from streamgraph.values._refs import Fetch, Ref, follow, plain
from streamgraph.values._shapes import ANYTHING, Schema
from streamgraph.vocabulary.errors import BadValue

_T = TypeVar("_T")


def _per_annotation(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    cached = lru_cache(maxsize=4096)(function)

    @wraps(function)
    def lookup(annotation: Any) -> _T:
        try:
            return cached(annotation)
        except TypeError:  # `Annotated` metadata need not be hashable
            return function(annotation)

    return lookup


def _read(annotation: Any) -> Reader:
    try:
        return Reader(annotation)
    except (Misfit, TypeError, NameError) as error:  # the last two are how libraries refuse an annotation
        raise BadValue(f"no stored value can fit the annotation {name_of(annotation)}: {error}") from None


@_per_annotation
def decoder(annotation: Any) -> Callable[[Ref, Fetch], Any]:
    """A function that makes a fresh object of this type, or raises `BadValue` with the path and cause of a misfit."""
    reader = _read(annotation)
    if reader.shape is ANYTHING:
        return plain
    build = reader.shape.build

    def by_shape(ref: Ref, fetch: Fetch) -> Any:
        data = plain(ref, fetch)
        try:
            return build(data)
        except Misfit as misfit:
            raise BadValue(f"the value does not fit {name_of(annotation)} {misfit}") from misfit.__cause__
        except RecursionError:
            raise BadValue(f"the value is nested too deeply to be read as {name_of(annotation)}") from None

    def by_msgspec(ref: Ref, fetch: Fetch) -> Any:
        data = follow(ref, fetch)
        try:
            return decode(data)
        except Exception:  # `__post_init__` may raise anything
            pass
        return by_shape(data, fetch)

    if reader.suits_msgspec:
        with suppress(TypeError, NameError, RecursionError):  # it refuses many unions, and recursive aliases
            decode = msgpack.Decoder(annotation, ext_hook=unwrap).decode
            return by_msgspec
    return by_shape


@_per_annotation
def schema_of(annotation: Any) -> Schema | None:
    """The JSON Schema of the stored form, or None if it is unknown. Callers share it, and must not change it."""
    try:
        reader = _read(annotation)
    except BadValue:
        return None
    schema, definitions = reader.shape.schema, reader.definitions
    if schema.keys() == {"$ref"}:  # a class shows its fields at the top
        reference, name = schema["$ref"], schema["$ref"].rpartition("/")[2]
        schema = definitions[name]
        if repr(reference) not in repr(definitions):
            del definitions[name]
    return ({**schema, "$defs": definitions} if definitions else dict(schema)) if schema else None
