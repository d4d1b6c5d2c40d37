"""Audit a folder of Python source: list its files, analyse each one, join the outcomes, write a report.

streamgraph run audit.py            # some of the standard library
streamgraph run audit.py FOLDER
"""

import ast
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import streamgraph as sg

BRANCHES = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.BoolOp, ast.match_case)


@dataclass
class Function:
    name: str
    place: str
    lines: int
    branches: int
    needs_docstring: bool


@dataclass
class Findings:
    functions: list[Function]
    bare_excepts: list[str]


def list_files(folder: str | None) -> list[Path]:
    root = Path(folder or Path(sysconfig.get_path("stdlib"), "asyncio")).resolve()
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is not a folder")
    files = sorted(file.relative_to(root) for file in root.rglob("*.py"))
    return [root / file for file in files if not any(part.startswith(".") for part in file.parts)]  # Skips .venv.


def analyse(file: Path) -> Findings:
    tree = ast.parse(file.read_bytes(), file)  # Given bytes, Python honours the file's declared encoding.
    findings = Findings([], [])
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                function = Function(
                    name=node.name,
                    place=f"{file}:{node.lineno}",
                    lines=(node.end_lineno or node.lineno) - node.lineno + 1,
                    branches=sum(isinstance(inner, BRANCHES) for inner in ast.walk(node)),
                    needs_docstring=not node.name.startswith("_") and not ast.get_docstring(node),
                )
                findings.functions.append(function)
            case ast.ExceptHandler(type=None):
                findings.bare_excepts.append(f"{file}:{node.lineno}")
    return findings


def write_report(files: list[Path], outcomes: list[sg.Outcome[Findings]]) -> str:
    analysed = [outcome.value for outcome in outcomes if outcome.value]
    failures = [f"{file}: {outcome.error}" for file, outcome in zip(files, outcomes, strict=True) if outcome.error]
    functions = [function for findings in analysed for function in findings.functions]
    tangled = sorted(functions, key=lambda function: -function.branches)
    longest = sorted(functions, key=lambda function: -function.lines)
    return "\n".join(
        [
            f"Files analysed: {len(analysed)}, failed: {len(failures)}. Functions: {len(functions)}.",
            *section("Most branches", [f"{f.branches:4}  {f.name}  {f.place}" for f in tangled[:5]]),
            *section("Most lines", [f"{f.lines:4}  {f.name}  {f.place}" for f in longest[:5]]),
            *section("Bare excepts", [place for findings in analysed for place in findings.bare_excepts]),
            *section("Public, with no docstring", [f"{f.name}  {f.place}" for f in longest if f.needs_docstring]),
            *section("Could not be analysed", failures),
        ]
    )


def section(title: str, entries: list[str], most: int = 5) -> list[str]:
    shown = entries if len(entries) <= most else [*entries[:most], f"and {len(entries) - most} more"]
    return ["", title, *(f"  {entry}" for entry in shown)] if entries else []


graph = sg.Graph("audit")
files = graph.task("files", list_files, graph.input)
findings = graph.map("analyse", analyse, files.items)
outcomes = graph.all_settled("outcomes", findings)  # A file that fails is counted, and the others go on.
graph.output = graph.task("report", write_report, files, outcomes)
