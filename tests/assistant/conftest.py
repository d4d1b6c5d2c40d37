"""A scripted model that plays every role of `ask`, and a catalog that points at it."""

import json
import subprocess
import sys

import pytest
from scripted_model import ScriptedModel, calls

OPENINGS = {"Decide how": "classifier", "Write a plan": "planner", "You supervise": "supervisor"}


def role_of(request):
    return next((role for words, role in OPENINGS.items() if request.instructions.startswith(words)), "worker")


class Theatre:
    """Each role's script is a function of the request. What it returns is structured output, unless it is a reply."""

    def __init__(self, server, db):
        self.server, self.db, self.catalog = server, db, db.with_name("catalog.json")
        self.scripts = {
            "classifier": lambda request: {"shape": "loop"},
            "supervisor": lambda request: calls("update_graph", controls=[{"type": "finish"}]),
            "worker": lambda request: "done",
        }
        self.write_catalog()

    def write_catalog(self, **sections):
        model = {"model": "openai-chat:scripted", "base_url": self.server.url, "price": {"input": 1, "output": 2}}
        agents = {"researcher": {"model": "m", "description": "Looks things up.", "instructions": "You research."}}
        self.catalog.write_text(json.dumps({"models": {"m": model}, "planner": "m", "agents": agents, **sections}))

    def cast(self, **scripts):
        self.scripts |= scripts

    async def play(self, request):
        reply = self.scripts[role_of(request)](request)
        reply = await reply if hasattr(reply, "__await__") else reply
        plain = isinstance(reply, dict | list) or (isinstance(reply, str) and "final_result" in request.tools)
        return request.structured(reply) if plain else reply

    def calls_of(self, role):
        return [request for request in self.server.finished if role_of(request) == role]

    def command(self, *words):
        start = [sys.executable, "-m", "streamgraph", "ask"]
        return [*start, *words, "--catalog", str(self.catalog), "--db", str(self.db)]

    def launch(self, *words):
        return subprocess.Popen(self.command(*words), text=True, **dict.fromkeys(("stdin", "stdout", "stderr"), -1))

    @staticmethod
    def worker(name, *inputs, **options):
        stated = {"output": {"type": "string"}, "tools": [], "effect": "none", "budget": {"tokens": 200}}
        return (
            {"name": name, "kind": "task", "agent": "researcher", "inputs": [*inputs], "objective": name}
            | stated
            | options
        )


@pytest.fixture
def theatre(db):
    pytest.importorskip("pydantic_ai")
    with ScriptedModel(lambda request: theatre.play(request)) as server:
        theatre = Theatre(server, db)
        yield theatre
