"""The accounts: what exists, and who holds it. Nothing here decides whose turn it is."""

from collections.abc import Mapping
from math import inf, isclose
from typing import Any

from streamgraph.scheduler._lanes import Lane, Lanes, Party, Pool, Quota, Share, Workspace
from streamgraph.scheduler._limits import Limits
from streamgraph.scheduler._room import WaitingRoom
from streamgraph.vocabulary.errors import BadLimit


class Stock:
    """Every resource of one host. `Scheduler` draws on it, and `Sharing` sets how much of it is usable."""

    def __init__(self) -> None:
        self.room = WaitingRoom()
        self.lanes: Lanes = {}
        self.runs: dict[str, Party] = {}
        self.owners: dict[str, Party] = {}
        self.pools: dict[str, Pool] = {}
        self.workspaces: dict[str, Workspace] = {}
        self.quotas: dict[str, Quota] = {}  # by owner, while other hosts share the store
        self.store = Share("per_store")  # every running attempt holds 1
        self.concurrency = 0
        self.per_owner: int | None = None
        self.seats = 0.0  # how many attempts may run on this host
        self.shared = False  # whether sizes and usable parts come from the ledger
        self.sole = True  # whether every workspace and every owner's cap is this host's without asking
        self.stirred = False  # whether anything has happened since the last grant

    def declare(self, limits: Limits) -> None:
        """Take on new limits. What is shared shrinks at once, but grows only when the ledger agrees."""

        def size(old: float, declared: float | None) -> float:
            return min(old if self.shared else inf, declared or inf)

        self.concurrency = limits.concurrency
        self.store.size = size(self.store.size, limits.per_store)
        for name, declared in limits.named.items():
            if name not in self.pools:
                self.pools[name] = Pool(name, 0 if self.shared else inf)
            pool, rate = self.pools[name], self.pools[name].rate
            pool.size = size(pool.size, declared.concurrency)
            pool.set_rates(size(rate.rpm, declared.rpm), size(rate.tpm, declared.tpm))
        self.per_owner = limits.per_owner
        for party in self.runs.values():
            self._set_cap(party, limits.per_run or inf)
        self.cap_owners()
        self.resized()

    def cap_of(self, owner: str) -> float:
        """How many of an owner's attempts may run on this host."""
        if self.sole or not self.per_owner:
            return self.per_owner or inf
        return min(self.per_owner, self.quotas[owner].usable) if owner in self.quotas else 0

    def cap_owners(self) -> None:
        """The cap, or this host's parts of it, have changed."""
        for owner, party in self.owners.items():
            self._set_cap(party, self.cap_of(owner))

    def _set_cap(self, party: Party, cap: float) -> None:
        if cap != party.cap:
            party.cap, party.announced = cap, False
            for branch in party.branches.values():
                branch.seat()

    def resized(self) -> None:
        """Sizes have changed, so any lane may have outgrown a pool or fit it again."""
        self.room.changed.update((lane, None) for lane in self.lanes if lane.demand)
        self.reseat()

    def reseat(self) -> None:
        """Usable parts have changed."""
        self.seats = min(self.concurrency, self.store.size, self.store.usable)
        self.stirred = True

    def find_pools(self, needs: Mapping[str, float], operator: str) -> tuple[Pool, ...]:
        for name, weight in needs.items():
            if name not in self.pools:
                raise BadLimit(f"operator {operator!r} needs the pool {name!r}. Declare it in the host's limits.")
            if not 0 < weight < inf:
                raise BadLimit(f"operator {operator!r} needs {weight!r} of {name!r}. Give a positive number.")
        return tuple(self.pools[name] for name in sorted(needs))

    def find_workspace(self, name: str) -> Workspace:
        if name not in self.workspaces:
            self.workspaces[name] = Workspace(name, 1 if self.sole else 0)
        return self.workspaces[name]

    def hold(self, lane: Lane[Any], count: int) -> None:
        """Count `count` more running attempts of a lane, or fewer if negative, in every account but its workspace's."""
        was_running = lane.running
        lane.running = running = was_running + count
        store, pools = self.store, lane.pools
        store.held += count
        if not (running and was_running):
            accounts: tuple[Share | Party, ...] = (store, *lane.parties, *pools)
            for account in accounts:
                if running:
                    account.holders[lane] = None
                else:
                    del account.holders[lane]
        if pools:
            for pool, weight in zip(pools, lane.weights, strict=True):
                pool.held = pool.held + count * weight if pool.holders else 0.0  # no rounding error outlives its cause
        for party in lane.parties:
            party.running += count
            if pools:
                party.using[pools] = party.using.get(pools, 0) + count
            if party.branches:
                for branch in party.branches.values():
                    branch.seat()
                if party.running >= party.cap and not party.announced:
                    party.announced = True
                    for branch in party.branches.values():
                        self.room.unexplained.update(branch.lanes)

    def charge(self, lane: Lane[Any], count: int, now: float) -> None:
        """Charge rates for attempts that start. Paced pools start them one by one."""
        if lane.paced:
            assert count == 1
            tokens = lane.estimate()
            for pool in lane.pools:
                pool.charge(tokens, now)
            lane.just_charged += 1
            if lane.metered:
                lane.charges.append((tokens, now))

    def refund(self, lane: Lane[Any], count: int) -> None:
        for _ in range(min(count, lane.just_charged)):
            lane.just_charged -= 1
            tokens, at = lane.charges.pop() if lane.charges else (0, 0)
            for pool in lane.pools:
                pool.rate.refund(tokens, at)
                pool.cooldown.refund()

    def check_invariants(self) -> None:
        lanes, room = self.lanes, self.room
        running = {lane for lane in lanes if lane.running}
        assert all(lane.running >= 0 and lane.demand >= 0 for lane in lanes)
        assert self.store.held == sum(lane.running for lane in running)
        assert self.store.holders.keys() == running
        for pool in self.pools.values():
            held = {lane: lane.running * lane.weights[lane.pools.index(pool)] for lane in running if pool in lane.pools}
            assert pool.holders.keys() == held.keys()
            assert isclose(pool.held, sum(held.values()), abs_tol=1e-6), pool.name
        members: dict[Party | Workspace, list[Lane[Any]]] = {}
        for lane in lanes:
            for party in lane.parties:
                members.setdefault(party, []).append(lane)
            if lane.workspace:
                members.setdefault(lane.workspace, []).append(lane)
        assert members.keys() == {*self.runs.values(), *self.owners.values(), *self.workspaces.values()}
        for account, its in members.items():
            assert account.lanes == len(its)
            if isinstance(account, Party):
                assert account.running == sum(lane.running for lane in its)
                assert account.holders.keys() == running.intersection(its)
                assert account.branches.keys() == {lane.queue for lane in its if lane.queue}
                for queue, branch in account.branches.items():
                    assert branch.lanes.keys() == {lane for lane in its if lane.queue is queue}
                    assert (branch.key is not None) == (bool(branch.members) and account.running < account.cap)
            else:
                assert sum(lane.running for lane in its) <= account.held == len(account.holders) <= 1
                assert {*account.waiters, *account.holders} <= set(its)
        assert {*room.changed, *room.unexplained} <= lanes.keys()
        assert set(room.queues.values()) == {lane.queue for lane in lanes if lane.queue}
        for queue in room.queues.values():
            assert queue.lanes.keys() == {lane for lane in lanes if lane.queue is queue}
            assert queue.demand == sum(lane.queued for lane in queue.lanes)
