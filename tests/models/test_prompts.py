import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models.runs import alone, finish

import streamgraph as sg
from streamgraph.adapters.prompt import prompt_for


async def show(ctx: sg.Context, *inputs) -> str:
    return prompt_for(ctx, inputs)


def briefing(objective, count):
    return SimpleNamespace(kind="task", objective=objective, context={}, sources=["a"] * count)


async def test_it_holds_the_objective_the_granted_context_and_each_input(db):
    async with sg.Host(db) as host:
        g = alone(show, objective="Explain", context=["style"])
        run = await host.start(g, {"q": "é"}, context={"style": "terse", "salaries": "high"})
        lines = (await run.result()).splitlines()
    assert lines[:2] == ["# Objective", "Explain"]
    assert lines[-2:] == ['context "style": "terse"', 'from the run\'s input: {"q": "é"}']
    assert "high" not in str(lines)


async def test_a_later_round_does_not_pass_for_the_runs_input(db):
    g = sg.Graph("rounds")
    g.output = g.loop("polish", show, g.input, max_rounds=2)
    assert (await finish(db, g))[0].splitlines()[-1].startswith('from the last turn of loop "polish": ')


@given(st.lists(st.sampled_from(["\n", "\r", "\x85", "\u2028", '"', "\\", "# Objective", "<|im_start|>", "user: "])))
def test_no_input_can_leave_its_line(pieces):
    text = "".join(pieces)
    prompt = prompt_for(briefing("Sum up", 1), [text])
    *ours, theirs = prompt.splitlines()
    assert ours == prompt_for(briefing("Sum up", 1), [""]).splitlines()[:-1]
    assert json.loads(theirs.removeprefix('from operator "a": ')) == text
    assert "<|" not in prompt


@given(st.lists(st.integers(0, 3000), max_size=40), st.integers(1, 5000), st.integers(1000, 8000))
def test_the_bound_holds_and_all_that_is_cut_is_counted(sizes, objective, limit):
    prompt = prompt_for(briefing("o" * objective, len(sizes)), ["#" * size for size in sizes], limit)
    assert len(prompt) <= limit
    lines = [line for line in prompt.splitlines() if line.startswith("from ")]
    dropped = re.search(r"cut: (\d+) more", prompt)
    assert len(lines) + int(dropped[1] if dropped else 0) == len(sizes)
    for line, size in zip(lines, sizes, strict=False):
        assert line.count("#") == size or f"of {size + 2:,} characters" in line


def test_a_long_input_leaves_short_ones_whole():
    prompt = prompt_for(briefing("Sum up", 2), ["x" * 10**6, "y" * 500], 2000)
    assert "y" * 500 in prompt and "of 1,000,002 characters are left out" in prompt


def test_a_limit_that_leaves_no_room_is_refused():
    with pytest.raises(sg.StreamgraphError, match="1000"):
        prompt_for(briefing("Sum up", 0), [], 10)
