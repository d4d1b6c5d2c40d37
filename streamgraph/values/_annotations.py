"""From annotations to shapes.

Neither msgspec nor pydantic reads the other's classes, and msgspec refuses most unions of classes, so annotations are
read here. Each class is still made by its own constructor or validator.
"""

import dataclasses
import inspect
import os
import re
import types
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from streamgraph.values import _pydantic, _shapes
from streamgraph.values._misfit import Misfit, name_of
from streamgraph.values._shapes import ANYTHING, Build, Field, Schema, Shape

_SEQUENCES: dict[Any, Build] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    tuple: tuple,
    deque: deque,
}
_SETS: dict[Any, Build] = {set: set, abc.Set: set, abc.MutableSet: set, frozenset: frozenset}
_MAPPINGS: dict[Any, Build] = {
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    OrderedDict: OrderedDict,
    Counter: Counter,
    defaultdict: partial(defaultdict, None),
}
_QUALIFIERS = ("Final", "Required", "NotRequired", "ReadOnly")  # by name, since typing_extensions has its own
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_KEYWORDS = {
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": {"min_length": "minLength", "max_length": "maxLength"},
    "array": {"min_length": "minItems", "max_length": "maxItems"},
}
_CONSTRAINTS = (*_BOUNDS, *_KEYWORDS["string"], "pattern", "multiple_of", "tz")


@dataclasses.dataclass(frozen=True)
class Scope:
    """What surrounds an annotation: the arguments of its generic class, and whether pydantic will validate it."""

    variables: dict[Any, Shape] = dataclasses.field(default_factory=dict)
    in_model: bool = False


