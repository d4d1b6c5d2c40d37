"""Recorded scientific workflows, as tasks that sleep, scaled so that the critical path takes 4 s.

Set WFFORMAT_DIR to a folder with WfFormat 1.5 files anywhere below it. Public ones are in the WfCommons project's
https://github.com/wfcommons/WfInstances, such as `pegasus/montage/montage-chameleon-2mass-005d-001.json`.
"""

import asyncio
import os
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

import streamgraph as sg
from benchmarks import Case, Figure, Skipped, Trial, expect, graphs


class Task(NamedTuple):
    parents: list[str]
    seconds: float


def read(path: Path) -> dict[str, Task]:
    """A workflow's tasks by id (names repeat), with parents before their children."""
    try:
        workflow = msgspec.json.decode(path.read_bytes())["workflow"]
        parents = {task["id"]: task["parents"] for task in workflow["specification"]["tasks"]}
        seconds = {task["id"]: float(task["runtimeInSeconds"]) for task in workflow["execution"]["tasks"]}
        return {id: Task(parents[id], seconds[id]) for id in TopologicalSorter(parents).static_order()}
    except KeyError as error:
        raise ValueError(f"{path} is not a whole WfFormat 1.5 workflow: {error} is missing") from None
    except (msgspec.DecodeError, CycleError, TypeError) as error:
        raise ValueError(f"{path} is not a WfFormat 1.5 workflow: {error}") from None


def critical_path(tasks: dict[str, Task]) -> float:
    ends: dict[str, float] = {}
    for id, task in tasks.items():
        ends[id] = task.seconds + max((ends[parent] for parent in task.parents), default=0)
    return max(ends.values(), default=0)


async def workflow(trial: Trial, path: str, seconds: float) -> None:
    tasks = read(Path(path))
    scale = seconds / critical_path(tasks)
    done: set[str] = set()

    async def sleep(ctx: sg.Context, *parents: str) -> str:
        task = tasks[ctx.operator]
        expect(list(parents), task.parents)
        await asyncio.sleep(task.seconds * scale)
        done.add(ctx.operator)
        return ctx.operator

    g: sg.Graph[Any] = sg.Graph("workflow")
    streams: dict[str, sg.Stream[str]] = {}
    for id, task in tasks.items():
        streams[id] = g.task(id, sleep, *(streams[parent] for parent in task.parents))
    await graphs.timed_result(trial, g, None, len(tasks), limits={"concurrency": len(tasks)})
    expect(done, set(tasks))
    trial.readings["critical_path_s"] = seconds


async def no_files(trial: Trial) -> None:
    raise Skipped("set WFFORMAT_DIR to a folder of files from https://github.com/wfcommons/WfInstances")


def _figures(folder: str | None) -> list[Figure]:
    paths = sorted(Path(folder).resolve().rglob("*.json")) if folder else []
    cases = {path.stem: Case.of(workflow, path=str(path), seconds=4) for path in paths}
    return [
        Figure(f"{name}, over its path", case["wall_s"], over=case["critical_path_s"], at_most=1.05)
        for name, case in (cases or {"a workflow": Case.of(no_files)}).items()
    ]


BENCHMARKS = {"wfformat": _figures(os.environ.get("WFFORMAT_DIR"))}
