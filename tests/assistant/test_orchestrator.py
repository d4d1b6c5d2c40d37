import pytest
from scripted_model import Reply
from support import all_records, until

import streamgraph as sg
from streamgraph.adapters.catalog import load_catalog
from streamgraph.assistant import Answer, orchestrator


async def general(request: str) -> str:
    return f"general: {request}"


async def billing(request: str) -> dict:
    """Invoices and refunds."""
    return {"invoice": int(request)}


async def add(a: int, b: int) -> int:
    return a + b


AGENTS = {"general-purpose": general, "billing": billing, "add": add, "refunds": sg.agent(general, requires_gate=True)}


def choosing(name):
    async def router(ctx, request):
        assert '"billing": Invoices and refunds.' in ctx.objective and '"add"' not in ctx.objective
        return name or 1 / 0

    return orchestrator(AGENTS, router)


async def test_one_specialist_runs_and_the_answer_is_attributed_to_it(db):
    async with sg.Host(db) as host:
        run = await host.start(choosing("billing"), "7", id="r")
        assert await run.result() == Answer({"invoice": 7}, "billing", "r")
        started = [record.operator for record in await all_records(run, "OperatorStarted")]
        assert started == ["router", "route", "specialist/billing", "answer"]


@pytest.mark.parametrize("choice", ["nobody", "add", None, ["billing"]])
async def test_the_default_answers_if_the_router_fails_or_names_no_specialist(db, choice):
    async with sg.Host(db) as host:
        run = await host.start(choosing(choice), "hello", id="r")
        assert await run.result() == Answer("general: hello", "general-purpose", "r")


async def test_a_specialists_failure_names_it(db):
    async with sg.Host(db) as host:
        with pytest.raises(sg.RunFailed, match=r"'billing' gave no answer.*ValueError"):
            await (await host.start(choosing("billing"), "seven")).result()


async def test_a_specialist_that_requires_a_gate_gets_one(db):
    async with sg.Host(db) as host:
        approved, rejected = [await host.start(choosing("refunds"), "pay") for _ in range(2)]
        for run, decision in ((approved, "approve"), (rejected, "reject")):
            await run.control(sg.AnswerGate(gate=(await until(run, "GateOpened")).data["gate"], decision=decision))
        assert (await approved.result()).by == "refunds"
        with pytest.raises(sg.RunFailed, match="did not let"):
            await rejected.result()


def test_a_missing_default_is_refused():
    with pytest.raises(sg.BadValue, match="one of: billing"):
        orchestrator({"billing": billing}, general)


@pytest.mark.parametrize(
    ("choice", "by"), [("researcher", "researcher"), (Reply("down", status=500), "general-purpose")]
)
async def test_a_model_routes_among_a_catalogs_agents(theatre, db, choice, by):
    entries = {name: {"model": "m", "instructions": name} for name in ("researcher", "general-purpose", "router")}
    theatre.write_catalog(agents=entries)
    theatre.cast(worker=lambda request: choice if request.instructions == "router" else request.instructions)
    agents = load_catalog(theatre.catalog).agents
    async with sg.Host(db) as host:
        assert await (await host.start(orchestrator(agents, agents["router"]), "Find it.", id="r")).result() == Answer(
            by, by, "r"
        )
    assert "Find it." in theatre.server.finished[-1].prompt
