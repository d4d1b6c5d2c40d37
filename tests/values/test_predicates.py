import enum
import json
import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError

from streamgraph.vocabulary.predicates import Predicate, field

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


class Verdict(enum.Enum):
    PASS = "pass"


class Edge(BaseModel, frozen=True):
    when: Predicate | None = None


@pytest.mark.parametrize(
    ("predicate", "true_of", "false_of"),
    [
        (field("a.0") >= 0.8, [{"a": [1]}, {"a": {0: Decimal("0.8")}}], [{"a": []}, {"a": ["1"]}, {"a": [True]}, 3]),
        (field("a") != 1, [{"a": 2}, {"a": None}], [{}, {"a": 1.0}, {"a": "x"}]),
        (field("a") != None, [{"a": 0}], [{}, {"a": None}]),  # noqa: E711
        (field() == True, [True], [1, "true"]),  # noqa: E712
        (field() == [1, {"a": 0}], [[1.0, {"a": 0}]], [[True, {"a": 0}], [1, {"a": False}], [1]]),
        (field() == Decimal("0.1"), [0.1, Decimal("0.10")], ["0.1", Decimal("sNaN")]),
        (field() < 1, [Decimal(0)], [math.nan, Decimal("NaN"), None]),
        (field() == Verdict.PASS, ["pass", Verdict.PASS], ["PASS"]),
        (field() > "2024-05-01T13:00:00+02:00", [NOON], [NOON.replace(tzinfo=None), NOON.date()]),
        (field() <= timedelta(minutes=1), [timedelta(seconds=60)], [timedelta(hours=1), 5]),
        (field().is_in([UUID(int=1), Path("a"), 1]), [UUID(int=1), Path("a"), "a", 1.0], [UUID(int=2), True]),
        (field().contains("a"), ["cat", ["a"], {"a": 0}], [["cat"], None, 3]),
        (field("a").exists(), [{"a": None}], [{}, []]),
        ((field() > 1) & (field() < 4) & ~(field() == 2) | (field() == 9), [3, 9], [1, 2, 4]),
    ],
    ids=str,
)
def test_what_holds(predicate, true_of, false_of):
    assert [value for value in true_of + false_of if predicate.holds(value)] == true_of


def test_yaml_and_python_say_the_same():
    text = 'all: [{field: score, op: ">=", value: 0.8}, {not: {field: day, op: "<", value: 2024-05-01}}]'
    predicate = Predicate.model_validate(yaml.safe_load(text))
    assert predicate == (field("score") >= 0.8) & ~(field("day") < date(2024, 5, 1))
    assert str(predicate) == 'score >= 0.8 and not (day < "2024-05-01")'
    assert list(predicate.paths()) == ["score", "day"]


operands = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.dates()
fields = st.sampled_from(["", "a", "a.0"]).map(field)
tests = st.one_of(
    st.builds(lambda place, value: place == value, fields, operands),
    st.builds(lambda place, value: place != value, fields, operands),
    st.builds(lambda place, value: place > value, fields, st.integers() | st.dates()),
    st.builds(lambda place, value: place.contains(value), fields, operands),
    st.builds(lambda place, options: place.is_in(options), fields, st.lists(operands)),
    fields.map(lambda place: place.exists()),
)
predicates = st.recursive(
    tests,
    lambda p: p.map(Predicate.__invert__) | st.builds(Predicate.__and__, p, p) | st.builds(Predicate.__or__, p, p),
    max_leaves=5,
)
subjects = st.recursive(
    operands | st.decimals() | st.datetimes(), lambda parts: st.lists(parts) | st.fixed_dictionaries({"a": parts})
)


@settings(derandomize=True, deadline=None)
@given(predicates, subjects)
def test_a_stored_predicate_means_the_same(predicate, value):
    dumped = Edge(when=predicate).model_dump(mode="json", by_alias=True, exclude_defaults=True)
    jsonschema.Draft202012Validator(Edge.model_json_schema()).validate(dumped)
    edge = Edge.model_validate_json(json.dumps(dumped))
    assert {edge} == {Edge(when=predicate)}
    assert edge.when.holds(value) is predicate.holds(value)


def endless():
    data = {}
    data["all"] = [data, data]
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("score > 1", "a predicate is a test"),
        ({}, "a predicate is a test"),
        ({"field": "a", "all": [{"op": "exists"}]}, "has the keys"),
        ({"feild": "a", "op": "exists"}, "feild"),
        ({"op": "=", "value": 1}, "'=='"),
        ({"op": "=="}, "needs a `value`"),
        ({"op": "exists", "value": False}, "takes no `value`"),
        ({"op": "in", "value": "abc"}, "needs a list"),
        ({"op": "<", "value": None}, "needs a number"),
        ({"op": "<", "value": math.inf}, "not a JSON number"),
        ({"op": "==", "value": b"a"}, "not a bytes"),
        ({"field": "a..b", "op": "exists"}, "empty step"),
        ({"any": []}, "at least 1"),
        ({"op": "in", "value": list(range(10_000))}, "10,000 parts"),
        (endless(), "16 levels"),
    ],
)
def test_a_malformed_predicate_is_explained(data, message):
    with pytest.raises(ValidationError, match=message):
        Predicate.model_validate(data)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: field() > 1 and field() < 3, "Write &"),
        (lambda: 1 < field() < 3, "two tests"),
        (lambda: not field("ok"), "not a test yet"),
        (lambda: field("a") > 1 & field("b") < 3, "parentheses"),
    ],
)
def test_python_operators_that_cannot_work_say_what_does(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake()
