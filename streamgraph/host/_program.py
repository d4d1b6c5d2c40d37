"""A plan that is ready to run: admitted and encoded once, however many runs it then has."""

import inspect
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from msgspec.structs import replace
from pydantic import ValidationError

from streamgraph.admission import admit, violations_of
from streamgraph.builder import Graph, plan_from
from streamgraph.host._catalog import Annotations, Catalog, grants_for
from streamgraph.host._engine import Engine
from streamgraph.log import RunInfo, Store
from streamgraph.replay import started_with
from streamgraph.values import Fetch, Ref, decoder, encode, fingerprint, plain, stow, validator
from streamgraph.vocabulary.errors import BadValue, PlanRejected, RunConflict, RunImported, Violation
from streamgraph.vocabulary.facts import Started
from streamgraph.vocabulary.grants import Grants
from streamgraph.vocabulary.plans import UNNAMED, Budget, Plan
from streamgraph.workspaces import merge_patches

Source = Graph[Any] | Plan | Mapping[str, Any] | os.PathLike[str] | str

MAX_PROGRAMS = 32
LARGE_PLAN = 2000  # Operators, from which admission leaves the event loop.


def plan_of(source: Source) -> Plan:
    return source.plan() if isinstance(source, Graph) else plan_from(source)


class Programs:
    """The code that a host has, and the plans that it has lately admitted."""

    def __init__(self, catalog: Catalog, graphs: Iterable[Source]) -> None:
        self._catalog = catalog
        self._recent: OrderedDict[tuple[object, ...], Program] = OrderedDict()
        self.graphs: dict[str, Catalog] = {}
        for graph in graphs:  # Old and new versions may share a name. Their agents are pooled, and the later wins.
            if (name := plan_of(graph).name) == UNNAMED:
                raise BadValue("give each of a host's `graphs` a name, since that is how it knows their runs")
            known = self.graphs.get(name, catalog)
            self.graphs[name] = known.with_graph(graph) if isinstance(graph, Graph) else known

    def catalog_for(self, name: str, source: Source | None = None) -> Catalog:
        """For a run of the graph with this name, or with code that the caller gives."""
        return self._catalog.with_graph(source) if isinstance(source, Graph) else self.graphs.get(name, self._catalog)

    async def prepared(
        self, engine: Engine, source: Source, budget: object, context: tuple[str, ...], author: Literal["user", "model"]
    ) -> "Program":
        plan = await engine.threads.call(plan_of, source) if isinstance(source, str | os.PathLike) else plan_of(source)
        try:
            terms = None if budget is None else Budget.model_validate(budget).as_data()
        except ValidationError as error:
            raise PlanRejected([replace(each, path=f"budget.{each.path}") for each in violations_of(error)]) from None
        identity = id(plan) if isinstance(source, Graph | Plan) else plan.model_dump_json()
        key = (identity, isinstance(source, Graph), repr(terms), context, author)

        def prepare() -> Program:
            catalog = self._catalog.with_graph(source) if isinstance(source, Graph) else self._catalog
            grants = grants_for(catalog.agents, engine.scheduler.limits, engine.workspaces)
            return Program(plan, catalog, replace(grants, context=context, budget=terms, author=author))

        if key not in self._recent:
            self._recent[key] = prepare() if len(plan.operators) < LARGE_PLAN else await engine.threads.call(prepare)
            if len(self._recent) > MAX_PROGRAMS:
                self._recent.popitem(last=False)
        return self._recent[key]

    def forget(self) -> None:
        self._recent.clear()


