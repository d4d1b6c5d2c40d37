"""Leases this host's part of what belongs to the store, so that a grant never has to ask anyone.

Concurrency is divided among the hosts that need it. A pool's rates are not: one host at a time holds their baton, and
hands it on with the meter, so that starts are as evenly spaced across hosts as within one. When there is too little to
go round, hosts take turns by seniority. A queue has one seniority for all its pools, so the oldest gets all of them,
and two hosts never each sit on half of what both need.

An owner's cap is divided like a pool, but only among the hosts that have work of that owner's at the moment.

The caller runs `exchange` inside an atomic update of the ledger and `confirm` after its commit, then grants. Turns end
with time, so it also asks `due` a few times a second while anything waits.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import islice
from math import inf

from streamgraph.scheduler._lanes import EPSILON, Pool, Quota, Share, Workspace, fitting
from streamgraph.scheduler._ledger import Account, Ledger, Resource, Stake, allowance
from streamgraph.scheduler._limits import Limits
from streamgraph.scheduler._queue import Queue
from streamgraph.scheduler._scheduler import Scheduler

# How many seconds a host keeps a contested resource, from when it can use it.
TURN = 1.0
STORE = ("store", "")


class Sharing:
    """One host's side of the ledger. From its creation, the scheduler grants only what has been leased."""

    def __init__(self, scheduler: Scheduler, host: str) -> None:
        self._scheduler = scheduler
        self._stock = scheduler.stock
        self.host = host
        self._ledger = Ledger()  # as last committed
        self._limits: Limits | None = None  # as last committed
        self._joined = False
        self._on_commit: list[Callable[[], None]] = []
        self._stock.shared = True
        self.forfeit()

    def due(self, now: float) -> bool:
        """Whether this host has something to ask for or to tell."""
        stock, ledger = self._stock, self._ledger
        if not (
            stock.pools or stock.workspaces or stock.per_owner or ledger.stakes or self._scheduler.limits.per_store
        ):
            return False
        if self._on_commit or self._limits is not self._scheduler.limits:
            return True
        for name, pool in stock.pools.items():
            account = ledger.accounts[name]
            if pool.corrections or pool.cooldown.until > account.cool_until or pool.rate.largest > account.largest:
                return True
        if stock.sole:
            return False
        wishes = self._wishes(now)
        return any(self._is_news(resource, share, wish) for resource, (share, wish) in wishes.items()) or any(
            self.host in stakes and resource not in wishes for resource, stakes in ledger.stakes.items()
        )

    def exchange(self, document: bytes | None, live: set[str], now: float) -> bytes | None:
        """The ledger with this host's part brought up to date, or None if it is unchanged. Losses apply at once."""
        stock, host = self._stock, self.host
        ledger = Ledger.decode(document)
        # At the first exchange, stakes under this host's name are those of an earlier life.
        ledger.keep_only(live | {host} if self._joined else live - {host}, now)
        self._joined = True
        self._on_commit = [partial(self._remember, ledger, self._scheduler.limits)]
        if live <= {host}:
            ledger.sole = host
        elif ledger.sole == host:
            ledger.sole = None
        stock.sole &= ledger.sole == host

        self._agree_on_sizes(ledger)
        batons = {name: ledger.lease(("rate", name), host) == 1 for name in stock.pools}
        self._lease(ledger, now)
        for name, pool in stock.pools.items():
            self._keep_account(ledger.accounts[name], pool, batons[name], ledger.lease(("rate", name), host) == 1, now)
        stock.cap_owners()
        stock.reseat()

        if (updated := ledger.encode()) != document:
            return updated
        self.confirm()
        return None

    def confirm(self) -> None:
        """The document from `exchange` was committed, so its gains may be used."""
        steps, self._on_commit = self._on_commit, []
        for step in steps:
            step()
        self._stock.cap_owners()
        self._stock.reseat()

    def leave(self, document: bytes | None, now: float) -> bytes | None:
        """The ledger without this host, or None if it is unchanged. Its rates' meters and cool-downs stay behind."""
        ledger = Ledger.decode(document)
        for name, pool in self._stock.pools.items():
            if account := ledger.accounts.get(name):
                self._keep_account(account, pool, ledger.lease(("rate", name), self.host) == 1, False, now)
                account.rates.pop(self.host, None)
        hosts = {host for stakes in ledger.stakes.values() for host in stakes}
        ledger.keep_only((hosts | {ledger.sole or self.host}) - {self.host}, now)
        self.forfeit()
        return updated if (updated := ledger.encode()) != document else None

    def forfeit(self) -> None:
        """Grant nothing more that belongs to the store, not even what an exchange under way has gained."""
        stock, self._on_commit = self._stock, []
        stock.sole = False
        stock.quotas.clear()
        stock.cap_owners()
        for pool in stock.pools.values():
            pool.usable = pool.baton.usable = 0
        for workspace in stock.workspaces.values():
            self._allow(workspace, 0)
        stock.store.usable = 0 if self._scheduler.limits.per_store else inf
        stock.reseat()

    def _remember(self, ledger: Ledger, limits: Limits) -> None:
        self._ledger, self._limits = ledger, limits
        self._stock.sole = ledger.sole == self.host
        for name in limits.named:
            self._stock.pools[name].rate.announced = ledger.accounts[name].largest
        if self._stock.sole:
            for workspace in self._stock.workspaces.values():
                self._allow(workspace, 1)

    def _allow(self, share: Share, usable: float) -> None:
        if usable != share.usable:
            share.usable = usable
            if isinstance(share, Workspace):
                self._stock.room.call_next(share)

    def _agree_on_sizes(self, ledger: Ledger) -> None:
        """Of the sizes and rates that live hosts declare, the smallest holds."""
        stock, limits, host = self._stock, self._scheduler.limits, self.host

        def smallest(resource: Resource, declared: float | None) -> float:
            others = [stake.size for name, stake in ledger.stakes.get(resource, {}).items() if name != host]
            return min([declared or inf, *others])

        stock.store.size = smallest(STORE, limits.per_store) if limits.per_store else inf
        resized = False
        for name, pool in stock.pools.items():
            declared, rate = limits.named[name], pool.rate
            account = ledger.accounts.setdefault(name, Account())
            account.rates[host] = (float(declared.rpm or inf), float(declared.tpm or inf))
            before = pool.size, rate.tpm
            pool.size = smallest(("pool", name), declared.concurrency)
            pool.set_rates(*account.agreed_rates())
            resized |= before != (pool.size, rate.tpm)
        if resized:
            stock.resized()

    def _lease(self, ledger: Ledger, now: float) -> None:
        stock, host = self._stock, self.host
        wishes = self._wishes(now)
        for resource, stakes in list(ledger.stakes.items()):
            if resource not in wishes and host in stakes:
                del stakes[host]
                if not stakes:
                    del ledger.stakes[resource]
        if STORE not in wishes:
            stock.store.usable = inf
        for name, workspace in stock.workspaces.items():
            if ("workspace", name) not in wishes and not stock.sole:
                self._allow(workspace, 0)
        stock.quotas = {name: quota for name, quota in stock.quotas.items() if ("owner", name) in wishes}
        for resource, (share, stake) in wishes.items():
            stake.lease = ledger.lease(resource, host)
            stakes = ledger.stakes.setdefault(resource, {})
            stakes[host] = stake
            if isinstance(share, Quota):
                share.size = min(each.size for each in stakes.values())
            barred = isinstance(share, Workspace | Quota) and ledger.sole not in (None, host)
            usable = 0.0 if barred else allowance(stakes, host, share.size)
            stake.lease = float(max(usable, share.held))
            self._allow(share, min(usable, share.usable))
            self._on_commit.append(partial(self._allow, share, usable))

    def _keep_account(self, account: Account, pool: Pool, had_baton: bool, has_baton: bool, now: float) -> None:
        rate = pool.rate
        if account.cool_until > max(pool.cooldown.until, now - pool.cooldown.MEMORY):
            pool.cooldown.begin(account.cool_until)
        account.cool_until = max(account.cool_until, pool.cooldown.until)
        if rate.largest > account.largest:
            account.largest = rate.largest * 1.25  # headroom, so that slow growth is not a write each time
        if had_baton != has_baton:
            account.metered_at = now
            if had_baton:
                account.meter = deepcopy(rate.meter)
            else:
                rate.meter = deepcopy(account.meter)
        if not had_baton:  # or they are in the meter already
            account.corrections += pool.corrections
        # Only the last minute counts, which bounds the list while nobody holds the baton.
        account.corrections = [(float(tokens), float(at)) for tokens, at in account.corrections if at > now - 60]
        received = []
        if has_baton:
            received, account.corrections = account.corrections, []
        self._on_commit.append(
            partial(self._correct, pool, len(pool.corrections), received, has_baton > had_baton, now)
        )

    @staticmethod
    def _correct(pool: Pool, sent: int, received: list[tuple[float, float]], gained: bool, now: float) -> None:
        del pool.corrections[: None if gained else sent]  # later ones went straight into the meter that it gained
        for correction in received:
            pool.rate.correct(*correction, now)

    def _wishes(self, now: float) -> dict[Resource, tuple[Share, Stake]]:
        """What this host would like of each shared resource."""
        stock, limits = self._stock, self._scheduler.limits
        stock.room.file_changes()
        wishes: dict[Resource, tuple[Share, Stake]] = {}
        if limits.per_store:
            wishes[STORE] = stock.store, Stake(float(limits.per_store), stock.store.held)
        for name, pool in stock.pools.items():
            declared = limits.named[name]
            wishes["pool", name] = pool, Stake(declared.concurrency or inf, pool.held)
            wishes["rate", name] = pool.baton, Stake(1.0 if declared.rpm or declared.tpm else inf)
        for queue in stock.room.queues.values():
            if queue.members:
                self._add_wish(queue, wishes, now)
        if limits.per_store:
            wishes[STORE][1].need = min(wishes[STORE][1].need, float(limits.concurrency))
        for name, workspace in stock.workspaces.items():
            if workspace.waiters and not stock.sole:
                if workspace.since is None:
                    workspace.since = now
                wishes["workspace", name] = workspace, Stake(1.0, 1.0, 1.0, workspace.since)
            elif workspace.held and not stock.sole:
                wishes["workspace", name] = workspace, Stake(1.0, 1.0)
        if limits.per_owner and not stock.sole:
            for name in stock.owners:
                wishes["owner", name] = self._owners_wish(name, limits.per_owner, now)
        return wishes

    def _owners_wish(self, owner: str, cap: int, now: float) -> tuple[Quota, Stake]:
        stock = self._stock
        party, quota = stock.owners[owner], stock.quotas.setdefault(owner, Quota("per_owner", cap, 0))
        quota.held = party.running
        lanes = (lane for branch in party.branches.values() for lane in branch.lanes)
        waiting = sum(lane.queued for lane in islice(lanes, cap))
        # A turn runs from its first start, so that it does not end while the host still waits for a pool.
        if not waiting or (quota.turn_ends is not None and now >= quota.turn_ends):
            quota.since = quota.turn_ends = None
        if waiting and quota.since is None:
            quota.since = now
        if not quota.usable:
            quota.turn_ends = None
        elif waiting and party.running and quota.turn_ends is None:
            quota.turn_ends = now + TURN
        need = min(party.running + waiting, cap, stock.concurrency)
        return quota, Stake(float(cap), float(need), float(waiting > 0), inf if quota.since is None else quota.since)

    def _add_wish(self, queue: Queue, wishes: dict[Resource, tuple[Share, Stake]], now: float) -> None:
        lane = queue.head()
        weights = {STORE: 1.0} if STORE in wishes else {}
        for pool, weight in zip(lane.pools, lane.weights, strict=True):
            weights["pool", pool.name] = float(weight)
            if not queue.returning:
                weights["rate", pool.name] = 1.0
        if not all(fitting(wishes[resource][0].usable, weight) for resource, weight in weights.items()):
            queue.turn_ends = None
        elif queue.turn_ends is None:
            obstacle = lane.obstacle(now)
            queue.turn_ends = (obstacle[2] if obstacle and obstacle[2] < inf else now) + TURN
        elif now >= queue.turn_ends:
            queue.since = queue.turn_ends = None
        if queue.since is None:
            queue.since = now
        for resource, weight in weights.items():
            share, stake = wishes[resource]
            if share.size < inf:
                stake.need = float(min(stake.need + queue.demand * weight, share.size))
                stake.width = max(stake.width, weight)
                stake.since = min(stake.since, queue.since)

    def _is_news(self, resource: Resource, share: Share, wish: Stake) -> bool:
        stakes = self._ledger.stakes.get(resource, {})
        told = stakes.get(self.host)
        if told is None or told.lease > max(share.held, share.usable) + EPSILON:
            return True
        if wish.need > share.usable + EPSILON and (wish.need, wish.width) != (told.need, told.width):
            return True
        others = [stake for stake in stakes.values() if stake is not told]
        if wish.need < told.need and any(stake.lease < stake.need for stake in others):
            return True
        return wish.since != told.since and any(stake.lease < stake.width for stake in others)