class Reader:
    """Reads one annotation. `Misfit` means that no data can fit it."""

    def __init__(self, annotation: Any) -> None:
        self.definitions: dict[str, Schema] = {}
        self.suits_msgspec = True  # whatever msgspec decodes to this annotation, the shape would have built too
        self._named: dict[Any, Shape] = {}
        self.shape = self._read(annotation, Scope())

    def _read(self, annotation: Any, scope: Scope) -> Shape:
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if any(annotation is unknown for unknown in (Any, object, inspect.Parameter.empty)):
            self.suits_msgspec &= annotation is Any
            return ANYTHING
        # Either is all that is left where an alias or a generic model refers to itself.
        if isinstance(annotation, str | typing.ForwardRef) or type(annotation).__name__ == "PydanticRecursiveRef":
            self.suits_msgspec = False
            return ANYTHING
        if isinstance(annotation, TypeVar):
            return scope.variables.get(annotation) or self._read(annotation.__bound__ or Any, scope)
        if isinstance(annotation, typing.NewType):
            return self._read(annotation.__supertype__, scope)
        if annotation is None or annotation is typing.LiteralString:
            return _shapes.scalar(type(None) if annotation is None else str)
        if origin is Annotated:
            return self._annotated(annotation, scope)
        if origin is Literal:
            self.suits_msgspec &= all(type(option) is str for option in args)
            return _shapes.choice(args)
        if origin in (typing.Union, types.UnionType):
            return self._union(args, scope)
        if getattr(origin, "_name", None) in _QUALIFIERS and not isinstance(origin, type):
            return self._read(args[0] if args else Any, scope)
        if type(origin).__name__ == "TypeAliasType":
            return self._define(origin, args, scope, lambda inner: self._read(origin.__value__, inner))
        if not isinstance(origin, type):
            raise Misfit(f"{name_of(annotation)} is not a type of data")
        return self._class(annotation, origin, args, scope)

    def _class(self, annotation: Any, kind: Any, args: tuple[Any, ...], scope: Scope) -> Shape:
        def argument(index: int) -> Shape:
            return self._read(args[index], scope) if index < len(args) else ANYTHING

        if kind in _shapes.SCALAR_SCHEMAS:
            self.suits_msgspec &= kind not in (msgspec.Raw, msgspec.msgpack.Ext)  # they would expose the format
            return _shapes.scalar(kind)
        if kind is tuple and annotation not in (tuple, typing.Tuple) and ... not in args:  # noqa: UP006
            return _shapes.row([self._read(arg, scope) for arg in args], len(args), tuple)
        if kind in _SEQUENCES or kind in _SETS or kind in _MAPPINGS:
            self.suits_msgspec &= kind in (list, tuple, set, frozenset, dict, abc.Sequence, abc.Mapping)
            if kind in _MAPPINGS:
                return _shapes.mapping(argument(0), argument(1), _MAPPINGS[kind])
            if kind in _SETS:
                return _shapes.sequence(_shapes.hashable(argument(0)), _SETS[kind])
            return _shapes.sequence(argument(0), _SEQUENCES[kind])
        if issubclass(kind, Enum):
            is_open = inspect.getattr_static(kind, "_missing_") is not vars(Enum)["_missing_"]
            return _shapes.enumeration(kind, is_open=is_open)
        if read := self._record_reader(kind):
            return self._define(kind, args, scope, partial(read, kind))
        self.suits_msgspec = False
        if issubclass(kind, PurePath) or kind is os.PathLike:
            return _shapes.path(Path if kind is os.PathLike else kind)
        for base in (str, int, float, bytes, list, tuple, set, frozenset, dict):
            if issubclass(kind, base):
                return _shapes.refined(self._read(base, scope), kind)
        return _shapes.refined(ANYTHING, _pydantic.adapter_of(annotation).validate_python)

    def _record_reader(self, kind: type) -> abc.Callable[[Any, Scope], Shape] | None:
        if issubclass(kind, msgspec.Struct):
            return self._struct
        if _pydantic.is_model(kind):
            return self._model
        if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
            return self._dataclass
        if issubclass(kind, dict) and hasattr(kind, "__required_keys__"):
            return self._typed_dict
        return self._named_tuple if issubclass(kind, tuple) and hasattr(kind, "_fields") else None

    def _union(self, args: tuple[Any, ...], scope: Scope) -> Shape:
        optional = type(None) in args or msgspec.UnsetType in args
        options = [arg for arg in args if arg not in (type(None), msgspec.UnsetType)]
        members, problems = [], []
        for option in options:
            try:
                members.append(self._read(option, scope))
            except Misfit as misfit:
                self.suits_msgspec = False
                problems.append(misfit)
        if not members and not optional:
            raise problems[0]
        return _shapes.union(members, optional=type(None) in args) if members else _shapes.scalar(type(None))

    def _annotated(self, annotation: Any, scope: Scope) -> Shape:
        inner, *marks = get_args(annotation)
        checked = any(map(_pydantic.is_mark, marks))
        self.suits_msgspec &= not checked
        within = dataclasses.replace(scope, in_model=scope.in_model or checked)
        if any(map(_pydantic.reads_first, marks)):
            shape = _shapes.lenient(self._tolerate(inner, within))
        else:
            shape = _constrained(self._read(inner, within), marks)
        for meta in marks:
            if isinstance(meta, msgspec.Meta):
                shape = _shapes.refined(shape, partial(_check_meta, meta))
        return _shapes.refined(shape, _pydantic.checker_of(annotation)) if checked and not scope.in_model else shape

    def _tolerate(self, annotation: Any, scope: Scope) -> Shape:
        """For a part that the data may leave out: it fails only when it is reached."""
        try:
            return self._read(annotation, scope)
        except Misfit as misfit:
            self.suits_msgspec, cause = False, misfit.cause

        def refuse(_: Any) -> Any:
            raise Misfit(cause)

        return Shape(refuse, {})

    def _define(self, kind: Any, args: tuple[Any, ...], scope: Scope, read: abc.Callable[[Scope], Shape]) -> Shape:
        """A class or alias may refer to itself, so it is read once, and its schema goes under `$defs`."""
        arguments = [self._read(arg, scope) for arg in args]
        # pydantic validates what is inside an alias, a TypedDict or a NamedTuple, but trusts other instances.
        in_model = scope.in_model and (not isinstance(kind, type) or issubclass(kind, dict | tuple))
        key = (kind, in_model, repr([argument.schema for argument in arguments]), repr(args))
        if key not in self._named:
            name = re.sub(r"\W+", "_", kind.__name__, flags=re.ASCII)
            while name in self.definitions:
                name += "_"
            self.definitions[name] = {}
            reference = {"$ref": f"#/$defs/{name}"}
            self._named[key] = Shape(lambda data: self._named[key].build(data), reference)
            try:
                shape = read(Scope(self._bind(kind, arguments), in_model))
            except Misfit:
                del self._named[key]
                raise
            self.definitions[name] = shape.schema
            self._named[key] = Shape(shape.build, reference)
        return self._named[key]

    def _bind(self, kind: Any, arguments: list[Shape]) -> dict[Any, Shape]:
        variables = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))
        for base in getattr(kind, "__orig_bases__", ()):
            if getattr(get_origin(base), "__parameters__", None):
                inherited = [self._read(arg, Scope(variables)) for arg in get_args(base)]
                variables = self._bind(get_origin(base), inherited) | variables
        return variables

    def _field(self, key: str, annotation: Any, required: bool, scope: Scope) -> Field:
        try:
            return Field(key, (self._read if required else self._tolerate)(annotation, scope), required)
        except Misfit as misfit:
            misfit.under(key)
            raise

    def _struct(self, kind: Any, scope: Scope) -> Shape:
        hints, config, infos = _hints(kind), kind.__struct_config__, msgspec.structs.fields(kind)
        fields = [self._field(info.encode_name, hints[info.name], info.required, scope) for info in infos]
        names = {info.encode_name: info.name for info in infos}
        if config.tag is not None:
            fields.insert(0, Field(config.tag_field, _shapes.choice([config.tag]), config.array_like))

        def make(built: dict[str, Any]) -> Any:
            return kind(**{names[key]: item for key, item in built.items() if key in names})

        if config.array_like:
            keys, required = [field.key for field in fields], sum(field.required for field in fields)
            shapes = [field.shape for field in fields]
            return _shapes.row(shapes, required, lambda items: make(dict(zip(keys, items, strict=False))))
        extra = "forbid" if config.forbid_unknown_fields else None
        return _shapes.refined(_shapes.record(kind.__name__, fields, extra), make)

    def _dataclass(self, kind: Any, scope: Scope) -> Shape:
        hints, parameters = _hints(kind), inspect.signature(kind).parameters
        infos = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else kind.__attrs_attrs__
        keywords = {info.name: getattr(info, "alias", info.name) for info in infos if info.init}
        needed = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        fields = [self._field(i.name, hints.get(i.name, Any), keywords.get(i.name) in needed, scope) for i in infos]
        self.suits_msgspec &= len(keywords) == len(infos)

        def make(built: dict[str, Any]) -> Any:
            instance = kind(**{keywords[name]: item for name, item in built.items() if name in keywords})
            for name in built.keys() - keywords.keys():
                object.__setattr__(instance, name, built[name])
            return instance

        return _shapes.refined(_shapes.record(kind.__name__, fields), make)

    def _typed_dict(self, kind: Any, scope: Scope) -> Shape:
        fields = []
        for key, hint in _hints(kind).items():
            # `__required_keys__` misses qualifiers in annotations that were written as strings.
            qualifier = getattr(get_origin(hint), "_name", None)
            required = qualifier == "Required" or (qualifier != "NotRequired" and key in kind.__required_keys__)
            fields.append(self._field(key, hint, required, scope))
        return _shapes.record(kind.__name__, fields)

    def _named_tuple(self, kind: Any, scope: Scope) -> Shape:
        hints = _hints(kind)
        items = [self._read(hints.get(name, Any), scope) for name in kind._fields]
        return _shapes.row(items, len(items) - len(kind._field_defaults), lambda built: kind(*built))

    def _model(self, kind: Any, _: Scope) -> Shape:
        self.suits_msgspec = False
        scope, fields, make = Scope(in_model=True), [], _pydantic.maker_of(kind)
        infos = _pydantic.fields_of(kind)
        for info in infos:
            shape = self._field(info.name, info.annotation, info.required and not info.has_reader, scope).shape
            if info.defaults_to_none:  # pydantic does not check a default, so `n: int = None` is a model that exists
                shape = _shapes.union([shape], optional=True) if "anyOf" not in shape.schema else shape
            shape = _shapes.lenient(shape) if info.has_reader else _constrained(shape, [*info.metadata, info])
            fields.append(Field(info.name, shape, info.required, info.aliases))
        content = _shapes.record(kind.__name__, fields, _pydantic.config_of(kind).get("extra"))
        if _pydantic.is_root(kind):
            content = fields[0].shape
        if _pydantic.has_reader(kind):
            content = _shapes.lenient(content)
        model = _shapes.refined(content, make)
        if not any(info.has_reader for info in infos):
            return model

        def build(data: Any) -> Any:
            try:
                return model.build(data)
            except Misfit:  # a validator may expect raw input, and trip over parts that are already built
                content.build(data)
                return _shapes.attempt(make, data)

        return Shape(build, model.schema)


