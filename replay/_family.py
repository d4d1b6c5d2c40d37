"""A run and all its forks, and what they have done to the world that a new fork must not repeat unasked."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest

from streamgraph.kernel import Kernel
from streamgraph.log import RunInfo, Store
from streamgraph.projections import read_records
from streamgraph.replay._rebuild import started_with
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.errors import RunNotFound

ROOT = "fork_of"  # The label by which forks find each other: the id of the run that they all come from.

Effect = tuple[str, str | None, str]  # An operator, an item's key or None for any, and what was done.


def labels_of_fork(parent: RunInfo) -> dict[str, str]:
    return {ROOT: parent.id} | parent.labels


def done_elsewhere(
    store: Store, parent: RunInfo, fork: Kernel, altered: bool
) -> list[tuple[str, str | None, tuple[str, ...]]]:
    """The effects of a fork's relatives that are not in its own history.

    Idempotent work is safe to repeat with the same inputs. With other inputs it is not, and any item of an `altered`
    fork's may be one that a relative had under another key.
    """
    risky = {"external", "idempotent"} if altered else {"external"}
    effects = [(name, key, label) for (name, key), labels in fork.parents_effects.items() for label in labels]
    effects += _known_to(store, parent.id, fork.position)
    external = [node for node in fork.nodes.values() if "external" in node.admitted.effects]
    for run in [parent, *_relatives(store, parent, fork.start.nonce)]:
        shared = fork.position if run is parent else _in_common(store, run.id, parent.id, fork.position)
        effects += _effects_after(store, run.id, shared, risky, fork)
        if run.coordinator:  # It goes on, so it will do the rest itself.
            ahead = [node.name for node in external if run.status == "running" or node.spec.finalizer]
            effects += [(name, None, f"whatever the live run {run.id} goes on to do") for name in ahead]
    found: dict[tuple[str, str | None], dict[str, None]] = {}
    for name, key, label in effects:
        found.setdefault((name, None if altered else key), {})[label] = None
    return [(name, key, tuple(labels)[:20]) for (name, key), labels in found.items()]


def _relatives(store: Store, parent: RunInfo, nonce: str) -> list[RunInfo]:
    root = labels_of_fork(parent)[ROOT]
    runs = store.runs(labels={ROOT: root}, archived=None)
    with suppress(RunNotFound):
        runs.append(store.info(root))
    others = [run for run in runs if run.id != parent.id and not run.imported]
    # An id can be used again once its run is deleted. One that was exported without payloads has no first fact.
    return [run for run in others if next(store.frames(run.id)).inputs and started_with(store, run.id).nonce == nonce]


def _in_common(store: Store, run: str, parent: str, most: int) -> int:
    pairs = islice(zip_longest(read_records(store, run, 0), read_records(store, parent, 0)), most)
    return next((count for count, (theirs, ours) in enumerate(pairs) if theirs != ours), most)


def _effects_after(store: Store, run: str, position: int, risky: set[str], fork: Kernel) -> Iterator[Effect]:
    """A key names the same item in both runs only if its work was declared before they parted, and not again since."""
    restarted = set()
    for record in read_records(store, run, position):
        name, key, data = record.operator or "", record.key or "", record.data or {}
        if record.type == "GenerationStarted":
            restarted.add(name)
        elif record.type == "EffectCommitted" or (record.type == "OperatorStarted" and data.get("effect") in risky):
            work = fork.nodes[name].works.get(key) if name in fork.nodes else None
            same = work and max(work.causes) <= position and name not in restarted
            yield name, key if same else None, data.get("label", name)


def _known_to(store: Store, run: str, position: int) -> Iterator[Effect]:
    """What a fork was told of its relatives, which may have been deleted since."""
    for frame in store.frames(run, position - 1):
        for _, fact in facts.decode_inputs(frame.inputs).facts:
            for name, key, labels in fact.effects if isinstance(fact, facts.Forked) else ():
                yield from ((name, key, label) for label in labels)
