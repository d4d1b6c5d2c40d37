"""Everything that values need from pydantic, which is imported only once a type of its own turns up.

A model is stored as its attributes, by field name, so aliases, `exclude` and one-way serializers lose nothing. Only
where a serializer has a validator to read it back is the serialized form stored. Validators run on arrival.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from streamgraph.values._misfit import Misfit, name_of


class ModelField(NamedTuple):
    name: str
    aliases: list[str]
    annotation: Any
    metadata: list[Any]
    required: bool
    defaults_to_none: bool
    description: str | None
    has_reader: bool  # a validator sees its input first, so the annotation does not say what fits
    has_writer: bool


def is_model(kind: type) -> bool:
    """Whether this is a pydantic model or a pydantic dataclass."""
    return "__pydantic_decorators__" in vars(kind)


def is_root(kind: type) -> bool:
    return getattr(kind, "__pydantic_root_model__", False)


def config_of(kind: Any) -> Any:
    return getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})


def has_reader(kind: Any) -> bool:
    """Whether a validator sees the model's whole input first."""
    hooks = kind.__pydantic_decorators__
    return any(h.info.mode != "after" for h in [*hooks.model_validators.values(), *hooks.root_validators.values()])


@lru_cache(maxsize=1024)
def fields_of(kind: Any) -> list[ModelField]:
    if hasattr(kind, "model_rebuild"):
        kind.model_rebuild(raise_errors=False)  # resolves forward references, if any are left
    hooks, fields = kind.__pydantic_decorators__, []
    for name, info in kind.__pydantic_fields__.items():
        marks = [*info.metadata, *_marks(info.annotation)]
        validators = _hooks_on(name, [*hooks.field_validators.values(), *hooks.validators.values()])
        reads = has_reader(kind) or any(map(reads_first, marks)) or any(v.info.mode != "after" for v in validators)
        writes = any(map(_writes, marks)) or bool(_hooks_on(name, hooks.field_serializers.values()))
        choices = getattr(info.validation_alias, "choices", [info.validation_alias])
        aliases = [alias if isinstance(alias, str) else alias.path[0] for alias in choices if alias not in (None, name)]
        reads |= any(len(getattr(alias, "path", ())) > 1 for alias in choices)  # the field lies deeper in its input
        declared = info.annotation, info.metadata, info.is_required(), info.default is None, info.description
        fields.append(ModelField(name, aliases, *declared, reads, writes))
    return fields


def _hooks_on(name: str, hooks: Iterable[Any]) -> list[Any]:
    return [hook for hook in hooks if {name, "*"} & set(hook.info.fields)]


