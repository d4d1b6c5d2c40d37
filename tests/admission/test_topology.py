"""What admission works out for a plan that passes."""

import jsonschema
import pytest
from admission.plans import FINDING, TEXT, admitted, codes, edge, op

from streamgraph.admission import draw, parse_plan, plan_schema
from streamgraph.operators import KINDS
from streamgraph.vocabulary.plans import Budget

ITEMS = edge("input", "items")
GATE, GATES = op("g", "input", kind="gate"), op("g", ITEMS, kind="gate")
WRITE, READ = ({"workspace": {"name": "repo", "access": access}} for access in ("write", "read"))


def test_a_long_chain_written_backwards_is_put_in_order():
    names = [f"o{index}" for index in range(20_000)]
    chain = [op(name, source, kind="quorum", k=1) for name, source in zip(names, ["input", *names], strict=False)]
    assert list(admitted(*reversed(chain), input=TEXT).operators) == names


def test_edges_deliver_shapes():
    edges = ["f", edge("f", "items"), edge("f", "items", key="id"), edge("f", "messages"), edge("f", "failure")]
    shapes = admitted(op("f", agent="find"), op("a", *edges)).operators["a"].inputs
    assert [each.origin for each in shapes] == [None, "f.items", "key", "f.messages", None]
    assert [each.schema for each in shapes[1:4]] == [FINDING, FINDING, None]
    assert "status" in shapes[4].schema["properties"]


def test_references_survive_inside_a_composed_schema():
    tree = {"type": "object", "properties": {"id": TEXT, "left": {"$ref": "#"}}}
    both = op("q", "input", "a", kind="quorum", k=1)
    schema = admitted(op("a", output=TEXT), both, input=tree).operators["q"].shape.schema
    checker = jsonschema.Draft202012Validator(schema)
    assert checker.is_valid(["text", {"left": {"id": "x"}}])
    assert not checker.is_valid([{"left": {"id": 1}}])


def test_settings_are_inherited_from_the_groups_around():
    groups = {"a": {"on_failure": "partial", "tools": ["local-read"]}}
    inner = op("x", "input", kind="loop", agent=["reader", "send"], group="a/b")
    found = admitted(inner, op("y", agent="reader", effect="idempotent"), groups=groups).operators
    x, y = found["x"], found["y"]
    assert (x.groups, x.on_failure) == (("a", "a/b"), "partial")
    assert (x.tools, x.effects) == ((("local-read",), ()), ("none", "external"))
    assert (y.on_failure, y.tools, y.effects) == ("block", (("local-read", "web-search"),), ("idempotent",))


def test_the_budget_is_the_tighter_in_each_unit():
    asked, granted = {"tokens": 5, "seconds": 9}, {"tokens": 10, "usd": 1, "on_exhausted": "hold"}
    expected = Budget(tokens=5, seconds=9, usd=1, activations=10_000_000, on_exhausted="hold")
    assert admitted(op("a"), budget=asked, granted=granted).budget == expected
    assert admitted(GATE, author="model", output="g").budget.activations == 1_000


def test_a_branch_reaches_to_the_first_join():
    route = op("r", "input", kind="route", branches=["x", "y"])
    sides = [op("x", edge("r", branch="x")), op("y", edge("r", branch="y")), op("x2", "x")]
    found = admitted(route, *sides, op("j", "x2", "y", kind="all_settled"), op("end", "j")).operators
    assert [each.branch for each in found.values()] == [None, "x", "y", "x", None, None]


@pytest.mark.parametrize(
    ("operators", "is_guarded"),
    [
        ([GATE, op("a", "g", "input")], True),
        ([GATE, op("b", "g"), op("a", edge("b", "messages"), kind="map")], True),
        ([GATES, op("a", "g", "input", kind="map")], True),
        ([GATES, op("a", "g")], True),
        ([GATES, op("a", "g", "input")], False),
        ([GATE, op("a", edge("g", "failure"))], False),
        ([GATE, op("j", "g", kind="all_settled"), op("a", "j")], False),
        ([{**GATE, "deadline": 1, "default": "approve"}, op("a", "g")], False),
    ],
)
def test_what_a_gate_guards(operators, is_guarded):
    assert admitted(*operators).operators["a"].gates == ({"g"} if is_guarded else set())


def routed(source):
    sides = [op(side, edge("r", branch=side), kind="loop", **WRITE) for side in "xy"]
    return [op("r", source, kind="route", branches=["x", "y"]), *sides]


@pytest.mark.parametrize(
    "operators",
    [
        [op("a", **READ), op("b", **READ), op("c", "a", "b", **WRITE)],
        [op("a", **WRITE), op("b", workspace="repo")],
        [op("a", **WRITE), op("g", "a", kind="gate"), op("b", edge("g", "items"), kind="map", **WRITE)],
        [op("a", ITEMS, kind="map", **WRITE), op("m", "a", kind="map"), op("b", "m", **WRITE)],
        [op("a", **WRITE), op("b", edge("a", "failure"), **WRITE)],
        [op("a", **WRITE), op("b", finalizer=True, **WRITE)],
        routed("input"),
    ],
)
def test_operators_that_take_turns_may_share_a_workspace(operators):
    assert len(admitted(*operators).operators) == len(operators)


@pytest.mark.parametrize(
    "operators",
    [
        [op("a", ITEMS, kind="map", **WRITE), op("b", "a", kind="map", **READ)],
        [op("a", **WRITE), op("b", edge("a", "messages"), kind="map", **WRITE)],
        [op("a", **WRITE), op("q", "a", "input", kind="quorum", k=1), op("b", "q", **WRITE)],
        routed(ITEMS),
    ],
)
def test_operators_that_may_overlap_may_not(operators):
    assert codes(*operators) == ["workspace_conflict"]


def test_the_plan_schema_knows_each_kinds_options():
    schema = plan_schema(KINDS)
    jsonschema.Draft202012Validator.check_schema(schema)

    def fits(operator):
        return jsonschema.Draft202012Validator(schema).is_valid({"name": "p", "operators": [operator]})

    assert fits(op("a", "input", ITEMS, kind="quorum", k=2, where={"op": "exists"}, retry=1))
    assert fits(op("a", "input", kind="route", branches=["x"]))
    assert not fits(op("a", "input", kind="quorum"))
    assert not fits(op("a", k=2))
    assert not fits(op("a", kind="unheard-of"))


def test_a_drawing_nests_groups_and_keeps_names_as_text():
    operators = [op("end", ITEMS, kind="map", group="a/b"), op('"]<b>', edge("end", "failure"), group="a")]
    assert draw(parse_plan({"name": "p", "operators": operators, "output": "end"})).splitlines() == [
        "flowchart TD",
        '  n2(["input"])',
        '  subgraph g2["a"]',
        '    n1["#34;#93;#60;b#62;<br>task: any"]',
        '    subgraph g4["b"]',
        '      n0["end<br>map: any"]',
        "    end",
        "  end",
        '  n2 -->|"items"| n0',
        '  n0 -.->|"failure"| n1',
        '  n0 --> result(["output"])',
    ]