class Program:
    def __init__(self, plan: Plan, catalog: Catalog, grants: Grants) -> None:
        self.plan = plan
        self.catalog = catalog
        self.topology = admit(plan, grants, catalog.kinds)
        for name in {name: None for spec in plan.operators for name in spec.agents}:
            catalog.agents[name].check_ready()
            call = catalog.agents[name].call
            _ = call.decoders, call.check_result  # An annotation that nothing can fit is refused now, not mid-run.
        if violations := [*_unfit_supervisor(plan, catalog), *_homeless_merges(plan, catalog)]:
            raise PlanRejected(violations)
        self.annotations = Annotations(catalog, plan.operators)
        self.blobs: dict[bytes, bytes] = {}
        self._plan = stow(encode(plan.as_data()), self.blobs)
        self._grants = stow(encode(grants), self.blobs)
        self._kinds = {spec.kind: catalog.kinds[spec.kind].version for spec in plan.operators}
        self._check_input = plan.input and validator(plan.input)

    def started(self, input: object, context: Mapping[str, object], nonce: str, blobs: dict[bytes, bytes]) -> Started:
        """The first fact of a run, whose payloads go into `blobs`."""
        blobs.update(self.blobs)
        try:
            value = stow(encode(input), blobs)
            if self._check_input:
                self._check_input(value, blobs.__getitem__)
        except BadValue as error:
            raise BadValue(f"the input of {self.plan.name!r}: {error}") from None
        return Started(self._plan, self._grants, value, stow(encode(dict(context)), blobs), nonce, self._kinds)


def _unfit_supervisor(plan: Plan, catalog: Catalog) -> Iterator[Violation]:
    """It would fail every turn, and the run would go on unsupervised."""
    if not (plan.supervisor and (name := plan.supervisor.agent)):
        return
    call, fix = catalog.agents[name].call, "Write it as `async def supervisor(turn)`."
    if call.wants_context:
        fault = "does an operator's work, with a context, and cannot take a turn"
        fix += " For a model, call it there with `turn.tools` as its tools, or use `sg.ask`."
    elif not (call.is_async or inspect.iscoroutinefunction(inspect.unwrap(call.function)) or "<lambda>" in name):
        fault = "is a plain function, which cannot await a turn's calls"
    elif not call.parameters or call.required > 1 or call.unfilled:
        fault = "cannot be called with a turn and nothing else"
        fix += " Bind other parameters with functools.partial."
    else:
        return
    yield Violation("unfit_supervisor", "supervisor.agent", f"agent {name!r} {fault}", fix)


def _homeless_merges(plan: Plan, catalog: Catalog) -> Iterator[Violation]:
    merges = {name for name, agent in catalog.agents.items() if agent.function is merge_patches.function}
    for index, spec in enumerate(plan.operators if merges else ()):
        if merges.intersection(spec.agents) and (not spec.workspace or spec.workspace.access == "read"):
            message, fix = f"operator {spec.name!r} has nowhere to merge", "Give it a workspace with `write` access."
            yield Violation("workspace_required", f"operators[{index}].workspace", message, fix)


def check_same_start(store: Store, info: RunInfo, new: Started, fetch: Fetch) -> Grants:
    """Refuse to reuse an id for another plan or input, though code may differ. Give what the first start granted."""
    run = info.id
    if (stored := store.info(run)).imported:
        raise RunImported(run)
    old = started_with(store, run)
    fix = f"Use another id, or resume {run!r} as it was started."

    def differ(theirs: Ref, ours: Ref) -> bool:
        return theirs != ours and fingerprint(theirs, store.blob) != fingerprint(ours, fetch)

    places = _differences(plain(old.plan, store.blob), plain(new.plan, fetch)) if differ(old.plan, new.plan) else {}
    if differ(old.input, new.input):
        places["input"] = "another input"
    if info.owner not in (None, stored.owner):  # One customer must never be handed another's run.
        places = {"owner": "another owner"}
    if places:
        messages = {path: f"run {run!r} exists, and was started with {what}" for path, what in places.items()}
        raise RunConflict([Violation("id_in_use", path, message, fix) for path, message in messages.items()])
    grants: Grants = decoder(Grants)(old.grants, store.blob)
    return grants


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    before, after = ({spec["name"]: spec for spec in plan.pop("operators")} for plan in (old, new))
    found = {field: f"another {field!r} in its plan" for field in old | new if old.get(field) != new.get(field)}
    for name in before | after:
        if name not in before or name not in after:
            found[f"operators.{name}"] = f"{'an' if name in before else 'no'} operator {name!r}"
        elif fields := [
            field for field in before[name] | after[name] if before[name].get(field) != after[name].get(field)
        ]:
            found[f"operators.{name}"] = f"other settings for operator {name!r} ({', '.join(fields)})"
    return found
