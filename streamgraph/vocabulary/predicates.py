"""The predicate language of `when`, `where` and `until`: tests on a value, as data with no code in it.

A predicate is a test (`{field: score, op: ">=", value: 0.8}`) or a combination (`all`, `any`, `not`). Evaluation never
raises: a test on a missing field is false, and so is a comparison of unlike types. Operands are JSON, so a predicate
means the same after it has been stored. `field` builds predicates in Python.
"""

import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Literal, NoReturn, Self, get_args
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator, model_serializer, model_validator

__all__ = ["FieldPath", "Predicate", "field"]

MAX_DEPTH = 16
MAX_PARTS = 10_000  # tests, combinations and the elements of operands, together
MAX_TEXT = 10_000

Op = Literal["==", "!=", "<", "<=", ">", ">=", "in", "contains", "exists"]

_FORMS = "a test {field, op, value}, or one of {all: [...]}, {any: [...]} and {not: {...}}"
_MISSING = object()
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_DURATION = TypeAdapter(timedelta, config=ConfigDict(defer_build=True))
# Operands are JSON, so these are written as text. The first match wins: a datetime is also a date.
_PARSERS: dict[type, Callable[[str], object]] = {
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    time: time.fromisoformat,
    timedelta: _DURATION.validate_python,
    UUID: UUID,
    PureWindowsPath: PureWindowsPath,
    PurePosixPath: PurePosixPath,
}


class Predicate(BaseModel):
    """A test on a value, `{field, op, value}`, or a combination of predicates: `all`, `any` or `not`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        json_schema_extra={"oneOf": [{"required": [key]} for key in ("op", "all", "any", "not")]},
    )

    field: str = Field("", max_length=MAX_TEXT, description="A dotted path (a.b.0). By default, the value itself.")
    op: Op | None = Field(None, description="The test. It is false on a missing field, and between unlike types.")
    value: Any = Field(None, description="The JSON to compare with: a list for `in`, and left out for `exists`.")
    all: tuple["Predicate", ...] | None = Field(None, min_length=1, description="Every one of these holds.")
    any: tuple["Predicate", ...] | None = Field(None, min_length=1, description="At least one of these holds.")
    not_: "Predicate | None" = Field(None, alias="not", description="This does not hold.")

    def holds(self, value: object) -> bool:
        """Whether the predicate is true of a plain value."""
        if self.op is not None:
            found = _find(value, self.field)
            return found is not _MISSING and _test(found, self.op, self.value)
        results = (part.holds(value) for part in self._parts())
        return all(results) if self.all else any(results) if self.any else not next(results)

    def paths(self) -> Iterator[str]:
        """The field path of each test, in order. The value itself is `""`."""
        if self.op is not None:
            yield self.field
        for part in self._parts():
            yield from part.paths()

    def _parts(self) -> tuple["Predicate", ...]:
        return (self.not_,) if self.not_ is not None else self.all or self.any or ()

    @model_validator(mode="before")
    @classmethod
    def _check_form(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            raise ValueError(f"a predicate is {_FORMS}, but this is of type {type(data).__name__}")
        _check_bounds(data)
        if not data.keys() <= {"field", "op", "value", "all", "any", "not"}:
            return data  # pydantic names the unknown key, which says more than a complaint about the form
        forms = [key for key in ("op", "all", "any", "not") if data.get(key) is not None]
        if len(forms) != 1 or (forms != ["op"] and data.keys() & {"field", "value"}):
            raise ValueError(f"a predicate is {_FORMS}, but this has the keys {list(data)}")
        if data.get("op") in get_args(Op) and ("value" in data) == (data["op"] == "exists"):
            raise ValueError(f"{data['op']!r} {'takes no' if 'value' in data else 'needs a'} `value`")
        return data

    @field_validator("field")
    @classmethod
    def _check_path(cls, path: str) -> str:
        if path and "" in path.split("."):
            raise ValueError(f"the path {path!r} has an empty step; write it like 'a.b.0'")
        return path

    @field_validator("value")
    @classmethod
    def _store_operand(cls, value: object) -> object:
        return _as_json(value)

    @model_validator(mode="after")
    def _check_operand(self) -> Self:
        if self.op == "in" and not isinstance(self.value, list):
            raise ValueError(f"'in' needs a list as its `value`, not {self.value!r}; to search text, use 'contains'")
        if self.op in _ORDERINGS and type(self.value) not in (int, float, str):
            raise ValueError(f"{self.op!r} needs a number, a string or a time as its `value`, not {self.value!r}")
        return self

    @model_serializer
    def _written(self) -> dict[str, Any]:
        """Only the keys of its form, whatever the dump's options: `exclude_defaults` would drop `value: null`."""
        if self.op is None:
            parts = [part._written() for part in self._parts()]
            return {"all": parts} if self.all else {"any": parts} if self.any else {"not": parts[0]}
        test = {"field": self.field, "op": self.op} if self.field else {"op": self.op}
        return test if self.op == "exists" else {**test, "value": self.value}

    def __and__(self, other: "Predicate") -> "Predicate":
        return self._join("all", other)

    def __or__(self, other: "Predicate") -> "Predicate":
        return self._join("any", other)

    def __invert__(self) -> "Predicate":
        return Predicate.model_validate({"not": self})

    def _join(self, form: str, other: object) -> "Predicate":
        if not isinstance(other, Predicate):
            _needs_parentheses()
        # Flattened, so that a long chain of `&` stays one level deep.
        return Predicate.model_validate(
            {form: [part for side in (self, other) for part in getattr(side, form) or [side]]}
        )

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"the predicate `{self}` has no truth value. Write &, | and ~ for `and`, `or` and `not`; "
            "write `a < field(...) < b` as two tests joined by &; call .holds(value) to evaluate it."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Predicate) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> str:
        return json.dumps(self._written(), sort_keys=True)  # as text, where True is not 1

    def __str__(self) -> str:
        if self.op is not None:
            operand = "" if self.op == "exists" else f" {json.dumps(self.value, ensure_ascii=False)}"
            return f"{self.field or 'value'} {self.op}{operand}"
        if self.not_ is not None:
            return f"not ({self.not_})"
        parts = (f"({part})" if part.all or part.any else str(part) for part in self._parts())
        return (" and " if self.all else " or ").join(parts)

    def __repr__(self) -> str:
        return f"Predicate({self})"


