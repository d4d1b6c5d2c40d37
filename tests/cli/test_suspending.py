"""Signals, `resume`, and the live view on a terminal."""

import os
import pty
import shlex
import signal

import pytest


def suspend(sg, number=signal.SIGINT):
    process = sg.start("run", "held.py", "7", "--id", "my run", "--grace", "0")
    sg.wait_for("begun")
    process.send_signal(number)
    return sg.finish(process, 128 + number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_suspends_and_the_printed_command_resumes_from_any_folder(sg, number, tmp_path_factory):
    _, *words = shlex.split(suspend(sg, number).stderr.partition("Resume with: ")[2])
    assert [run["id"] for run in sg.json("runs", "--status", "suspended")] == ["my run"]
    sg.write("go", "")
    assert sg(*words, cwd=tmp_path_factory.mktemp("elsewhere")).stdout == "7\n"
    assert (sg.folder / "calls").read_text() == "first\n"
    assert sg.json("replay", "my run")["matches"]


def test_a_second_interrupt_leaves_at_once(sg):
    process = sg.start("run", "held.py", "7", "--id", "r", "--grace", "3600")
    sg.wait_for("begun")
    process.send_signal(signal.SIGINT)
    sg.read_until(process, "Suspending")
    process.send_signal(signal.SIGINT)
    assert "streamgraph resume r" in sg.finish(process, 130).stderr
    sg.write("go", "")
    assert sg("resume", "r").stdout == "7\n"


def test_code_that_has_moved_can_be_named_and_an_ended_run_needs_none(sg):
    suspend(sg)
    (sg.folder / "held.py").rename(sg.folder / "moved.py")
    sg.write("go", "")
    assert "held.py" in sg("resume", "my run", code=2).stderr
    assert sg("resume", "my run", "moved.py").stdout == "7\n"
    assert sg("resume", "my run").stdout == "7\n"


def test_a_missing_agent_is_named_and_the_run_stays_resumable(sg):
    suspend(sg)
    assert "step" in sg("resume", "my run", "gated.py:g", code=8).stderr
    assert sg.json("show", "my run")["suspended"]


def test_a_terminal_shows_an_open_gate_and_its_ctrl_c_suspends(sg):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "200", "LINES": "30"}

    def take_terminal():
        os.login_tty(os.dup(theirs))

    process = sg.start("run", "gated.py", "[red]\x1b]0;x\x07", "--id", "r", env=env, preexec_fn=take_terminal)
    screen = b""

    def read_until(text):
        nonlocal screen
        while text not in screen:
            screen += os.read(ours, 65536)

    read_until(b"streamgraph control r approve review@")
    os.write(ours, b"\x03")
    read_until(b"streamgraph resume r")
    assert process.wait() == 130
    os.close(ours)
    os.close(theirs)
    assert b"Ship it?" in screen
    assert rb"[red]\u001b]0;x\u0007" in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")  # The cursor is back.


def test_a_thread_that_never_returns_does_not_keep_the_process(sg):
    sg.write(
        "stuck.py",
        """
        import pathlib, time
        import streamgraph as sg

        def stuck():
            pathlib.Path("begun").touch()
            time.sleep(3600)

        g = sg.Graph("stuck")
        g.task("stuck", stuck)
        """,
    )
    process = sg.start("run", "stuck.py", "--grace", "0")
    sg.wait_for("begun")
    process.send_signal(signal.SIGINT)
    assert "Suspended" in sg.finish(process, 130).stderr
