"""A plan file means the same however it was saved, and a bad one is refused with its line."""

import json

import pytest

from streamgraph.admission import admit, parse_plan
from streamgraph.builder import load_plan, locate, read_plan
from streamgraph.operators import KINDS
from streamgraph.vocabulary.errors import PlanRejected
from streamgraph.vocabulary.grants import AgentGrant, Grants

YAML = """\
name: café 🚀  # a comment
objective: 2024-01-02
$schema: plan.schema.json
budget: {tokens: 1e3}
operators:
  - &first {name: no, kind: task, agent: yes, priority: 010}
  - <<: *first
    name: on
    inputs: [no]
"""
FIRST = {"name": "no", "kind": "task", "agent": "yes", "priority": 10}
DATA = {
    "name": "café 🚀",
    "objective": "2024-01-02",
    "budget": {"tokens": 1000},
    "operators": [FIRST, {**FIRST, "name": "on", "inputs": ["no"]}],
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("name", "text"), [("p.yaml", YAML), ("P.YML", YAML), ("P.JSON", json.dumps(DATA, indent="\t"))]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_forms_of_one_plan(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert load_plan(tmp_path / name) == parse_plan(DATA)


@pytest.mark.parametrize(
    ("name", "content", "code", "line"),
    [
        ("p.yaml", "name: a\noperators: []\nname: b", "duplicate_key", 3),
        ("p.json", '{"name": "a",\n"operators": [],\n"name": "b"}', "duplicate_key", 3),
        ("p.yaml", "name: a\noperators: []\nbudget:\n  token: 1", "unknown_field", 4),
        ("p.json", '{"name": "a",\n"operators": [\n{"name": "b",\n"kind": 1}]}', "invalid_field", 4),
        ("p.yaml", "name: a\noperators:\n  - name: b", "missing_field", 3),
        ("p.yaml", "name: a\noperators: []\nbudget: {usd: .inf}", "invalid_field", 3),
        ("p.yaml", "name: a\noperators: !!python/object/apply:builtins.list []", "invalid_syntax", 2),
        ("p.yaml", "name: a\n\toperators: []", "invalid_syntax", 2),
        ("p.yaml", "name: a\n---\nname: b", "invalid_syntax", 3),
        ("p.yaml", "name: &a [*a]", "invalid_syntax", 1),
        ("p.yaml", "[a]: b", "invalid_syntax", 1),
        ("p.yaml", "name: a\nobjective: \x00", "invalid_syntax", 2),
        ("p.json", '{"name": "a",\n// note\n}', "invalid_syntax", 2),
        ("p.json", '{"name": ' + "9" * 5000 + "}", "invalid_syntax", 1),
        ("p.json", '{"name": "a",\n"objective": NaN}', "invalid_syntax", 2),
        ("p.yaml", "# nothing", "not_a_plan", 1),
        ("p.json", "[]", "not_a_plan", 1),
        ("p.yaml", "name: a\nobjective: café".encode("cp1252"), "unreadable_file", 2),
        ("p.yaml", BOMB, "file_too_large", 18),
        ("p.yaml", "- " * 100_000, "file_too_deep", 1),
        ("p.json", "[" * 100_000, "file_too_deep", 1),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, code, line):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(PlanRejected) as caught:
        load_plan(path)
    (violation,) = caught.value.violations
    assert (violation.code, violation.path.partition(": ")[0]) == (code, f"{path}:{line}")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("p.yaml", "```yaml\nname: a\n```", ":1: this is a Markdown fence"),
        ("p.json", '```json\n{"name": "a"}\n```', ":1: this is a Markdown fence"),
        ("p.yaml", "name:\xa0a\noperators: []", ":1: a no-break space"),
        ("p.json", '{\n\xa0"name": "a"}', ":2: a no-break space"),
        ("p.json", '{"name": "' + "a" * 500 + '", oops}', "oops}"),
        ("p.json", "\n", ":1: it is empty"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_syntax_is_named(tmp_path, name, content, said):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(PlanRejected, match=said):
        load_plan(tmp_path / name)


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(PlanRejected, match="unreadable_file"):
        load_plan(tmp_path / "p.yaml")
    with open(tmp_path / "p.yaml", "wb") as file:
        file.truncate(2**25 + 1)
    with pytest.raises(PlanRejected, match="larger than 32 MiB"):
        load_plan(tmp_path / "p.yaml")


def test_admissions_violations_get_their_lines(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text(YAML + "    retries: 2\n    timeout: soon\ngroups:\n  v1.2:\n    on_failure: supervisor\n")
    with pytest.raises(PlanRejected) as caught:
        admit(read_plan(path), Grants({"yes": AgentGrant()}), KINDS)
    assert [each.path.removeprefix(f"{path}:") for each in locate(path, caught.value).violations] == [
        "10: operators[1].retries",
        "11: operators[1].timeout",
        "13: groups.v1.2",
        "14: groups.v1.2.on_failure",
    ]
