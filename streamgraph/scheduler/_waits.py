"""Says why lanes wait: when the reason is news, and at a cost that depends only on how much news there is."""

from collections.abc import Iterator
from itertools import islice
from math import inf
from typing import Any, NamedTuple

import msgspec

from streamgraph.scheduler._lanes import Lane, Lanes, Share
from streamgraph.scheduler._queue import Queue
from streamgraph.scheduler._room import WaitingRoom

# Two limits that bind by turns within this many seconds are one wait, not a new one at each turn.
FLICKER = 5.0


class Wait(msgspec.Struct, frozen=True):
    """Why a lane waits (`permit`, `rate` or `cooldown`), for what, who holds that, and until when if known."""

    reason: str
    resource: str
    holders: tuple[str, ...] = ()
    until: float | None = None


class Cause(NamedTuple):
    """A wait whose holders have not been named yet."""

    reason: str
    resource: str
    holders: Lanes
    elsewhere: bool = False
    until: float = inf

    def describe(self, waiter: Lane[Any]) -> Wait:
        """A run's records must not tell one owner about another's work."""
        holders = list(islice(self.holders, 3))
        kin = [lane for lane in holders if lane.parties[:-1] == waiter.parties[:-1]]
        names = [f"{lane.parties[-1].name}/{lane.operator}" for lane in kin]
        if kin != holders:
            names.append("another owner's run")
        if self.elsewhere:
            names.append("another host")
        return Wait(self.reason, self.resource, tuple(names), None if self.until == inf else self.until)


class Excuse:
    """What was last said of a lane or a queue, and when each cause last applied."""

    __slots__ = ("said", "seen")

    def __init__(self) -> None:
        self.said = ("", "")
        self.seen: dict[tuple[str, str], float] = {}

    def is_news(self, cause: Cause, now: float) -> bool:
        subject = cause.reason, cause.resource
        flickers = min(self.seen.get(subject, -inf), self.seen.get(self.said, -inf)) > now - FLICKER
        self.seen[subject] = now
        lasts = now + FLICKER < cause.until < inf
        if subject == self.said or (flickers and not lasts):
            return False
        self.said = subject
        return True


def new_waits(room: WaitingRoom, full: Cause | None, now: float) -> Iterator[tuple[Lane[Any], Wait]]:
    """The lanes with a new reason to wait. `full` is the cause to give if the host has no room at all."""
    causes: dict[Queue | None, Cause | None] = {}
    for queue in room.queues.values():
        causes[queue] = cause = _of_queue(queue, full, now) if queue.members else None
        queue.excuse = queue.excuse or Excuse()
        if cause and queue.excuse.is_news(cause, now):
            room.unexplained.update(queue.lanes)
    lanes, room.unexplained = room.unexplained, {}
    for lane in lanes:
        if not lane.demand:
            lane.excuse = None
        elif cause := _of_lane(lane) or causes.get(lane.queue):
            lane.excuse = lane.excuse or Excuse()
            if lane.excuse.is_news(cause, now):
                yield lane, cause.describe(lane)


def shortage(share: Share) -> Cause:
    return Cause("permit", share.name, share.holders, share.usable < share.size)


def _of_queue(queue: Queue, full: Cause | None, now: float) -> Cause | None:
    if obstacle := queue.head().obstacle(now):
        reason, pool, until = obstacle
        if reason == "permit":
            return shortage(pool)
        return Cause(reason, pool.name, {}, reason == "rate" and not pool.baton.usable, until)
    return full or (shortage(queue.behind) if queue.behind else None)


def _of_lane(lane: Lane[Any]) -> Cause | None:
    if lane.queue:
        capped = next((party for party in lane.parties if party.running >= party.cap), None)
        return Cause("permit", capped.kind, capped.holders, not capped.cap) if capped else None
    if pool := lane.outgrown():
        return shortage(pool)
    if lane.running >= lane.limit:
        return Cause("permit", "operator", {lane: None})
    if lane.running and lane.probing:
        return Cause("rate", next(pool.name for pool in lane.pools if pool.rate.tpm < inf), {lane: None})
    return shortage(lane.workspace) if lane.workspace else None
