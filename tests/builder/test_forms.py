"""A plan means the same in each of its forms, and what is wrong with one comes with a fix that says something."""

import json

import pytest
from pydantic import ValidationError

import streamgraph as sg
from streamgraph.admission import violations_of
from streamgraph.builder import plan_from
from streamgraph.vocabulary.controls import batch_adapter

DATA = {"objective": "🚀", "operators": [{"name": "a", "kind": "gate", "inputs": ["input"]}]}
YAML = "objective: 🚀\noperators:\n  - {name: a, kind: gate, inputs: [input]}\n"
FLOW = "{objective: 🚀, operators: [{name: a, kind: gate, inputs: [input]}]}"


def only_violation(source):
    with pytest.raises(sg.PlanRejected) as caught:
        plan_from(source)
    (violation,) = caught.value.violations
    return violation


def test_every_form_gives_the_same_plan(tmp_path):
    (tmp_path / "p.yaml").write_text(YAML, encoding="utf-8")
    plan = plan_from(DATA)
    for form in (plan, YAML, FLOW, json.dumps(DATA, indent="\t"), tmp_path / "p.yaml"):
        assert plan_from(form) == plan


def test_text_is_never_a_path(tmp_path):
    (tmp_path / "p.yaml").write_text(YAML, encoding="utf-8")
    assert "sg.load_plan(" in only_violation(str(tmp_path / "p.yaml")).fix


@pytest.mark.parametrize("text", ["", "hello", "[1]", '{"a": }', "a: [", "\ud800", "\0", "a: !!python/name:os.system"])
def test_text_that_is_no_plan_is_rejected(text):
    assert only_violation(text).path.startswith("<text>:")


def test_a_fault_in_text_has_its_line():
    assert only_violation(YAML + "budget: {tokens: 0}").path == "<text>:4: budget.tokens"


async def test_a_plan_needs_no_name(db):
    g = sg.Graph()
    g.output = g.task("one", lambda: 1)
    assert g.name == plan_from(DATA).name == "plan"
    async with sg.Host(db) as host:
        run = await host.start(g)
        assert await run.result() == 1
        assert (await run.snapshot()).graph == (await run.plan())["name"] == "plan"


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"timeout": "30s"}, "without quotes or a unit"),
        ({"timeout": 0}, "Use more than 0"),
        ({"retry": -1}, "Use 0 or more"),
        ({"on_failure": "partail"}, "Did you mean 'partial'?"),
        ({"tools": "search"}, "[brackets]"),
        ({"needs": "openai"}, "{field: value}"),
    ],
)
def test_a_bad_field_has_a_fix_of_its_own(fields, fix):
    assert fix in only_violation({"operators": [{"name": "a", "kind": "task", **fields}]}).fix


@pytest.mark.parametrize(
    ("control", "words"),
    [({"type": "cancel_operater"}, "Did you mean 'cancel_operator'?"), ({"operator": "a"}, "'type' is required")],
)
def test_a_control_of_no_known_type_is_explained(control, words):
    with pytest.raises(ValidationError) as caught:
        batch_adapter().validate_python([control])
    (violation,) = violations_of(caught.value)
    assert violation.path == "[0].type" and words in str(violation)