def _needs_parentheses(*_: object) -> NoReturn:
    raise TypeError('& and | join predicates, each in its own parentheses: (field("a") > 1) & (field("b") == True)')


class FieldPath:
    """A place in a value. Comparing it gives a `Predicate`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _compare(self, op: Op, value: object) -> Predicate:
        return Predicate.model_validate({"field": self._path, "op": op, "value": value})

    def __eq__(self, value: object) -> Predicate:  # type: ignore[override]
        return self._compare("==", value)

    def __ne__(self, value: object) -> Predicate:  # type: ignore[override]
        return self._compare("!=", value)

    def __lt__(self, value: object) -> Predicate:
        return self._compare("<", value)

    def __le__(self, value: object) -> Predicate:
        return self._compare("<=", value)

    def __gt__(self, value: object) -> Predicate:
        return self._compare(">", value)

    def __ge__(self, value: object) -> Predicate:
        return self._compare(">=", value)

    def is_in(self, values: Iterable[object]) -> Predicate:
        """The field equals one of `values`."""
        return self._compare("in", values if isinstance(values, str | set | frozenset) else list(values))

    def contains(self, value: object) -> Predicate:
        """The field is text with this substring, a list with this element, or a mapping with this key."""
        return self._compare("contains", value)

    def exists(self) -> Predicate:
        """The field is present, even if it is `None`."""
        return Predicate.model_validate({"field": self._path, "op": "exists"})

    __and__ = __rand__ = __or__ = __ror__ = _needs_parentheses

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} is not a test yet: compare it (== True), or call .exists(), .is_in() or .contains()")

    def __repr__(self) -> str:
        return f"field({self._path!r})"


def field(path: str = "") -> FieldPath:
    """The field at a dotted path, or the value itself: `(field("score") >= 0.8) & field("tags").contains("ok")`."""
    return FieldPath(path)


def _check_bounds(data: object) -> None:
    """Counts before anything recurses, so a cycle or an expansion of YAML aliases is refused at once."""
    pending, parts = [(data, 0)], 0
    while pending:
        part, depth = pending.pop()
        if isinstance(part, Predicate):
            part = part._written()
        if isinstance(part, Mapping):
            depth += 1
            pending += [(child, depth) for child in part.values() if not isinstance(child, str)]
        elif isinstance(part, list | tuple | set | frozenset):
            pending += [(child, depth + isinstance(child, list | tuple | frozenset)) for child in part]
        parts += 1
        if depth > MAX_DEPTH or parts > MAX_PARTS:
            raise ValueError(f"a predicate may be {MAX_DEPTH} levels deep and have {MAX_PARTS:,} parts; simplify it")


def _as_json(value: object) -> object:
    match value:
        case Enum():
            return _as_json(value.value)
        case str() if len(value) > MAX_TEXT:
            raise ValueError(f"text in a predicate may have {MAX_TEXT:,} characters, but this has {len(value):,}")
        case None | int() | str():
            return value
        case Decimal() if value.is_finite() and value == value.to_integral_value():
            return int(value)
        case float() | Decimal():
            if not math.isfinite(value) or _exact(float(value)) != _exact(value):
                raise ValueError(f"{value!r} is not a JSON number; use a finite one with at most 15 digits")
            return float(value)
        case timedelta():
            return _DURATION.dump_python(value, mode="json")
        case date() | time():
            return value.isoformat()
        case UUID() | PurePath():
            return str(value)
        case list() | tuple():
            return [_as_json(item) for item in value]
        case set() | frozenset():
            return sorted(map(_as_json, value), key=repr)
        case Mapping() if all(isinstance(key, str) for key in value):
            return {key: _as_json(item) for key, item in value.items()}
    raise ValueError(f"a predicate compares a field with JSON, a time, a UUID or a path, not a {type(value).__name__}")


def _find(value: object, path: str) -> object:
    for step in path.split(".") if path else ():
        index = int(step) if step.isdecimal() and len(step) < 20 else None
        if isinstance(value, dict) and (step in value or index is not None):
            value = value.get(step if step in value else index, _MISSING)
        elif isinstance(value, list | tuple) and index is not None and index < len(value):
            value = value[index]
        else:
            return _MISSING
    return value


def _test(found: object, op: Op, operand: Any) -> bool:
    match op:
        case "exists":
            return True
        case "==":
            return _equal(found, operand)
        case "in":
            return any(_equal(found, option) for option in operand)
        case "contains" if isinstance(found, str):
            return isinstance(operand, str) and operand in found
        case "contains":
            members = found if isinstance(found, list | tuple | set | frozenset | dict) else ()
            return any(_equal(member, operand) for member in members)
        case "!=":
            # Anything may be null, so null is of no unlike type: `error != null` must be able to hold.
            comparable = found is None or operand is None or _alike(found, operand) is not None
            return comparable and not _equal(found, operand)
    pair = _alike(found, operand)
    try:
        return pair is not None and bool(_ORDERINGS[op](*pair))
    except (TypeError, ArithmeticError):  # a naive time against a zoned one, or a Decimal NaN
        return False


def _equal(found: object, operand: object) -> bool:
    match _alike(found, operand):
        case (list() | tuple() as left, right):
            return len(left) == len(right) and all(map(_equal, left, right))
        case (dict() as left, right):
            return left.keys() == right.keys() and all(_equal(left[key], right[key]) for key in left)
        case (left, right):
            return not (isinstance(left, Decimal) and left.is_nan()) and bool(left == right)
    return False


def _alike(found: object, operand: Any) -> tuple[Any, Any] | None:
    """Both sides in one type, or None if they are of unlike types."""
    if isinstance(found, Enum):
        found = found.value
    if type(found) is type(operand) or (isinstance(found, tuple) and isinstance(operand, list)):
        return found, operand
    if type(operand) in (int, float) and type(found) in (int, float, Decimal):
        return found, _exact(operand) if isinstance(found, Decimal) else operand
    parse = next((parse for kind, parse in _PARSERS.items() if isinstance(found, kind)), None)
    try:
        return (found, parse(operand)) if parse and isinstance(operand, str) else None
    except ValueError:
        return None


def _exact(number: float | Decimal) -> Decimal:
    """The number as it was written: 0.1, rather than the binary fraction nearest to it."""
    return Decimal(str(number))
