"""The commands that read plans and stores, and those that look after a store."""

import asyncio
import json
import sqlite3
from contextlib import closing

import jsonschema
import pytest

import streamgraph

HOSTILE = "[/bold][link=x]:smile:\x1b[2J\x9b1m\r\u202e"
FAILING = """
import pathlib
import streamgraph as sg

pathlib.Path("imported").touch()

async def fail(ctx: sg.Context, text: str):
    await ctx.progress(message=text)
    raise ValueError(text)

g = sg.Graph("[/failing]")
g.output = g.task("[/fail]", fail, g.input)
"""


@pytest.fixture
def done(sg):
    sg.write("go", "")
    sg("run", "held.py", "7", "--id", "r", "--owner", "team", "--label", "tier=1")


@pytest.mark.parametrize(
    "words", ["runs", "show r", "audit r", "replay r", "resume r", "control r stop", "verify", "delete r", "archive r"]
)
def test_only_run_creates_a_store(sg, words):
    assert "typo.db" in sg(*words.split(), env={"STREAMGRAPH_DB": "typo.db"}, code=2).stderr
    assert list(sg.folder.glob("typo*")) == []


def test_show_tells_of_now_and_of_any_position(sg, done):
    now, then = sg.json("show", "r"), sg.json("show", "r", "--at", "2")
    assert (now["status"], now["output"], now["totals"]["operators"]) == ("completed", 7, 2)
    assert (then["status"], then["operators"]["step"]["status"]) == ("running", "pending")
    assert "from 1 to" in sg("show", "r", "--at", "999", code=2).stderr
    assert "'other'" in sg("show", "other", code=2).stderr


def test_help_and_show_import_little(sg, done):
    assert "msgspec" not in sg("--help", python=["-X", "importtime"]).stderr
    imported = sg("show", "r", python=["-X", "importtime"]).stderr
    assert "streamgraph.projections" in imported
    assert " pydantic" not in imported
    assert "streamgraph.kernel" not in imported


def test_recorded_text_stays_text_and_reading_imports_no_code(sg):
    sg.write("failing.py", FAILING)
    shown = [sg("run", "failing.py", HOSTILE, "--id", "r", code=1).stderr]
    (sg.folder / "imported").unlink()
    shown += [sg(*words).stdout for words in (["show", "r"], ["show", "r", "--failures"])]
    assert "[/failing]" in sg("runs").stdout
    for text in shown:
        assert r"[/bold][link=x]:smile:\u001b[2J\u009b1m\u000d\u202e" in text
        assert not set(text) & set("\x1b\x9b\u202e")
    assert HOSTILE in sg.json("show", "r")["error"]["message"]
    assert "all match" in sg("replay", "r").stdout
    assert not (sg.folder / "imported").exists()


@pytest.mark.parametrize("words", ["show r", "show r --json", "runs", "schema"])
def test_a_closed_pipe_is_quiet(sg, done, words):
    process = sg.start(*words.split())
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_runs_are_filtered_archived_and_deleted(sg, done):
    def ids(*words):
        return [run["id"] for run in sg.json("runs", *words)]

    sg("run", "held.py", "--id", "s")
    assert ids("--status", "completed") == ["s", "r"]
    assert ids("--owner", "team", "--label", "tier=1") == ["r"]
    sg("archive", "r")
    assert (ids(), ids("--archived")) == (["s"], ["r"])
    sg("delete", "s", "unknown", code=2)
    assert sg.json("delete", "s") == {"deleted": ["s"]}
    assert ids() == []


def test_verify_finds_damage(sg, done):
    assert sg.json("verify")["intact"]
    with closing(sqlite3.connect(sg.folder / "streamgraph.db")) as database, database:
        database.execute("DELETE FROM frames WHERE key = (SELECT min(key) FROM frames)")
    assert sg.json("verify", code=1)["problems"]
    assert "damaged" in sg("show", "r", code=2).stderr


def test_check_reports_every_violation_with_its_line(sg):
    sg.write(
        "plan.yaml",
        """\
        name: p
        operators:
          - {name: a, kind: task, agent: f, inputs: [nobody]}
          - {name: b, kind: task, agent: f, retri: 2}
        """,
    )
    violations = sg.json("check", "plan.yaml", code=6)["violations"]
    assert len(violations) == 2
    text = sg("check", "plan.yaml", code=6).stdout
    assert "plan.yaml:3" in text
    assert "plan.yaml:4" in text


def test_check_looks_at_agents_only_when_given_them(sg):
    plan = {
        "name": "p",
        "tools": ["t"],
        "operators": [{"name": "a", "kind": "task", "agent": "f", "needs": {"gpu": 1}}],
    }
    sg.write("plan.json", json.dumps(plan))
    assert sg.json("check", "plan.json")["admitted"]
    violations = sg.json("check", "plan.json", "--agents", "held.py", "--limit", "gpu=1", code=6)["violations"]
    assert {each["code"] for each in violations} == {"unknown_agent", "unknown_tool"}
    assert sg.json("check", "held.py")["admitted"]
    jsonschema.validate(plan, json.loads(sg("schema").stdout))


def test_draw_takes_a_plan_or_a_graph(sg):
    sg.write("plan.yaml", "name: p\noperators:\n  - {name: review, kind: gate, inputs: [input]}\noutput: review\n")
    drawing = sg("draw", "plan.yaml").stdout
    assert drawing.startswith("flowchart")
    assert drawing == sg("draw", "gated.py").stdout


def test_check_reports_an_agent_that_could_not_start_unless_the_plan_leaves_it_alone(sg):
    sg.write("catalog.yaml", "agents: {absent: {command: [no-such-program]}, present: {command: [/bin/cat]}}")
    sg.write("sound.yaml", "operators:\n  - {name: a, kind: task, agent: present}\n")
    assert sg.json("check", "sound.yaml", "--catalog", "catalog.yaml")["admitted"]
    sg.write("plan.yaml", "operators:\n  - {name: a, kind: task, agent: absent}\noutput: nobody\n")
    unready, _ = sg.json("check", "plan.yaml", "--catalog", "catalog.yaml", code=6)["violations"]
    assert (unready["code"], unready["path"]) == ("agent_not_ready", "plan.yaml:2: operators[0].agent")
    assert "no-such-program" in unready["message"]


def test_runs_shows_the_newest_and_says_that_there_are_more(sg):
    async def record():
        async with streamgraph.Host(sg.folder / "streamgraph.db") as host:
            for number in range(52):
                plan = {"operators": [{"name": "ok", "kind": "gate", "inputs": ["input"]}]}
                run = await host.start(plan, [{"row": row} for row in range(500)], id=f"r{number}")
            await run.control({"type": "stop"})

    asyncio.run(record())
    some = sg("runs")
    assert [line.split()[0] for line in some.stdout.splitlines()[1:]] == [f"r{n}" for n in range(51, 1, -1)]
    assert "--all" in some.stderr
    assert len(sg("runs", "--all", "--status", "suspended").stdout.splitlines()) == 1 + 51
    assert f"  {json.dumps([{'row': row} for row in range(500)])[:195]}..." in sg("show", "r0").stdout.splitlines()
