"""Questions about schemas, each answered once.

Answers are remembered by the identity of the schemas, and equal schemas are made one object as they come in, so ten
thousand operators with one agent cost one check.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from streamgraph.values import item_schema, schema_at, schema_problem, schemas_clash
from streamgraph.vocabulary.errors import BadValue
from streamgraph.vocabulary.plans import Schema

T = TypeVar("T")

_MAX_NESTED_PARTS = 200  # A larger schema counts as unknown inside another, or a chain of joins would nest for ever.


class Schemas:
    def __init__(self) -> None:
        self._by_text: dict[str, Schema] = {}
        self._shared_ids: set[int] = set()
        self._answers: dict[tuple[Any, ...], tuple[Any, object]] = {}

    def shared(self, schema: Schema) -> Schema:
        if id(schema) not in self._shared_ids:
            with suppress(RecursionError):  # `problem` will say so.
                schema = self._by_text.setdefault(repr(schema), schema)
                self._shared_ids.add(id(schema))
        return schema

    def problem(self, schema: Schema) -> str | None:
        return self._ask(_problem, schema)

    def clash(self, given: Schema | None, wanted: Schema | None) -> str | None:
        if not given or not wanted:
            return None
        known = self._answers.get((_clash, (), id(given), id(wanted)))  # Asked for nearly every edge.
        return known[0] if known else self._ask(_clash, given, wanted)

    def items(self, schema: Schema | None) -> Schema | BadValue | None:
        return self._ask(item_schema, schema)

    def at(self, schema: Schema | None, path: str) -> Schema | BadValue | None:
        return self._ask(schema_at, schema, text=(path,))

    def list_of(self, *schemas: Schema | None) -> Schema:
        return self._ask(_list_of, *schemas)

    def outcome_of(self, *schemas: Schema | None) -> Schema:
        return self._ask(_outcome_of, *schemas)

    def record_of(self, **fields: Schema | None) -> Schema:
        return self._ask(_record_of, *(each and self.shared(each) for each in fields.values()), text=(tuple(fields),))

    def _ask(self, question: Callable[..., T], *schemas: Schema | None, text: tuple[Any, ...] = ()) -> T:
        key = (question, text, *map(id, schemas))
        if (known := self._answers.get(key)) is None:
            try:
                answer: Any = question(*schemas, *text)
            except BadValue as error:
                answer = error
            # The schemas are kept too, so that no other object can take their ids.
            known = self._answers[key] = (self.shared(answer) if isinstance(answer, dict) else answer, schemas)
        return known[0]  # type: ignore[no-any-return]


def _problem(schema: Schema) -> str | None:
    try:
        json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        return f"it is not JSON: {error}"
    return schema_problem(schema)


def _clash(given: Schema, wanted: Schema) -> str | None:
    if reason := schemas_clash(given, wanted):
        return reason
    # The empty list fits both, but nobody means to wire lists that agree on nothing else.
    if given.get("type") == "array" and _takes_lists(wanted):
        with suppress(BadValue):
            if reason := schemas_clash(item_schema(given), item_schema(wanted)):
                return f"in the list's items, {reason}"
    return None


def _takes_lists(wanted: Schema) -> bool:
    return any(isinstance(case, dict) and case.get("type") == "array" for case in [wanted, *wanted.get("anyOf", ())])


def _list_of(*schemas: Schema | None) -> Schema:
    return {"type": "array", "items": _any_of(schemas, "#/items")}


def _outcome_of(*schemas: Schema | None) -> Schema:
    notes = {name: {"type": ["string", "null"]} for name in ("error", "code", "operator", "key", "branch")}
    value = _any_of((*schemas, {"type": "null"}), "#/properties/value")
    return _object({"status": {"type": "string"}, "value": value, **notes}, ["status"])


def _record_of(*arguments: Any) -> Schema:
    *schemas, names = arguments
    fields = {name: _any_of((each,), f"#/properties/{name}") for name, each in zip(names, schemas, strict=True)}
    return _object(fields, list(names))


def _object(fields: dict[str, Schema], required: list[str]) -> Schema:
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}


def _any_of(schemas: tuple[Schema | None, ...], home: str) -> Schema:
    """A schema for any of these, to be placed at `home` in another."""
    distinct = list({id(each): each for each in schemas}.values())
    if not all(distinct) or repr(distinct).count("{") > _MAX_NESTED_PARTS:
        return {}
    if len(distinct) == 1:
        return dict(_moved(distinct[0], home))
    return {"anyOf": [_moved(each, f"{home}/anyOf/{index}") for index, each in enumerate(distinct)]}


def _moved(part: Any, home: str) -> Any:
    if isinstance(part, list):
        return [_moved(child, home) for child in part]
    if not isinstance(part, dict):
        return part
    return {
        key: home + child.removeprefix("#") if key == "$ref" and isinstance(child, str) else _moved(child, home)
        for key, child in part.items()
        if not (key in ("$id", "$schema") and isinstance(child, str))
    }
