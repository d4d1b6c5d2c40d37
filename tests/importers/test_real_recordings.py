"""Real recordings against counts that were computed apart from the importers, where that folder exists."""

import json
from pathlib import Path

import pytest
from importers.recordings import Imported
from msgspec.structs import replace

import streamgraph as sg
from streamgraph.projections.otel import export_spans

FOLDER = Path(__file__).parents[3] / "shared/recordings"
CASES = json.loads((FOLDER / "expected.json").read_text())["cases"] if FOLDER.exists() else {}


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("wfformat")])
def test_the_counts_match(name, tmp_path):
    case, db = CASES[name], tmp_path / "runs.db"
    run = Imported(FOLDER / name, db)
    assert (run.report.format, run.report.broken, run.totals.operators) == (case["format"], {}, case["agents"])
    for figure in ("tool_calls", "failed_tool_calls", "input_tokens", "output_tokens"):
        assert getattr(run.totals, figure) == case[figure], figure
    if cached := case.get("cache_read_input_tokens", case.get("cached_input_tokens")):
        assert run.totals.cached_input_tokens == cached
    parents = {name: each.inputs[0]["from"] for name, each in run.operators.items() if each.inputs}
    assert parents == {edge["child"]: edge["parent"] for edge in case["edges"]}
    for edge in case["edges"]:
        if call := edge.get("tool_use_id", edge.get("call_id")):
            started = run.one("OperatorStarted", edge["child"])
            assert run.led_to(run.one("ToolCalled", edge["parent"], call=call), started)
    for agent, counts in case.get("per_agent", {}).items():
        for figure in ("tool_calls", "input_tokens", "output_tokens"):
            assert getattr(run.operators[agent].usage, figure) == counts[figure]
    assert Imported(FOLDER / name / case.get("entry", ""), db).records == run.records
    with sg.open(db) as store:
        export_spans(store["r"], tmp_path / "trace.jsonl")
    back = Imported(tmp_path / "trace.jsonl", tmp_path / "back.db").totals
    assert replace(back, usd=run.totals.usd) == run.totals and back.usd == pytest.approx(run.totals.usd)
