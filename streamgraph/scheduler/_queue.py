"""Fair order among the lanes that need the same pools.

A queue is a tree of lines: owners, then each owner's runs, then each run's lanes. Among owners and runs, the one that
holds the fewest permits goes first; among lanes, the highest priority. Equals take turns. Every line ages: once its
longest waiter has been overtaken often enough, that waiter is first until it is served. A rate is used up by
starting and not by holding, so while a queue waits for a rate, its parties simply take turns.

Since all its lanes need the same pools, a queue whose first lane is blocked is passed over whole, at a cost that does
not depend on its length, and a wide request at its head sees the pool drain for it.
"""

from __future__ import annotations

from collections import OrderedDict
from heapq import heapify, heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, Any

from streamgraph.scheduler._lanes import Lane, Lanes, Party, Pool

if TYPE_CHECKING:
    from streamgraph.scheduler._waits import Excuse

# How often a lane, or a whole queue, is overtaken before it goes first.
PATIENCE = 10
# A party is overtaken only by those that hold less, which is fair. This only keeps that from going on for ever.
PARTY_PATIENCE = 256

# A key packs (level, ticket) in one integer, because a deep heap of integers is much faster than one of tuples.
_TICKET_BITS = 48
_TICKET = (1 << _TICKET_BITS) - 1
_tickets = count(1)


class Line:
    """Members in order of level, then of arrival. Outdated heap keys are skipped when they surface."""

    __slots__ = ("heap", "members", "overtaken", "patience")

    def __init__(self, patience: int) -> None:
        self.members: OrderedDict[int, Any] = OrderedDict()  # lanes or branches, by ticket
        self.heap: list[int] = []
        self.overtaken = 0
        self.patience = patience

    def place(self, member: Lane[Any] | Branch, level: int) -> None:
        """Add a member at the back of its level, or move it to another level with its seniority."""
        ticket = next(_tickets) if member.key is None else member.key & _TICKET
        key = (level << _TICKET_BITS) + ticket
        if key != member.key:
            member.key = key
            self.members[ticket] = member
            heappush(self.heap, key)
            if len(self.heap) > 2 * len(self.members) + 16:
                self.heap = [waiter.key for waiter in self.members.values()]
                heapify(self.heap)

    def discard(self, member: Lane[Any] | Branch) -> None:
        if member.key is not None:
            del self.members[member.key & _TICKET]
            member.key = None

    def first(self) -> Any:
        if self.overtaken >= self.patience:
            return next(iter(self.members.values()))
        while True:
            key = self.heap[0]
            member = self.members.get(key & _TICKET)
            if member is not None and member.key == key:
                return member
            heappop(self.heap)

    def serve(self, member: Lane[Any] | Branch) -> None:
        self.overtaken = 0 if member is next(iter(self.members.values())) else self.overtaken + 1
        self.discard(member)


class Branch(Line):
    """One party's line within one queue."""

    __slots__ = ("key", "lanes", "parent", "party", "queue")

    def __init__(self, party: Party, parent: Line, queue: Queue) -> None:
        super().__init__(PATIENCE if party.kind == "per_run" else PARTY_PATIENCE)
        self.party = party
        self.parent = parent
        self.queue = queue
        self.lanes: Lanes = {}
        self.key: int | None = None

    def seat(self) -> None:
        """Stand in the parent's line only while there is something that may start."""
        party, queue = self.party, self.queue
        if self.members and party.running < party.cap:
            # Work that needs no pool does not count against a party's share of one.
            held = party.using.get(queue.pools, 0) if queue.pools else party.running
            self.parent.place(self, 0 if queue.paced else held)
        else:
            self.parent.discard(self)
        if isinstance(self.parent, Branch):
            self.parent.seat()


class Queue(Line):
    """The lanes that need exactly these pools. It has `members` while one of them is under its parties' caps."""

    def __init__(self, pools: tuple[Pool, ...], returning: bool) -> None:
        super().__init__(PARTY_PATIENCE)
        self.pools = pools
        self.returning = returning
        self.lanes: Lanes = {}
        self.demand = 0
        self.paced = False  # whether it last waited for time to pass rather than for a permit
        self.passed = 0  # starts of other queues that took what it waits for
        self.missed: dict[Pool, None] = {}  # the pools that have stopped it since it was last served
        self.behind: Pool | None = None  # the pool that it last left to a queue with a better claim
        self.excuse: Excuse | None = None
        self.since: float | None = None  # its seniority among hosts
        self.turn_ends: float | None = None

    def add(self, lane: Lane[Any]) -> None:
        lane.queue = self
        self.lanes[lane] = None
        parent: Line = self
        for party in lane.parties:
            if self not in party.branches:
                party.branches[self] = Branch(party, parent, self)
            parent = branch = party.branches[self]
            branch.lanes[lane] = None

    def update(self, lane: Lane[Any], startable: int) -> None:
        self.demand += startable - lane.queued
        lane.queued = startable
        branch = lane.parties[-1].branches[self]
        branch.place(lane, -lane.priority)
        branch.seat()

    def remove(self, lane: Lane[Any]) -> None:
        self.demand -= lane.queued
        lane.queue, lane.queued = None, 0
        del self.lanes[lane]
        branch = lane.parties[-1].branches[self]
        branch.discard(lane)
        branch.seat()
        for party in lane.parties:
            branch = party.branches[self]
            del branch.lanes[lane]
            if not branch.lanes:
                del party.branches[self]

    def head(self) -> Lane[Any]:
        member = self.first()
        while isinstance(member, Branch):
            member = member.first()
        lane: Lane[Any] = member
        return lane

    def rank(self) -> list[int]:
        """Its place among queues: lenders, then the long passed over, then the same order as within a queue."""
        lane = self.head()
        rank = [not self.returning, -self.passed if self.passed >= PATIENCE else 0]
        for party in lane.parties:
            rank += party.running, party.turn
        return [*rank, lane.key or 0]

    def take_turn(self, lane: Lane[Any]) -> None:
        """Take the head and its parties out of their lines. `update` puts them at the back."""
        line: Line = self
        for party in lane.parties:
            party.turn = next(_tickets)
            line.serve(branch := party.branches[self])
            line = branch
        line.serve(lane)
        self.passed = 0
        self.missed.clear()
