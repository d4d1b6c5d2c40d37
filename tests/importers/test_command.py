"""`streamgraph import`, and the readers on what it made, as real processes."""

import json
import signal
import subprocess
import sys

import pytest
from importers.recordings import PARENT, session, use, write

COMMAND = [sys.executable, "-m", "streamgraph"]


@pytest.fixture
def shell(tmp_path):
    def run(*words, code=0):
        done = subprocess.run([*COMMAND, *words, "--db", "runs.db"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code and "Traceback" not in done.stderr, done
        return done.stdout + done.stderr

    return run


def test_recorded_text_stays_text(tmp_path, shell):
    hostile = use(2, "spawn", "Agent", {"description": "\x1b[2J[bold]x[/red]"})
    session(tmp_path, [PARENT[0], {"type": "\x1b[31m"}, hostile, *PARENT[3:]])
    printed = shell("import", ".", "--id", "r") + shell("show", "r") + shell("runs", "--status", "imported")
    assert "\x1b" not in printed and "[bold]x[/red]" in printed
    assert "90 cached input" in printed and "1 failed tool call" in printed and "Resume" not in printed
    shown = json.loads(shell("show", "r", "--json"))
    assert (shown["status"], shown["totals"]["operators"], shown["totals"]["tool_calls"]) == ("imported", 2, 2)
    assert "imported" in shell("resume", "r", code=2)


def test_a_broken_line_is_named_and_sets_the_exit_code(tmp_path, shell):
    file = session(tmp_path)
    file.write_text(file.read_text().replace("\n", "\n{oops\n", 1))
    assert "s.jsonl:2: not valid JSON" in shell("import", "s.jsonl", "--id", "r", code=1)


def test_importers_are_loaded_from_a_file(tmp_path, shell):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "mine.py").write_text(
        "from streamgraph.projections.importers import Importer, Said\n"
        "class Notes(Importer):\n"
        "    name = 'notes'\n"
        "    def recognises(self, head): return head == 'hello'\n"
        "    def read(self, recording): yield Said('me', None, '1', 'hello')\n"
    )
    assert (
        json.loads(shell("import", "notes.txt", "--id", "r", "--importers", "mine.py", "--json"))["format"] == "notes"
    )


def test_an_exported_run_is_recognised(tmp_path, shell):
    session(tmp_path)
    shell("import", "s.jsonl", "--id", "r")
    shell("export", "r", "run.jsonl")
    shell("import", "run.jsonl", "--id", "copy")
    original, copy = (json.loads(shell("show", run, "--json")) for run in ("r", "copy"))
    assert copy["operators"] == original["operators"]


def test_follow_reports_until_it_is_interrupted(tmp_path, shell):
    file = session(tmp_path, PARENT[:1], None)
    words = ["import", "s.jsonl", "--id", "r", "--follow", "--json", "--db", "runs.db"]
    with subprocess.Popen([*COMMAND, *words], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            first = json.loads(process.stdout.readline())
            write(tmp_path / "next", PARENT).replace(file)
            second = json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, second["records"]) == (130, first["records"] + second["added"])
    assert "0 new records" in shell("import", "s.jsonl", "--id", "r")