def _hints(kind: type) -> dict[str, Any]:
    nested = {name: member for name, member in vars(kind).items() if isinstance(member, type)}
    try:
        return typing.get_type_hints(kind, localns={**nested, kind.__name__: kind}, include_extras=True)
    except NameError as error:
        raise Misfit(
            f"the annotations of {kind.__name__} do not resolve: {error}. Define it at module level."
        ) from error


def _check_meta(meta: msgspec.Meta, value: Any) -> Any:
    if value is not None and any(getattr(meta, name) is not None for name in _CONSTRAINTS):
        kind: Any = type(value)
        msgspec.convert(value, Annotated[kind, meta])
    return value


def _constrained(shape: Shape, marks: list[Any]) -> Shape:
    """Copies bounds and descriptions into the schema. msgspec, pydantic and annotated-types name them alike."""
    schema = dict(shape.schema)
    is_encoded = "contentEncoding" in schema or "format" in schema
    keywords = {"description": "description", **({} if is_encoded else _KEYWORDS.get(str(schema.get("type")), {}))}
    for mark in [*marks, *(inner for outer in marks for inner in getattr(outer, "metadata", ()))]:
        for attribute, keyword in keywords.items():
            if isinstance(setting := getattr(mark, attribute, None), int | float | str):
                schema[keyword] = setting
    return shape._replace(schema=schema)
