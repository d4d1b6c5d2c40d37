"""A small catalog, and short ways to write plans against it."""

import pytest

from streamgraph.admission import admit
from streamgraph.operators import KINDS
from streamgraph.vocabulary.errors import PlanRejected
from streamgraph.vocabulary.grants import AgentGrant, Grants

INT, TEXT = {"type": "integer"}, {"type": "string"}
FINDING = {"type": "object", "properties": {"id": TEXT, "score": INT}, "required": ["id", "score"]}
ANYTHING = {"parameters": (None,), "variadic": True}
AGENTS = {
    "any": AgentGrant(**ANYTHING),
    "double": AgentGrant(parameters=(INT,), required=1, returns=INT),
    "shout": AgentGrant(parameters=(TEXT,), required=1, returns=TEXT),
    "join": AgentGrant(parameters=({"type": "array", "items": TEXT},), required=1, returns=TEXT),
    "find": AgentGrant(**ANYTHING, returns={"type": "array", "items": FINDING}),
    "reader": AgentGrant(**ANYTHING, tools=("local-read", "web-search")),
    "send": AgentGrant(**ANYTHING, effect="external"),
    "deploy": AgentGrant(**ANYTHING, effect="external", requires_gate=True),
    "unpriced": AgentGrant(**ANYTHING, unpriced=True),
}


def op(name, *inputs, kind="task", agent="any", **fields):
    agent = None if kind in ("gate", "quorum", "all_settled") else agent
    return {"name": name, "kind": kind, "agent": agent, "inputs": list(inputs), **fields}


def edge(source, take="results", **fields):
    return {"from": source, "take": take, **fields}


def admitted(*operators, author="user", granted=None, kinds=KINDS, check=True, **plan):
    grants = Grants(AGENTS, {"openai": 4}, ("repo",), ("brief",), granted, author)
    return admit({"name": "test", "operators": operators, **plan}, grants, kinds, check=check)


def violations(*operators, **plan):
    with pytest.raises(PlanRejected) as caught:
        admitted(*operators, **plan)
    assert all(each.path and each.message and each.fix for each in caught.value.violations)
    return caught.value.violations


def codes(*operators, **plan):
    return [each.code for each in violations(*operators, **plan)]
