"""The debugger: how well `whatif` predicts, how fast a run replays, and how fast commands answer on a long run.

The predictions are for the workflows in WFFORMAT_DIR, as described in `workloads/wfformat.py`.
"""

import asyncio
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import streamgraph as sg
from benchmarks import Case, Figure, Skipped, Trial, expect, graphs, jobs
from benchmarks.workloads import wfformat

PERMITS = (2, 8, 32)
STEPS = 1000
RECORDS = 100_000


async def prediction(trial: Trial, path: str, seconds: float) -> None:
    """Record a workflow under the default 64 permits, then predict and really run it with fewer.

    It is scaled so that the fastest of those runs takes at least `seconds`.
    """
    tasks = wfformat.read(Path(path))
    work = sum(task.seconds for task in tasks.values())
    scale = seconds / max(wfformat.critical_path(tasks), work / max(PERMITS))

    async def sleep(ctx: sg.Context, *parents: None) -> None:
        await asyncio.sleep(tasks[ctx.operator].seconds * scale)

    g: sg.Graph[Any] = sg.Graph("workflow")
    streams: dict[str, sg.Stream[None]] = {}
    for id, task in tasks.items():
        streams[id] = g.task(id, sleep, *(streams[parent] for parent in task.parents))
    for permits in (64, *PERMITS):
        async with sg.Host(trial.db, limits={"concurrency": permits}) as host:
            await graphs.result_of(host, g, None, id=str(permits))
    with sg.open(trial.db) as store:
        for permits in PERMITS:
            predicted = store["64"].whatif({"concurrency": permits}).predicted.seconds
            real = store[str(permits)].timeline().seconds or 0.0
            trial.readings[f"error_{permits}_percent"] = abs(predicted / real - 1) * 100


def _counting(n: int) -> sg.Graph[Any]:
    g: sg.Graph[Any] = sg.Graph("count")
    g.output = g.loop("count", graphs.increment, g.input, until=sg.field() >= n, max_rounds=n)
    return g


async def record(trial: Trial, shape: str, n: int) -> None:
    async with sg.Host(trial.db) as host:
        expect(await graphs.result_of(host, graphs.line(n) if shape == "chain" else _counting(n), 0, id="r"), n)


async def replay(trial: Trial, shape: str, n: int) -> None:
    """Recorded in another process, so that no admitted plan is cached here. A short run warms the code up."""
    async with sg.Host(trial.folder / "warm.db") as host:
        await graphs.result_of(host, _counting(2), 0, id="r")
    with sg.open(trial.folder / "warm.db") as store:
        store["r"].replay()
    await trial.in_another_process(Case.of(record, shape=shape, n=n))
    with sg.open(trial.db) as store, trial.timed(n):
        records = store["r"].replay()
    expect(records > 2 * n, True)


async def dbos_recovery(trial: Trial, n: int) -> None:
    """The workflow's function runs again over its recorded steps, as it does after a crash, and calls none of them."""
    if not find_spec("dbos"):
        raise Skipped("dbos is not installed: pip install -r benchmarks/requirements.txt")
    from dbos import DBOS

    from benchmarks.peers import dbos

    with dbos._launched(trial):
        await DBOS.register_queue_async("prompt", polling_interval_sec=0.01)
        first = await DBOS.start_workflow_async(dbos._count_to, n)
        expect(await first.get_result(), n)
        await asyncio.sleep(1.5)  # It looks for new queues once a second.
        with trial.timed(n):
            again = await DBOS.rewind_workflow_async(first.workflow_id, start_step=n + 1, queue_name="prompt")
            expect(await again.get_result(polling_interval_sec=0.01), n)


async def commands(trial: Trial, records: int) -> None:
    """Whole commands, each in a new interpreter."""
    items = records // 2
    async with sg.Host(trial.db) as host:
        expect(await graphs.result_of(host, graphs.scatter(graphs.echo), items, id="r"), jobs.total(items))
    late = str(records - 100)
    for name, words in {
        "warm": ["show", "r", "--json"],
        "show": ["show", "r"],
        "why": ["why", "r"],
        "why_item": ["why", "r", "stage0", "--item", str(items - 1)],
        "jump": ["show", "r", "--at", late],
        "why_at": ["why", "r", "join", "--at", late],
    }.items():
        with trial.timed():
            command = [sys.executable, "-m", "streamgraph", *words, "--db", str(trial.db)]
            printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        expect(json.loads(printed)["position"] >= records if name == "warm" else "stage0" in printed, True)
        trial.readings[f"{name}_s"] = trial.readings["wall_s"]


def _predictions(folder: str | None) -> list[Figure]:
    paths = sorted(Path(folder).resolve().rglob("*.json")) if folder else []
    cases = {path.stem: Case.of(prediction, path=str(path), seconds=2) for path in paths}
    return [
        Figure(f"{name}, error under {permits} permits", case[f"error_{permits}_percent"], at_most=5)
        for name, case in (cases or {"a workflow": Case.of(wfformat.no_files)}).items()
        for permits in PERMITS
    ]


_DBOS = Case.of(dbos_recovery, n=STEPS)["wall_s"]
_REPLAYS = {shape: Case.of(replay, shape=shape, n=STEPS)["wall_s"] for shape in ("loop", "chain")}
_COMMANDS = Case.of(commands, records=RECORDS)

BENCHMARKS = {
    "whatif": _predictions(os.environ.get("WFFORMAT_DIR")),
    "replay": [
        Figure(f"dbos recovers {STEPS:,} steps", _DBOS),
        *(Figure(f"replay a {shape} of {STEPS:,} steps", wall) for shape, wall in _REPLAYS.items()),
        *(Figure(f"dbos over the {shape}", _DBOS, over=wall, at_least=10) for shape, wall in _REPLAYS.items()),
    ],
    "reading": [
        Figure(f"{label}, {RECORDS:,} records", _COMMANDS[f"{name}_s"], at_most=1)
        for name, label in {
            "show": "show",
            "why": "why, the run",
            "why_item": "why, an item",
            "jump": "show --at",
            "why_at": "why --at",
        }.items()
    ],
}