def _marks(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from annotation.__metadata__
    for argument in get_args(annotation):
        yield from _marks(argument)


def is_mark(mark: object) -> bool:
    """Whether pydantic acts on this `Annotated` metadata."""
    return _is_hook(mark) or type(mark).__module__.partition(".")[0] in ("pydantic", "annotated_types")


def reads_first(mark: object) -> bool:
    return _is_hook(mark) and type(mark).__name__ not in ("AfterValidator", "PlainSerializer", "WrapSerializer")


def _writes(mark: object) -> bool:
    return _is_hook(mark) and not type(mark).__name__.endswith("Validator")


def _is_hook(mark: object) -> bool:
    return hasattr(mark, "__get_pydantic_core_schema__")


def plain_fields(kind: Any) -> list[str] | None:
    """The attributes that hold all that is stored of this model, unless it is stored in some other form."""
    fields = fields_of(kind)
    if is_root(kind) or has_reader(kind) or any(field.has_reader and field.has_writer for field in fields):
        return None
    return [*(field.name for field in fields), "__pydantic_extra__"]


def content_of(kind: Any) -> Callable[[Any], Any]:
    """What to store for an instance of this model."""
    fields = fields_of(kind)
    names = [field.name for field in fields]
    serialized = {field.name for field in fields if field.has_reader and field.has_writer}

    def dump(model: Any, include: set[str] | None = None) -> Any:
        return kind.__pydantic_serializer__.to_python(model, include=include, by_alias=False, round_trip=True)

    def attributes(model: Any) -> dict[str, Any]:
        content = {name: getattr(model, name) for name in names}
        extra = getattr(model, "__pydantic_extra__", None)
        return content | extra if extra else content

    def serialize(model: Any) -> Any:
        content = attributes(model)
        _refuse_secrets(content)  # before a serializer can mask them
        return dump(model) if whole else content | dump(model, serialized)

    whole = (has_reader(kind) and kind.__pydantic_decorators__.model_serializers) or (is_root(kind) and serialized)
    if whole or serialized:
        return serialize
    return (lambda model: model.root) if is_root(kind) else attributes


def _refuse_secrets(content: dict[str, Any]) -> None:
    for name, item in content.items():
        if _is_secret(type(item)):
            raise _secret(type(item)).under(name)


def _is_secret(kind: Any) -> bool:
    return hasattr(kind, "get_secret_value")


def _secret(kind: Any) -> Misfit:
    return Misfit(f"a {name_of(kind)} would be stored in the clear. Give secrets to Host(deps=...), and read ctx.deps.")


def _adapter(annotation: Any, **config: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(annotation, config=ConfigDict(**config) or None)  # type: ignore[typeddict-item]


def adapter_of(kind: Any) -> Any:
    """For the remaining types that pydantic can describe, such as URLs and IP addresses."""
    from pydantic import PydanticUserError

    origin = get_origin(kind) or kind
    if _is_secret(origin):
        raise _secret(origin)
    if isinstance(origin, type) and issubclass(origin, Iterator):
        raise Misfit(f"a {name_of(kind)} can be read only once. Use a list.")
    try:
        adapter = _adapter(kind)
        if adapter.core_schema["type"] not in ("callable", "is-instance", "is-subclass") and origin not in (
            object,
            type,
        ):
            return adapter
    except PydanticUserError:
        pass
    raise Misfit(
        f"{name_of(kind)} is not data. Use builtins, dataclasses, Structs or pydantic models; "
        "give clients and other live objects to Host(deps=...)."
    )


def dumper_of(kind: type) -> Callable[[Any], Any]:
    if issubclass(kind, os.PathLike):
        return os.fspath
    adapter = adapter_of(kind)
    return lambda value: adapter.dump_python(value, mode="json", round_trip=True, warnings="error")


def checker_of(annotation: Any) -> Callable[[Any], Any]:
    """Applies the constraints and validators of an `Annotated` type."""
    check: Callable[[Any], Any] = _adapter(annotation, arbitrary_types_allowed=True).validate_python
    return check


def maker_of(kind: Any) -> Callable[[Any], Any]:
    """Validates content into an instance of the model. Content from elsewhere may use aliases; ours has every name."""
    from pydantic_core import ArgsKwargs

    names = {field.name for field in fields_of(kind)}
    nullable = {field.name for field in fields_of(kind) if field.defaults_to_none and not is_root(kind)}
    is_dataclass = not hasattr(kind, "model_config")

    def make(content: Any) -> Any:
        by_alias = not (isinstance(content, dict) and names <= content.keys())
        if nullable and isinstance(content, dict):  # left to the default, which validators do not expect to see
            content = {key: item for key, item in content.items() if item is not None or key not in nullable}
        validate = kind.__pydantic_validator__.validate_python
        if not is_dataclass:
            return validate(content, by_name=True, by_alias=by_alias)
        return validate(ArgsKwargs((), content), self_instance=kind.__new__(kind), by_name=True, by_alias=by_alias)

    return make


def misfit_of(error: Exception) -> Misfit:
    """Words an exception from a user's validator or constructor, or from pydantic."""
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return Misfit(first["msg"], *first["loc"])
    return Misfit(f"{type(error).__name__}: {error}")
