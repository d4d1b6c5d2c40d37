"""From data to a `Plan`, and from pydantic's errors to violations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from streamgraph.admission._findings import choices, closest
from streamgraph.vocabulary.errors import PlanRejected, Violation
from streamgraph.vocabulary.plans import Model, Plan

_UNION_MEMBER = re.compile(r"constrained-\w+|[\w-]*\[.*\]")  # Steps that pydantic adds to a location.
_PLAIN_WORDS = {
    "tuple_type": "expected a list",
    "dict_type": "expected a mapping",
    "model_type": "expected a mapping",
    "model_attributes_type": "expected a mapping",
    "string_type": "expected text",
    "string_pattern_mismatch": "expected a name: not empty, and with no control character",
}
_SHORT_FORMS = {"Retry": " or a whole number", "Edge": " or a name", "Workspace": " or a name"}
_FIXES = {
    "string_type": "Put it in quotes, if it is text.",
    "int_type": "Write a whole number, without quotes or a unit.",
    "float_type": "Write a number, without quotes or a unit.",
    "bool_type": "Write true or false, without quotes.",
    "tuple_type": "Put it in [brackets], even if there is only one.",
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "Write it as {{field: value}}."),
    "greater_than": "Use more than {gt}.",
    "greater_than_equal": "Use {ge} or more.",
    "less_than_equal": "Use {le} or less.",
    "finite_number": "Use a finite number, or leave it out.",
    "string_pattern_mismatch": "Use one line of printable text.",
    "string_too_long": "Shorten it.",
    "too_long": "Split it up.",
    "too_short": "Give {min_length} or more.",
}
_STAND_INS: dict[str, Any] = {"supervisor": {}}
_WIRING = {"name", "kind", "agent", "inputs"}


def parse_plan(data: Mapping[str, Any] | Plan) -> Plan:
    """Check each field on its own. The options of kinds, and how the fields fit together, are left to `admit`."""
    try:
        return Plan.model_validate(data)
    except ValidationError as error:
        raise PlanRejected([_named(violation, data) for violation in violations_of(error)]) from None


def violations_of(error: ValidationError) -> list[Violation]:
    """One violation for each bad field of a plan, control or budget."""
    models = list(_subclasses(Model))
    return translate(error, [model for model in models if model.__name__ == error.title] or models)


def translate(error: ValidationError, roots: Sequence[type[BaseModel]]) -> list[Violation]:
    """The violations in an error that one of these models raised."""
    found: dict[tuple[int | str, ...], Violation] = {}
    explained = set()  # Places whose error only follows from another.
    for detail in error.errors(include_url=False):
        steps, owners = _follow(detail["loc"], roots)
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
        if detail["type"] == "extra_forbidden":
            word = str(detail["loc"][-1])
            names = dict.fromkeys(field.alias or name for each in owners for name, field in each.model_fields.items())
            violation = Violation("unknown_field", path, f"there is no field {word!r}", choices(word, names, "fields"))
            if meant := closest(word, names):
                explained.add((*steps[:-1], meant))
        elif detail["type"] == "missing":
            violation = Violation("missing_field", path, f"{steps[-1]!r} is required", "Add it.")
        elif detail["type"] == "union_tag_not_found":
            violation = Violation("missing_field", f"{path}.type", "'type' is required", "Add it.")
        elif detail["type"] == "union_tag_invalid":
            tag = detail["ctx"]["tag"]
            fix = choices(tag, _quoted(detail["ctx"]["expected_tags"]), "types")
            violation = Violation("invalid_field", f"{path}.type", f"there is no type {tag!r:.80}", fix)
        else:
            cause = _PLAIN_WORDS.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
            cause += _SHORT_FORMS.get(detail.get("ctx", {}).get("class_name", ""), "")
            given = detail["input"]
            shown = f"{given!r:.80}" if isinstance(given, str | float | int | None) else f"a {type(given).__name__}"
            violation = Violation("invalid_field", path or error.title.lower(), f"{cause} (got {shown})", _fix(detail))
        found.setdefault(steps, violation)
    parents = {steps[:length] for steps in found for length in range(len(steps))}
    return [
        violation
        for steps, violation in found.items()
        if steps not in parents and not (violation.code == "missing_field" and steps in explained)
    ]


def _fix(detail: ErrorDetails) -> str:
    limits = detail.get("ctx", {})
    if detail["type"] == "literal_error":
        return choices(str(detail["input"]), _quoted(limits["expected"]), "choices")
    return _FIXES.get(detail["type"], "`streamgraph schema` describes what a plan's fields take.").format_map(limits)


def _quoted(listing: str) -> list[str]:
    return re.findall(r"'([^']*)'", listing)


def salvage(data: object) -> tuple[Plan, tuple[str, ...]] | None:
    """What is left of a malformed plan without its bad fields, and the paths of which nothing more can be said."""
    if not isinstance(data, Mapping) or not isinstance(data.get("operators"), list | tuple):
        return None
    plan = dict(data)
    operators = plan["operators"] = [dict(each) if isinstance(each, Mapping) else {} for each in data["operators"]]
    lost = []
    for field, *inner in _bad_locations(plan):
        if field != "operators":
            plan.pop(field, None)
            if field in _STAND_INS:
                plan[field] = _STAND_INS[field]
            lost.append(str(field))
        elif inner[1] not in _WIRING:
            operators[inner[0]].pop(inner[1], None)
            lost.append(f"operators[{inner[0]}].{inner[1]}")
        else:
            # An operator of no known kind keeps its name for others to refer to, and nothing is inferred from it.
            name = f"?{inner[0]}" if inner[1] == "name" else operators[inner[0]].get("name")
            operators[inner[0]] = {"name": name, "kind": "?"}
            lost += [f"operators[{inner[0]}].", "groups"]
    return None if _bad_locations(plan) else (Plan.model_validate(plan), tuple(lost))


def _bad_locations(data: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    try:
        Plan.model_validate(data)
    except ValidationError as error:
        return [detail["loc"] for detail in error.errors()]
    return []


def _named(violation: Violation, data: Any) -> Violation:
    match = re.match(r"operators\[(\d+)\]", violation.path)
    spec = data["operators"][int(match[1])] if match and isinstance(data["operators"], Sequence) else None
    if not isinstance(spec, Mapping) or not isinstance(name := spec.get("name"), str):
        return violation
    return Violation(violation.code, violation.path, f"operator {name!r:.200}: {violation.message}", violation.fix)


def _follow(
    location: Sequence[int | str], models: Sequence[type[BaseModel]]
) -> tuple[tuple[int | str, ...], Sequence[type[BaseModel]]]:
    """The steps of a location that the author wrote, and the models that the last may be a field of."""
    steps: list[int | str] = []
    owners = models
    for step in location:
        owners = models
        tagged = [each for each in models if "type" in each.model_fields and each.model_fields["type"].default == step]
        if tagged:
            models = tagged
        elif not _UNION_MEMBER.fullmatch(str(step)):
            steps.append(step if isinstance(step, int) or step.isprintable() else repr(step))
            fields = [f for each in models for name, f in each.model_fields.items() if step == (f.alias or name)]
            models = [inner for field in fields for inner in _models_in(field.annotation)] or models
    return tuple(steps), owners


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for argument in get_args(annotation):
        yield from _models_in(argument)
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def _subclasses(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for subclass in model.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
