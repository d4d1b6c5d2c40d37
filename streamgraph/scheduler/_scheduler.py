"""Grants permits: all that an attempt needs, or nothing.

The caller says how many attempts wait in each lane, calls `grant` after any change and at `next_wake`, and releases
each permit when its work has really stopped. Time is an argument, in epoch seconds.

A grant goes through the queues in fair order. A queue that is blocked keeps the pool that blocks it from the queues
behind it, and leaves them its other pools. Only when it has been passed over too often does it keep every pool that
it has missed, so that a request for several pools finds them all free in the end.
"""

from collections.abc import Mapping
from math import inf
from typing import Any, TypeVar

from streamgraph.scheduler._lanes import Lane, Party, Pool, remembered
from streamgraph.scheduler._limits import Limits
from streamgraph.scheduler._queue import PATIENCE, Queue
from streamgraph.scheduler._stock import Stock
from streamgraph.scheduler._waits import Cause, Wait, new_waits, shortage
from streamgraph.vocabulary.errors import BadLimit

T = TypeVar("T")


class Scheduler:
    """The permits of one host."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.stock = Stock()
        self.stock.declare(limits)
        self._room = self.stock.room
        self._now = 0.0
        self._wake = inf
        self._explained = True

    def set_limits(self, changes: Mapping[str, object]) -> None:
        """Merge changes into the limits, or raise `BadLimit` and change nothing. Holders keep what they have."""
        self.limits = self.limits.merged(changes)
        self.stock.declare(self.limits)

    def lane(
        self,
        tag: T,
        *,
        run: str,
        owner: str | None,
        operator: str,
        needs: Mapping[str, float],
        priority: int = 0,
        limit: int | None = None,
        exclusive: str | None = None,
    ) -> Lane[T]:
        """Open an operator's lane. `limit` caps its running attempts; `exclusive` names a resource of capacity 1."""
        stock = self.stock
        pools = stock.find_pools(needs, operator) if needs else ()
        if run not in stock.runs:
            stock.runs[run] = Party("per_run", run, self.limits.per_run or inf)
        parties: tuple[Party, ...] = (stock.runs[run],)
        if owner is not None:
            if owner not in stock.owners:
                stock.owners[owner] = Party("per_owner", owner, stock.cap_of(owner))
            parties = (stock.owners[owner], *parties)
        for party in parties:
            party.lanes += 1
        lane = Lane(tag, operator, parties, priority, inf if limit is None else limit)
        stock.lanes[lane] = None
        if pools:
            lane.pools, lane.weights, lane.charges = pools, tuple(needs[pool.name] for pool in pools), []
        if exclusive is not None:
            lane.workspace = stock.find_workspace(exclusive)
            lane.workspace.lanes += 1
        return lane

    def demand(self, lane: Lane[Any], count: int, now: float, tokens: int = 0) -> None:
        """Set how many attempts wait, and the tokens that each is expected to use (0 if unknown)."""
        if count != lane.demand or tokens != lane.tokens:
            lane.demand, lane.tokens = count, tokens
            if lane.returning > count:
                lane.returning = count
            self._now = now
            self._touch(lane)

    def returning(self, lane: Lane[Any], count: int) -> None:
        """Set how many of the waiting attempts are lenders. They go first, hold their workspace and pay no rates."""
        if count != lane.returning:
            lane.returning = count
            self._touch(lane)

    def set_priority(self, lane: Lane[Any], priority: int) -> None:
        """Change a lane's place within its run: higher goes first."""
        lane.priority = priority
        self._touch(lane)

    def grant(self, now: float) -> list[tuple[Lane[Any], int]]:
        """Take permits for everything that can start now, and lower each lane's demand by its count."""
        stock, room = self.stock, self._room
        if not stock.stirred and now < self._wake:
            return []
        stock.stirred, self._now, self._wake = False, now, inf
        if len(room.changed) == 1 and not room.queues:
            # A lone lane whose whole demand fits, as each step of a chain does, has no turn to wait for.
            (lane,) = room.changed
            count = lane.demand
            plain = not (lane.pools or lane.workspace or lane.returning or lane.excuse)
            if plain and 0 < count <= self._headroom(lane) and count <= lane.limit - lane.running:
                room.changed.clear()
                lane.demand = 0
                stock.hold(lane, count)
                return [(lane, count)]
        self._explained = False
        room.file_changes()
        return list(self._grant_in_turn(now).items())

    def release(self, lane: Lane[Any], count: int = 1, *, keep_exclusive: bool = False) -> None:
        """Return the permits of work that has stopped, or that was abandoned or lends them and keeps its workspace."""
        if count and lane.parties:
            assert 0 < count <= lane.running, f"{lane.operator} releases {count} of {lane.running} permits"
            self.stock.hold(lane, -count)
            self.stock.stirred = True
            if lane.demand:
                self._touch(lane)
            if lane.workspace and not keep_exclusive:
                self.release_exclusive(lane)

    def release_exclusive(self, lane: Lane[Any]) -> None:
        """Return the workspace that `release` kept."""
        workspace = lane.workspace
        if workspace and lane in workspace.holders:
            workspace.holders.clear()
            workspace.held = lane.returning = 0
            self._touch(lane)
            self._room.call_next(workspace)

    def give_back(self, lane: Lane[Any], count: int) -> None:
        """Undo part of the latest grant, rates included. The demand is not restored."""
        self.stock.refund(lane, count)
        self.release(lane, count, keep_exclusive=lane.just_returned > 0)

    def settle(self, lane: Lane[Any], tokens: int, now: float, granted_at: float = -inf) -> None:
        """Replace one attempt's estimate with its real usage.

        `granted_at`, the `now` of its grant, tells which attempt. Without it the oldest is assumed, which counts
        tokens at the wrong time if attempts end out of order.
        """
        if not 0 <= tokens < inf:
            raise BadLimit(f"operator {lane.operator!r} reported {tokens!r} tokens. Report a count, zero or more.")
        estimate, charged_at = lane.take_charge(granted_at) or (0, now)
        lane.learned = remembered(lane.learned, tokens)
        for pool in lane.pools:
            if pool.rate.tpm < inf:
                pool.settle(tokens, estimate, charged_at, now)
        self._touch(lane)

    def cool(self, lane: Lane[Any], until: float) -> None:
        """Start nothing in the lane's pools before `until`, then reopen them gradually."""
        for pool in lane.pools:
            pool.cooldown.begin(until)
        self.stock.stirred = True

    def waits(self, now: float) -> list[tuple[Lane[Any], Wait]]:
        """After a grant: the lanes that still wait, for a reason that has not been reported."""
        if self._explained and not self._room.unexplained:
            return []
        self._explained = True
        store, full = self.stock.store, None
        if store.held >= self.limits.concurrency:
            full = Cause("permit", "concurrency", store.holders)
        elif store.held >= self.stock.seats:
            full = shortage(store)
        return list(new_waits(self._room, full, now))

    def next_wake(self) -> float | None:
        """When a grant could next succeed with no other event. It is in the past if a change awaits a grant."""
        if self.stock.stirred and (self._room.queues or self._room.changed):
            return self._now
        return None if self._wake == inf else self._wake

    def drop(self, lane: Lane[Any]) -> None:
        """Forget a lane and return all that it holds. Later calls about it do nothing."""
        if not lane.parties:
            return
        stock, room, workspace = self.stock, self._room, lane.workspace
        lane.demand = 0
        if lane.running:
            self.release(lane, lane.running)
        if lane.queue or workspace:
            self.release_exclusive(lane)
            room.file(lane)
            stock.stirred = True
        if workspace:
            workspace.lanes -= 1
            if not workspace.lanes:
                del stock.workspaces[workspace.name]
        room.changed.pop(lane, None)
        room.unexplained.pop(lane, None)
        del stock.lanes[lane]
        for party in lane.parties:
            party.lanes -= 1
            if not party.lanes:
                del (stock.runs if party.kind == "per_run" else stock.owners)[party.name]
        lane.parties = ()

    def check_invariants(self) -> None:
        """Recompute every cached count. It is slow, and meant for tests."""
        self.stock.check_invariants()

    def _touch(self, lane: Lane[Any]) -> None:
        if lane.parties:
            self._room.changed[lane] = None
            self.stock.stirred = True

    def _headroom(self, lane: Lane[Any]) -> float:
        room = self.stock.seats - self.stock.store.held
        for party in lane.parties:
            if party.cap - party.running < room:
                room = party.cap - party.running
        return room

    def _grant_in_turn(self, now: float) -> dict[Lane[Any], int]:
        stock = self.stock
        granted: dict[Lane[Any], int] = {}
        blocked: set[Queue] = set()
        kept: set[Pool] = set()
        levels: dict[Queue, float] = {}  # How many permits each party in a queue is known to be due.
        while stock.seats - stock.store.held >= 1:
            rivals = [queue for queue in self._room.queues.values() if queue.members and queue not in blocked]
            if not rivals:
                break
            queue = rivals[0] if len(rivals) == 1 else min(rivals, key=Queue.rank)
            lane = queue.head()
            if queue.pools and self._is_blocked(queue, lane, kept, now):
                blocked.add(queue)
                continue
            if lane not in granted:
                granted[lane] = lane.just_charged = lane.just_returned = 0
            count = 1 if lane.queued == 1 else self._batch(lane, queue, rivals, levels)
            for other in self._room.queues.values():
                if other in rivals or any(pool in other.missed for pool in queue.pools):
                    other.passed += 1
            queue.take_turn(lane)
            self._start(lane, count, now)
            granted[lane] += count
        return granted

    def _is_blocked(self, queue: Queue, lane: Lane[Any], kept: set[Pool], now: float) -> bool:
        if obstacle := lane.obstacle(now):
            reason, pool, until = obstacle
            queue.paced = reason != "permit"
            self._wake = min(self._wake, until)
            kept.add(pool)
            if reason == "cooldown" and now < pool.cooldown.until:
                return True  # it may be long, and no other pool should idle through it
        elif behind := next((pool for pool in queue.pools if pool in kept), None):
            pool = queue.behind = behind
        else:
            return False
        queue.missed[pool] = None
        if queue.passed >= PATIENCE:
            kept.update(queue.missed)
        return True

    def _batch(self, lane: Lane[Any], queue: Queue, rivals: list[Queue], levels: dict[Queue, float]) -> int:
        """All that fits for a lane with no rival; otherwise a part small enough that shares still come out even."""
        room = self._headroom(lane)
        for pool, weight in zip(lane.pools, lane.weights, strict=True):
            room = min(room, 1 if pool.paced else pool.room(weight))
        lanes = sum(len(rival.lanes) for rival in rivals)
        if lanes == 1:
            share = room
        elif any(line.overtaken >= line.patience for line in (queue, *lane.parties[-1].branches.values())):
            share = 1
        elif lane.parties[0].lanes > 1:
            share = room // (2 * lanes)
        else:  # It holds the fewest, so it is due an equal part of the room, and the others are due as much in all.
            levels[queue] = level = max(levels.get(queue, 0), lane.running + room // lanes)
            share = min(room, level - lane.running)
        return int(min(max(1, share), lane.queued))

    def _start(self, lane: Lane[Any], count: int, now: float) -> None:
        lane.demand -= count
        if lane.returning:
            lane.returning -= count
            lane.just_returned += count
        else:
            if lane.pools:
                self.stock.charge(lane, count, now)
            if workspace := lane.workspace:
                del workspace.waiters[lane]
                workspace.holders[lane] = None
                workspace.held, workspace.since = 1, None
        self.stock.hold(lane, count)
        self._room.file(lane)
