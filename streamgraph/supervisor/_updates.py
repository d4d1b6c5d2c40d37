"""The arguments of `update_graph`: their schema, and how a model's call is read.

A control is one flat object, because many providers take no tagged unions. Some models then fill in every field, so
only those of the named type are read, and a blank in an optional one counts as left out. A word never does: to guess
that a key "none" means no key would turn the cancelling of one item into that of all.
"""

from typing import Any, get_args

from streamgraph.supervisor._pages import Json
from streamgraph.vocabulary import controls

_ALL: dict[str, type[controls.Control]] = {
    control.model_fields["type"].default: control for control in get_args(get_args(controls.AnyControl)[0])
}
_OFFERED = {name: control for name, control in _ALL.items() if control not in controls.FOR_USERS}
_NESTED = ("operator", "add", "replace", "inputs", "budget", "reserve")  # Unlike values, schemas and predicates.


def _field(type: str, description: str, **more: Any) -> Json:
    return {"type": type, "description": description, **more}


def _list(items: Json, description: str) -> Json:
    return _field("array", description, items=items)


_TEXT = {"type": "string"}
_BUDGET = _field(
    "object",
    "The most to spend. Give only the units to limit.",
    properties={"tokens": {"type": "integer"}, "tool_calls": {"type": "integer"}}
    | {unit: {"type": "number"} for unit in ("usd", "seconds", "compute_seconds")},
)
_EDGE = {
    "type": "object",
    "properties": {
        "from": _field("string", "An operator, or `input` for the run's input."),
        "take": {"type": "string", "enum": ["results", "items", "messages", "failure"]},
    },
    "required": ["from"],
}
DEFINITION = _field(
    "object",
    "An operator. The options of its kind, such as a quorum's `k`, go beside these fields.",
    properties={
        "name": _TEXT,
        "kind": _field(
            "string",
            "task: once, on all its inputs. map: once for each item. Also verify, quorum, all_settled, accumulate, "
            "route, loop and gate.",
        ),
        "agent": _field("string", "A name in the catalog. A refusal lists the valid ones."),
        "inputs": _list({"anyOf": [_TEXT, _EDGE]}, "One for each argument: an operator's name, or an edge."),
        "objective": _field("string", "What the agent is to achieve."),
        "output": _field("object", "A JSON Schema for its result."),
        "tools": _list(_TEXT, "The tools that the agent may use."),
        "effect": {"type": "string", "enum": ["none", "idempotent", "external"]},
        "budget": _BUDGET,
        "retry": _field("integer", "Extra attempts."),
        "timeout": _field("number", "Seconds for one attempt."),
    },
    required=["name", "kind"],
)
_COMMON = {
    "type": {"type": "string", "enum": list(_OFFERED)},
    "reason": _field("string", "Why. People will read this in the audit."),
    "evidence": _list({"type": "integer"}, "The `record` numbers that prompted it."),
    "expected_revision": _field("integer", "Refuse it if the plan is no longer at this revision."),
}
_PARTICULAR = {
    "operator": {"anyOf": [_TEXT, DEFINITION], "description": "Its name; for add_operator, its definition."},
    "key": _field("string", "One item of the operator. Leave it out to mean all its work."),
    "group": _field("string", "A group, in place of `operator`. With neither, the whole run."),
    "text": _field("string", "What the agent is to read."),
    "priority": _field("integer", "Higher goes first."),
    "value": {"description": "Any JSON value."},
    "index": _field("integer", "Which of the operator's inputs, from 0."),
    "budget": _BUDGET,
    "results": _list(_TEXT, "Completed operators whose results are the answer. By default, the plan's output."),
    "add": _list({"type": "object"}, "Definitions of new operators, as for add_operator."),
    "replace": _list({"type": "object"}, "New definitions of operators that have not started."),
    "remove": _list(_TEXT, "Operators that have not started."),
    "output": _field("string", "The operator whose result is to be the run's."),
}

SCHEMA = {
    "type": "object",
    "properties": {
        "controls": _list(
            {"type": "object", "properties": _COMMON | _PARTICULAR, "required": ["type"]},
            "Applied together or not at all. finish or stop must come last.",
        )
    },
    "required": ["controls"],
}


def menu() -> str:
    """One line for each control, with the fields that it takes."""
    lines = []
    for name, control in _OFFERED.items():
        fields = {field: control.model_fields[field] for field in _PARTICULAR if field in control.model_fields}
        signature = ", ".join(field if info.is_required() else f"{field}?" for field, info in fields.items())
        lines.append(f"- {name}({signature}): {control.__doc__}")
    return "\n".join(lines)


def meant(given: object) -> object:
    """A control without its filler. What is no control at all stays as it is, to be refused like any other."""
    if not (isinstance(given, dict) and (control := _ALL.get(str(given.get("type"))))):
        return given
    fields = control.model_fields
    own = {name: value for name, value in given.items() if name in fields}
    if isinstance(evidence := own.get("evidence"), list):
        own["evidence"] = [position for position in evidence if position]
    return {name: value for name, value in own.items() if fields[name].is_required()} | _without_blanks(own)


def _without_blanks(value: Any) -> Any:
    if isinstance(value, list):
        return [kept for each in value if not _blank(kept := _without_blanks(each))]
    if not isinstance(value, dict):
        return value
    fields = {name: _without_blanks(each) if name in _NESTED else each for name, each in value.items()}
    # To have no tools is a choice.
    return {name: each for name, each in fields.items() if not _blank(each) or (name, each) == ("tools", [])}


def _blank(value: object) -> bool:
    return not any(value) if isinstance(value, list) else not value
