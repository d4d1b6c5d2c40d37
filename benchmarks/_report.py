"""Figures as rows of data and as lines of text, and the machine that they were taken on."""

import os
import platform
import sqlite3
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks._figures import Figure
from benchmarks._runner import Failed, Measurements
from benchmarks._trial import Skipped

PACKAGES = "streamgraph msgspec pydantic langgraph langgraph-checkpoint-sqlite pydantic-graph dbos temporalio"


def machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    installed = {each.name.replace("_", "-"): each.version for each in distributions()}
    return {
        "hardware": f"{cpu}, {os.cpu_count()} cores, {memory / 1e9:.0f} GB",
        "system": platform.platform(),
        "load at the start": f"{os.getloadavg()[0]:.2f}",
        "stores in": tempfile.gettempdir(),
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
        **{name: installed[name] for name in PACKAGES.split() if name in installed},
    }


def row_of(figure: Figure, measurements: Measurements) -> dict[str, Any]:
    row = {"label": figure.label, "unit": figure.unit, "at_least": figure.at_least, "at_most": figure.at_most}
    try:
        value = measurements.value(figure)
    except (Skipped, Failed) as trouble:
        return row | {"status": "skipped" if isinstance(trouble, Skipped) else "failed", "reason": str(trouble)}
    return row | {"value": value, "status": {True: "met", False: "missed", None: "measured"}[figure.met_by(value)]}


def line_of(row: dict[str, Any]) -> str:
    if "reason" in row:
        return f"  {row['label']:62} {row['status']}: {row['reason']}"
    value = f"{row['value']:,.0f}" if row["value"] >= 1000 else f"{row['value']:#.4g}"
    line = f"  {row['label']:62} {value:>9} {row['unit']:6}"
    for bound in ("at_least", "at_most"):
        if row[bound] is not None:
            target = f"{bound.replace('_', ' ')} {row[bound]:,g}"
            line += f"{target:16}{'met' if row['status'] == 'met' else 'MISSED'}"
    return line.rstrip()
