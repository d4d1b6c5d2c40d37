"""The names that programs are written against."""

import importlib
import inspect
import pkgutil
import subprocess
import sys
import typing

import pytest

import streamgraph as sg
from streamgraph.vocabulary.records import RecordType

PACKAGES = ["streamgraph"] + [
    each.name
    for each in pkgutil.iter_modules(sg.__path__, "streamgraph.")
    if each.ispkg and each.name not in ("streamgraph.vocabulary", "streamgraph.adapters")  # Their modules are public.
]

PROMISED = {
    "Graph Host Run Context BlockingContext Outcome open agent Retry RetryAfter NotPerformed Fenced": sg,
    "StreamgraphError PlanRejected RunConflict RunFailed RunSuspended RunNotFound BadValue StoreError": sg,
    "task map all_settled quorum accumulate route loop verify gate": sg.Graph,
    "start resume get runs": sg.Host,
    "result outcomes snapshot records control": sg.Run,
    "emit flush progress usage heartbeat commit_effect": sg.Context,
    "run_id operator key attempt idempotency_key emitted deps": sg.Context,
    "position type operator payload status usage": sg.RecordView,
    "status value error": sg.Outcome,
    "status operators gates": sg.Snapshot,
    "applied reason": sg.Receipt,
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("name", PACKAGES)
def test_each_package_has_all_that_it_exports(name):
    package = importlib.import_module(name)
    assert len(set(package.__all__)) == len(package.__all__)
    assert [each for each in package.__all__ if not hasattr(package, each)] == []


def test_type_checkers_see_the_names_that_exist_at_run_time():
    declared = {}
    exec(inspect.getsource(sg).replace("if TYPE_CHECKING:", "if True:"), declared)
    typed = {
        name for name, value in declared.items() if str(getattr(value, "__module__", "")).startswith("streamgraph.")
    }
    assert typed <= set(sg.__all__)
    assert [name for name in sg.__all__ if declared.get(name) is not getattr(sg, name)] == []
    assert public(sg) == set(sg.__all__)
    assert not hasattr(sg, "Kernel")


@pytest.mark.parametrize("names", PROMISED)
def test_promised_names_exist(names):
    assert set(names.split()) <= public(PROMISED[names])


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        (sg.Host.__init__, "db", "limits agents graphs deps"),
        (sg.Host.start, "plan input", "id budget owner labels"),
        (sg.Host.runs, "", "status owner labels"),
        (sg.Run.outcomes, "operator after", ""),
        (sg.Run.records, "after", ""),
        (sg.Run.control, "control", "key actor"),
        (sg.Context.emit, "value key", ""),
    ],
    ids=lambda it: getattr(it, "__qualname__", ""),
)
def test_promised_parameters_exist_and_every_keyword_is_optional(function, positional, keywords):
    _, *parameters = inspect.signature(function).parameters.values()
    assert [each.name for each in parameters if each.kind != each.KEYWORD_ONLY] == positional.split()
    optional = {each.name for each in parameters if each.default is not each.empty}
    assert set(keywords.split()) <= optional


def test_promised_record_types_exist():
    promised = """OperatorStarted MessageProduced ProgressUpdated OperatorBlocked OperatorCompleted OperatorFailed
        OperatorCancelled ResourceWaiting BackpressureApplied GraphQuiescent"""
    assert set(promised.split()) <= set(typing.get_args(RecordType))


def test_the_blocking_context_offers_all_that_the_other_does():
    assert public(sg.BlockingContext) == public(sg.Context)


def test_importing_the_package_loads_no_dependency():
    code = "import sys, streamgraph; print(*sorted({'asyncio', 'msgspec', 'pydantic', 'rich'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True).strip() == ""
