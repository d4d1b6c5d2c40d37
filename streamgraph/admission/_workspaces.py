"""No operator may write to a workspace while another could be using it.

Two operators are apart if one must have ended before the other starts, or if they lie on different branches of a route
that has one value. Sets of operators are the bits of an integer, so one pass settles every pair.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from streamgraph.admission._findings import Site
from streamgraph.admission._operator import Admitted, follows


class _Past(NamedTuple):
    operator: Admitted
    itself: int
    at_start: int  # The users of workspaces that have ended when it starts.
    at_end: int  # And when it has ended well.
    choices: frozenset[tuple[str, str]]  # The routes and branches without which it does not run.


def shares_workspace(operator: Admitted) -> bool:
    return operator.spec.workspace is not None and operator.spec.workspace.access != "private"


def check_workspaces(ordered: Sequence[Admitted], site_of: Callable[[str], Site]) -> None:
    readers = Counter(edge.source for each in ordered for edge in each.spec.inputs)
    pasts: dict[str, _Past] = {}
    users: list[tuple[str, frozenset[tuple[str, str]]]] = []
    accesses: Counter[tuple[str, bool, str]] = Counter()
    for operator in ordered:
        spec = operator.spec
        past = pasts[spec.name] = _past(operator, 1 << len(users) if shares_workspace(operator) else 0, pasts)
        if spec.workspace and past.itself:
            place = (spec.workspace.name, spec.finalizer)  # Finalizers run after all other work.
            rivals = accesses[*place, "write"] | (accesses[*place, "read"] if spec.workspace.access == "write" else 0)
            rivals &= ~past.at_start
            while rivals:
                index = rivals.bit_length() - 1
                rival, choices = users[index]
                if len(dict(choices | past.choices)) == len(choices | past.choices):  # No route parts them.
                    message = f"it could run while {rival!r} does, and one of them writes to {spec.workspace.name!r}"
                    fix = "Make one wait for the other's whole result, or give one `private` access."
                    site_of(spec.name).reject("workspace_conflict", message, fix, "workspace")
                    break
                rivals ^= 1 << index
            accesses[*place, spec.workspace.access] |= past.itself
            users.append((spec.name, past.choices))
        for edge in spec.inputs:
            readers[edge.source] -= 1
            if not readers[edge.source]:
                pasts.pop(edge.source, None)  # Or a long chain would take quadratic room.


def _past(operator: Admitted, itself: int, pasts: dict[str, _Past]) -> _Past:
    at_start = at_end = 0
    choices: frozenset[tuple[str, str]] = frozenset()
    # A join may fire on any one of its inputs, so it vouches only for what all of them do.
    needs_all = operator.kind.strict or (operator.kind.waits_for_all and not operator.shape.many)
    promises = []
    for edge, delivered in zip(operator.spec.inputs, operator.inputs, strict=True):
        if (source := pasts.get(edge.source)) is None:
            promises.append(0)
            continue
        streams = source.operator.shape.many or edge.take == "messages"
        # What failed or was blocked need not have waited for its own sources.
        ended = source.itself if edge.take == "failure" else source.at_end
        if streams and (operator.shape.many or not needs_all):
            promises.append(0 if edge.take == "failure" else source.at_start)
        else:
            promises.append(ended)
        at_end |= ended if needs_all else 0
        if follows(operator.kind, operator.shape, edge, delivered):
            choices |= source.choices
            if edge.branch and not streams:
                choices |= {(edge.source, edge.branch)}
    for index, promise in enumerate(promises):
        at_start = at_start | promise if needs_all or not index else at_start & promise
    return _Past(operator, itself, at_start, at_start | at_end | itself, choices)
