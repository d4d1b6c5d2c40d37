"""A plan that is ready to run: admitted and encoded once, however many runs it then has."""

from collections.abc import Mapping
from typing import Any

from streamgraph.admission import admit
from streamgraph.host._catalog import Annotations, Catalog
from streamgraph.log import RunInfo, Store
from streamgraph.replay import started_with
from streamgraph.values import Fetch, Ref, encode, fingerprint, plain, stow, validator
from streamgraph.vocabulary.errors import BadValue, RunConflict, RunImported, Violation
from streamgraph.vocabulary.facts import Started
from streamgraph.vocabulary.grants import Grants
from streamgraph.vocabulary.plans import Plan


class Program:
    def __init__(self, plan: Plan, catalog: Catalog, grants: Grants) -> None:
        self.plan = plan
        self.catalog = catalog
        self.topology = admit(plan, grants, catalog.kinds)
        for name in {name: None for spec in plan.operators for name in spec.agents}:
            catalog.agents[name].check_ready()
            call = catalog.agents[name].call
            _ = call.decoders, call.check_result  # An annotation that nothing can fit is refused now, not mid-run.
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


def check_same_start(store: Store, info: RunInfo, new: Started, fetch: Fetch) -> None:
    """Refuse to reuse an id for another plan or input. Code may differ."""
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
