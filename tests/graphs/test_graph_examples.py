"""The examples run from the command line."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from support import until

import streamgraph as sg

ROOT = Path(__file__).parents[2]


def command(db, *arguments):
    return [sys.executable, "-m", "streamgraph", *map(str, arguments), "--db", str(db)]


def test_the_router_answers_questions_and_redrafts_until_the_review_passes(db):
    done = subprocess.run(command(db, "run", ROOT / "examples/router.py", "--id", "r"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "> Where is my invoice?\nThe help page on billing" in done.stdout
    assert done.stdout.count("We are sorry. We will write again within a day.") == 2
    with sg.open(db) as store:
        assert store.get("r").snapshot().operators["apologise"].attempts == 2 * 3 * 2  # Tickets, rounds, agents.


@pytest.mark.parametrize("decision", ["approve", "reject"])
async def test_the_diamond_publishes_only_what_a_person_approves(db, tmp_path, decision):
    page, arguments = tmp_path / "status-page.txt", command(db, "run", ROOT / "examples/diamond.py", "--id", "r")
    async with sg.Host(db) as host:
        process = await asyncio.create_subprocess_exec(*arguments, cwd=tmp_path)
        try:
            while not await host.runs():
                assert process.returncode is None
                await asyncio.sleep(0.05)
            run = await host.get("r")
            question = await until(run, "GateOpened")
            assert question.payload.count("Confirmed: ") == 2
            assert "Not confirmed: The payment provider is slow" in question.payload
            assert not page.exists()
            await run.control(sg.AnswerGate(gate=question.data["gate"], decision=decision))
            assert await process.wait() == 0
        finally:
            if process.returncode is None:
                process.kill()
    assert page.read_text() == question.payload + "\n" if decision == "approve" else not page.exists()
