"""A failed run names each distinct cause once."""

PANEL = """
import streamgraph as sg

def judge(name):
    async def vote(document: str) -> str:
        if document.startswith("bad"):
            raise ValueError({message})
        return "keep"
    return vote

def optional():
    raise ValueError("absorbed")

g = sg.Graph("panel")
votes = [g.map(name, judge(name), g.input.items, {options}) for name in "abc"]
extra = g.all_settled("extra", g.task("optional", optional))
g.output = g.task("report", lambda *all: all, g.quorum("agreed", *votes, k=2, per_key=True), extra)
"""


def errors(text):
    return [line for line in text.splitlines() if line.startswith(("Error:", "and "))]


def test_a_cause_that_many_share_is_said_once(sg):
    sg.write("panel.py", PANEL.format(message="f'cannot read {document}'", options=""))
    told = sg("run", "panel.py", '["bad1", "good", "bad2"]', "--id", "r", code=1).stderr
    for text in (told, sg("show", "r").stdout):
        assert errors(text) == [
            "Error: a[0], b[0], c[0]: ValueError: cannot read bad1",
            "Error: a[2], b[2], c[2]: ValueError: cannot read bad2",
        ]
        assert text.count("cannot read") == 2
    assert "b[0]: as #" in sg("why", "r").stdout


def test_every_failure_that_put_a_quorum_out_of_reach_is_a_cause(sg):
    sg.write("panel.py", PANEL.format(message="f'{name} is down'", options='on_failure="partial"'))
    told = "\n".join(errors(sg("run", "panel.py", '["bad", "good"]', code=1).stderr))
    assert "a is down" in told and "b is down" in told and "absorbed" not in told


def test_many_causes_are_counted(sg):
    sg.write("panel.py", PANEL.format(message="document + 'x' * 5000", options=""))
    told = errors(sg("run", "panel.py", str([f"bad{n}" for n in range(8)]).replace("'", '"'), code=1).stderr)
    assert (len(told), told[-1]) == (6, "and 3 more causes") and max(map(len, told)) < 400
