"""Checks of JSON Schemas (draft 2020-12), and of values against them. No reference is ever fetched."""

from collections.abc import Callable, Iterator
from typing import Any

from streamgraph.values._misfit import Misfit, brief
from streamgraph.values._refs import Fetch, Ref, plain
from streamgraph.values._schemas import options_of, resolve, types_of
from streamgraph.values._shapes import Schema
from streamgraph.values._views import as_json
from streamgraph.vocabulary.errors import BadValue

_NUMBER_RANGES = [(low, high) for low in ("minimum", "exclusiveMinimum") for high in ("maximum", "exclusiveMaximum")]
_RANGES = {
    "integer": _NUMBER_RANGES,
    "number": _NUMBER_RANGES,
    "string": [("minLength", "maxLength")],
    "array": [("minItems", "maxItems")],
    "object": [("minProperties", "maxProperties")],
}
_MAX_PARTS = 100_000


def validator(schema: Schema) -> Callable[[Ref, Fetch], None]:
    """A function that raises `BadValue`, with a path, unless a value fits the schema."""
    from jsonschema.exceptions import best_match

    if problem := _invalid(schema):
        raise BadValue(f"the schema is invalid: {problem}")
    checker = _checker(schema)

    def validate(ref: Ref, fetch: Fetch) -> None:
        value = as_json(plain(ref, fetch), keep_numbers=True)
        try:
            error = best_match(checker.iter_errors(value))
        except (RecursionError, ArithmeticError, ValueError) as failure:  # such as `multipleOf` on NaN
            raise BadValue(f"the value cannot be checked against its schema: {failure}") from None
        if error is not None:
            cause = error.message.replace(repr(error.instance), brief(error.instance), 1)
            raise BadValue(f"the value does not fit its schema {Misfit(cause, *error.absolute_path)}")

    return validate


def schema_problem(schema: Schema) -> str | None:
    """Why the schema is invalid or plainly fits no value; None if nothing is found."""
    try:
        return _invalid(schema) or _unsatisfiable(schema, schema, {})
    except RecursionError:
        return "its references are nested too deeply"


def _checker(schema: Schema) -> Any:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    return Draft202012Validator(schema, registry=Registry())  # the default registry would download references


def _invalid(schema: Schema) -> str | None:
    from jsonschema import Draft202012Validator, SchemaError

    if _is_oversized(schema):
        return f"it has more than {_MAX_PARTS:,} parts, or contains itself"
    try:
        Draft202012Validator.check_schema(schema)
        targets = set(map(id, [True, False, *_subschemas(schema)]))
        for part in _subschemas(schema):
            if "$dynamicRef" in part or ("$id" in part and part is not schema):
                return "$dynamicRef and nested $id are not supported; use $ref with '#/$defs/...'"
            if "$ref" in part and id(resolve(part["$ref"], schema)) not in targets:
                return f"the $ref {brief(part['$ref'])} is not in the schema; define it there, as '#/$defs/...'"
    except SchemaError as error:
        return str(Misfit(error.message[:300], *error.absolute_path))
    except RecursionError:
        return "it is nested too deeply"
    return None


def _is_oversized(schema: Schema) -> bool:
    pending: list[Any] = [schema]
    for _ in range(_MAX_PARTS):
        if not pending:
            return False
        part = pending.pop()
        pending += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return True


def _subschemas(schema: Any) -> Iterator[Schema]:
    from referencing.jsonschema import DRAFT202012

    if isinstance(schema, dict):
        yield schema
        for part in DRAFT202012.subresources_of(schema):
            yield from _subschemas(part)


def _unsatisfiable(schema: Any, root: Schema, verdicts: dict[int, str | None]) -> str | None:
    if isinstance(schema, bool):
        return None if schema else "it allows no value"
    if id(schema) not in verdicts:
        verdicts[id(schema)] = None  # a recursive schema gets the benefit of the doubt
        verdicts[id(schema)] = next(filter(None, _contradictions(schema, root, verdicts)), None)
    return verdicts[id(schema)]


def _contradictions(schema: Schema, root: Schema, verdicts: dict[int, str | None]) -> Iterator[str | None]:
    def why(part: Any) -> str | None:
        return _unsatisfiable(part, root, verdicts)

    def against(kind: str) -> Iterator[str]:
        for low, high in _RANGES.get(kind, ()):
            if low in schema and high in schema:
                touching = schema[low] == schema[high] and "exclusive" in low + high
                if touching or schema[low] > schema[high]:
                    yield f"nothing lies between {low} {schema[low]} and {high} {schema[high]}"
        if kind == "object":
            other = True if "patternProperties" in schema else schema.get("additionalProperties", True)
            for name in schema.get("required", ()):
                if (part := schema.get("properties", {}).get(name, other)) is False:
                    yield f"the property {name!r} is both required and forbidden"
                elif reason := why(part):
                    yield f"in the required property {name!r}, {reason}"
        needs_items = kind == "array" and schema.get("minItems", 0) > len(schema.get("prefixItems", ()))
        if needs_items and (reason := why(schema.get("items", True))):
            yield f"in the required items, {reason}"

    if (options := options_of(schema)) is not None:
        checker = _checker(root).evolve(schema=schema)
        if not any(map(checker.is_valid, options)):
            yield f"none of {brief(options)} fits the other keywords" if options else "the enum is empty"
    if schema.get("not") in (True, {}):
        yield "`not` excludes every value"
    if "$ref" in schema:
        yield why(resolve(schema["$ref"], root))
    yield from map(why, schema.get("allOf", ()))
    kinds = [types_of(part) for part in [schema, *schema.get("allOf", ())] if isinstance(part, dict)]
    if not set.intersection(*(names | {"integer"} if "number" in names else names for names in kinds)):
        yield "the parts of allOf share no type"
    alternatives = [[why(part) for part in schema.get(keyword, ())] for keyword in ("anyOf", "oneOf")]
    for reasons in [*alternatives, [next(against(kind), None) for kind in sorted(types_of(schema))]]:
        if reasons and all(reasons):
            yield reasons[0]
