"""What the words after `run` mean: where the graph is, and whether the input is JSON or text."""

import json

import pytest

TAKERS = """
import pathlib
import streamgraph as sg

def text(value: str): return value
def number(value: int): return value
def either(value: str | int): return value
def anything(value): return value
def maybe(value: str | None): return [value]
def path(value: pathlib.Path): return value.name

def taking(agent, **options):
    g = sg.Graph(agent.__name__, **options)
    g.output = g.task("take", agent, g.input)
    return g

texts, numbers, eithers, anythings, maybes, paths = map(taking, (text, number, either, anything, maybe, path))
declared = taking(anything, input=str)
"""


@pytest.mark.parametrize(
    ("graph", "typed", "output"),
    [
        ("texts", "123", "123"),
        ("texts", '{"a":  1.50}', '{"a":  1.50}'),
        ("texts", '"quoted"', "quoted"),
        ("texts", '{"a": 1,}', '{"a": 1,}'),
        ("anythings", "[urgent] call {name}", "[urgent] call {name}"),
        ("anythings", "[1] See above", "[1] See above"),
        ("declared", "true", "true"),
        ("paths", "2024", "2024"),
        ("numbers", "123", 123),
        ("eithers", "123", 123),
        ("anythings", "123", 123),
        ("maybes", "null", [None]),
    ],
)
def test_an_input_is_text_if_only_text_will_do(sg, graph, typed, output):
    sg.write("takers.py", TAKERS)
    assert sg.json("run", f"takers.py:{graph}", typed)["output"] == output


def test_so_it_is_for_a_plan_file_and_its_fork(sg):
    sg.write("takers.py", TAKERS)
    operators = [{"name": "take", "kind": "task", "agent": "text", "inputs": ["input"]}]
    sg.write("plan.json", json.dumps({"operators": operators, "output": "take"}))
    assert sg.json("run", "plan.json", "1", "--agents", "takers", "--id", "r")["output"] == "1"
    assert sg.json("fork", "r", "--input", "2")["output"] == "2"


def test_a_graph_may_be_named_by_its_module(sg):
    (sg.folder / "shop").mkdir()
    sg.write("shop/takers.py", TAKERS)
    assert sg("run", "shop.takers:texts", "hello", "--id", "r").stdout == "hello\n"
    assert sg("fork", "r", "--input", "again", "--db", "../streamgraph.db", cwd=sg.folder / "shop").stdout == "again\n"
    assert "sound" in sg("check", "shop.takers:texts").stdout
    assert "take" in sg("draw", "shop.takers:texts").stdout
    assert "No module named 'shop.missing'" in sg("run", "shop.missing:g", code=2).stderr


@pytest.mark.parametrize("typed", ['{"a": 1,}\n', "{'a': 1}", "{a: 1}", "[1, 2", "[a, b]"])
def test_a_malformed_object_or_list_does_not_pass_for_text(sg, typed):
    sg.write("takers.py", TAKERS)
    said = sg("run", "takers.py:anythings", "--input-file", "-", input=typed, code=2).stderr
    assert "is not valid JSON" in said and "line " in said


def test_nor_does_it_as_a_result(sg):
    assert "is not valid JSON" in sg("fork", "r", "--result", 'take={"a": 1,}', code=2).stderr
