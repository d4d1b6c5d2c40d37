import dataclasses
import inspect
import math
import re
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from streamgraph.values import (
    decoder,
    encode,
    item_schema,
    schema_at,
    schema_of,
    schema_problem,
    schemas_clash,
    validator,
)
from streamgraph.vocabulary.errors import BadValue

NO_BLOBS = {}.__getitem__


@dataclasses.dataclass
class Finding:
    score: float
    source: str


@dataclasses.dataclass
class Scored:
    score: int


@dataclasses.dataclass
class Report:
    findings: list[Finding]
    parent: "Report | None" = None


class Aliased(BaseModel):
    points: int = Field(alias="score")


def test_an_unknown_type_has_no_schema():
    assert [schema_of(annotation) for annotation in (Any, object, inspect.Parameter.empty)] == [None] * 3


def test_a_validator_names_the_path():
    validate = validator(schema_of(Report))
    validate(encode(Report([], Report([Finding(1, "a")]))), NO_BLOBS)
    with pytest.raises(BadValue, match=r"\$\.findings\[0\]\.score: 'high' is not of type .number."):
        validate(encode({"findings": [{"score": "high", "source": "a"}]}), NO_BLOBS)


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "number", "minimum": 0}, math.inf, None),
        ({"items": {"type": "number"}}, [math.nan], None),
        ({"type": "integer", "maximum": 0}, -(1 << 20_000), None),
        ({"type": "string", "format": "email"}, "not checked", None),
        ({"items": {"type": "string"}}, [b"x", Decimal(1), date.min, "\ud800"], None),
        ({"required": ["1"]}, {1: "a"}, None),
        ({"minimum": 0, "maximum": 1}, math.nan, "a number that is not finite is greater than the maximum"),
        ({"minimum": 0}, -math.inf, "a number that is not finite is less than the minimum"),
        ({"type": "integer"}, math.inf, 'not of type "integer"'),
        ({"maximum": 0}, 1 << 20_000, "greater than the maximum"),
        ({"type": "number"}, Decimal(1), "'1' is not of type"),
        ({"additionalProperties": {"type": "null"}}, {"0": 1, 0: None}, ": 1 is not of type"),
        ({"enum": list("abcdef")}, 0.1, "0.1 is not one of ['a', 'b', 'c', 'd', 'e', 'f']"),
        ({"anyOf": [{"type": "null"}, {"type": "array", "items": {"maximum": 1}}]}, [1, 2], "at $[1]: 2 is greater"),
        ({"anyOf": [{"type": "null"}, {"type": "array"}]}, 1, '"null"; or 1 is not of type "array"'),
        ({"oneOf": [{}, {}, False]}, 1, "more than one"),
        ({"uniqueItems": True}, [{"n": n % 50_000} for n in range(50_001)], "non-unique"),
        ({"type": "string", "pattern": "^(a+)+$"}, "a" * 100 + "b", "does not match"),
    ],
    ids=lambda case: str(case) if isinstance(case, dict) else "",
)
def test_a_schema_judges_any_value_briefly(schema, value, cause):
    if cause is None:
        validator(schema)(encode(value), NO_BLOBS)
        return
    with pytest.raises(BadValue, match=re.escape(cause)) as raised:
        validator(schema)(encode(value), NO_BLOBS)
    assert len(str(raised.value)) < 200


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"type": "strin"}, "$.type"),
        ({"pattern": "("}, "regex"),
        ({"$ref": "#/$defs/gone"}, "not in the schema"),
        ({"items": {"$ref": "other.json"}}, "not in the schema"),
        ({"$ref": 1, "properties": [], "allOf": 3}, "is not of type"),
        ({"allOf": [{"$id": "inner"}]}, "not supported"),
        ({"const": b"bytes"}, "not JSON"),
        ({"enum": []}, "empty"),
        ({"type": "string", "enum": [1]}, "none of [1]"),
        ({"type": "number", "minimum": 2, "maximum": 1}, "nothing lies between"),
        ({"type": "number", "exclusiveMinimum": 1, "maximum": 1}, "nothing lies between"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, "required and forbidden"),
        ({"type": "object", "required": ["a"], "properties": {"a": {"enum": []}}}, "property 'a'"),
        ({"type": "array", "minItems": 1, "items": False}, "required items"),
        ({"allOf": [{"type": "string"}, {"type": "null"}]}, "share no type"),
        ({"anyOf": [False, {"not": {}}]}, "no value"),
    ],
)
def test_a_schema_problem_is_explained(schema, problem):
    assert problem in schema_problem(schema)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": ["number", "null"], "minimum": 2, "maximum": 1},
        {"type": "object", "properties": {"a": False, "$ref": {"type": "string"}}},
        {"const": {"$ref": "data, not a reference"}},
        {"$ref": "#/definitions/a", "definitions": {"a": {"type": "integer"}}},
        {"allOf": [{"type": "integer"}, {"type": "number"}]},
    ],
)
def test_a_satisfiable_schema_has_no_problem(schema):
    assert schema_problem(schema) is None


def test_a_validator_refuses_a_reference_to_another_document():
    with pytest.raises(BadValue, match="not in the schema"):
        validator({"$ref": "other.json"})


def test_paths_lead_through_references_unions_and_lists():
    report = schema_of(Report)
    assert schema_at(report, "") == report
    assert schema_at(report, "parent.findings.0.score")["type"] == "number"
    assert item_schema(schema_at(report, "findings"))["title"] == "Finding"
    assert schema_at(schema_of(dict[str, Any]), "a.b") is None
    assert item_schema(schema_of(list)) is None
    with pytest.raises(BadValue, match=r"no 'scroe'.*\['score', 'source'\]"):
        schema_at(report, "findings.0.scroe")
    with pytest.raises(BadValue, match="only a list has items, but this value is object"):
        item_schema(report)


def test_a_part_keeps_its_references_to_the_root():
    tree = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}
    validate = validator(schema_at(tree, "children"))
    validate(encode([{"children": [{}]}]), NO_BLOBS)
    with pytest.raises(BadValue, match='not of type "object"'):
        validate(encode([[]]), NO_BLOBS)


@pytest.mark.parametrize(
    ("have", "want", "reason"),
    [
        (str, int, "string is given where integer is wanted"),
        (list[int], Finding | None, "array is given where null or object"),
        (Scored, Finding, "the field 'source' is wanted"),
        (tuple[int, Scored], tuple[int, Finding], "in item 1, the field 'source'"),
        (Literal["a"], Literal["b"], "one of ['a']"),
    ],
)
def test_a_clash_is_explained(have, want, reason):
    assert reason in schemas_clash(schema_of(have), schema_of(want))


TYPES = [int, float, bool, str, None, Decimal, date, Literal[1, "a"], int | None, list[int], list[str], set[int]]
TYPES += [tuple[int, str], dict[str, int], Finding, Scored, Report, Aliased]


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.data())
@pytest.mark.parametrize("have", [kind for kind in TYPES if kind not in (None, Report, Aliased)], ids=str)
def test_there_is_no_clash_where_decoding_succeeds(have, data):
    stored = encode(data.draw(st.from_type(have)))
    for want in TYPES:
        with suppress(BadValue):
            decoder(want)(stored, NO_BLOBS)
            assert schemas_clash(schema_of(have), schema_of(want)) is None
