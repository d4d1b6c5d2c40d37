"""The document through which hosts share a store's resources, and the rule that divides one resource.

A host writes only its own stakes, and raises a lease only into what nobody else has leased. So leases never add up to
more than the size, however stale any host's view is. Every host computes the same fair division and moves towards it.
"""

from math import ceil, inf

import msgspec

from streamgraph.scheduler._lanes import EPSILON, fitting
from streamgraph.scheduler._rates import PACED_MINUTE, Cooldown, Meter
from streamgraph.vocabulary.errors import StoreDamaged

Resource = tuple[str, str]  # its kind ("store", "pool", "rate", "owner" or "workspace") and name


class Stake(msgspec.Struct):
    """One host's interest in one resource."""

    size: float  # as this host declares it
    need: float = 0.0  # what it holds, plus what waits
    width: float = 0.0  # the least with which its next attempt can start
    since: float = inf  # when it began to wait for its turn
    lease: float = 0.0


class Account(msgspec.Struct):
    """What is remembered of a named pool beyond the life of any host."""

    rates: dict[str, tuple[float, float]] = {}  # rpm and tpm, as each host declares them
    cool_until: float = 0.0
    meter: Meter = msgspec.field(default_factory=Meter)  # as it was when the baton last changed hands
    metered_at: float = 0.0
    largest: float = 0.0  # no single charge has been bigger
    corrections: list[tuple[float, float]] = []  # from hosts that settled after they had passed the baton on

    def agreed_rates(self) -> tuple[float, float]:
        return min(rpm for rpm, _ in self.rates.values()), min(tpm for _, tpm in self.rates.values())

    def assume_the_worst(self, host: str, now: float) -> None:
        """The baton's holder died with its meter, so take it that it ran at its full pace until now."""
        rpm, tpm = self.rates[host]
        meter = self.meter
        meter.request_due = max(meter.request_due, now + PACED_MINUTE / rpm)
        if tpm < inf:
            meter.tokens_due = max(meter.tokens_due, now + min(self.largest / tpm, 1) * PACED_MINUTE)
            for second in range(ceil(max(self.metered_at, now - 60)), ceil(now) + 1):
                meter.tokens[second] = meter.tokens.get(second, 0) + tpm / PACED_MINUTE
            meter.tokens[ceil(now)] = meter.tokens.get(ceil(now), 0) + self.largest
        self.metered_at = now


class Ledger(msgspec.Struct):
    """Stakes by resource and host, and accounts by pool."""

    sole: str | None = None  # a host that was alone, and may hold any workspace or owner's cap without a stake
    stakes: dict[Resource, dict[str, Stake]] = {}
    accounts: dict[str, Account] = {}

    @staticmethod
    def decode(document: bytes | None) -> "Ledger":
        try:
            return msgspec.msgpack.decode(document, type=Ledger) if document else Ledger()
        except msgspec.DecodeError as error:
            raise StoreDamaged(f"the ledger of shared limits is unreadable ({error}). Restore the store.") from None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def lease(self, resource: Resource, host: str) -> float:
        stake = self.stakes.get(resource, {}).get(host)
        return stake.lease if stake else 0.0

    def keep_only(self, hosts: set[str], now: float) -> None:
        """Return the leases of all other hosts, and forget what no longer matters."""
        if self.sole not in hosts:
            self.sole = None
        for name, account in list(self.accounts.items()):
            for host in [host for host in account.rates if host not in hosts]:
                if self.lease(("rate", name), host) == 1:
                    account.assume_the_worst(host, now)
                del account.rates[host]
            if not account.rates and now > max(account.cool_until, account.metered_at) + Cooldown.MEMORY:
                del self.accounts[name]
        self.stakes = {
            resource: kept
            for resource, stakes in self.stakes.items()
            if (kept := {host: stake for host, stake in stakes.items() if host in hosts})
        }


def allowance(stakes: dict[str, Stake], host: str, size: float) -> float:
    """How much of a resource a host may use now: its fair part, as far as the others have let go of it."""
    if size == inf:
        return inf
    order = sorted(stakes, key=lambda name: (stakes[name].since, name))
    leased = sum(stake.lease for name, stake in stakes.items() if name != host)
    # Whoever has waited longer and cannot start gets the first that comes free, whoever frees it.
    owed = sum(max(0.0, stakes[name].width - stakes[name].lease) for name in order[: order.index(host)])
    return max(0.0, min(_fair_part([stakes[name] for name in order], order.index(host), size), size - leased - owed))


def _fair_part(stakes: list[Stake], mine: int, size: float) -> float:
    parts = [0.0] * len(stakes)

    def top_up(index: int, most: float) -> None:
        lack, step = stakes[index].need - parts[index], stakes[index].width or 1
        parts[index] += max(0.0, lack) if lack <= most + EPSILON else fitting(most, step) * step

    # Enough to start, by seniority; then even parts, the modest first; then the odd remainder.
    for index, stake in enumerate(stakes):
        top_up(index, min(stake.width, size - sum(parts)))
    for done, index in enumerate(sorted(range(len(stakes)), key=lambda index: stakes[index].need - parts[index])):
        top_up(index, (size - sum(parts)) / (len(stakes) - done))
    for index in range(len(stakes)):
        top_up(index, size - sum(parts))
    # What nobody needs stays where it is, so that a host with a steady load stops asking.
    for index, stake in enumerate(stakes):
        parts[index] += max(0.0, min(stake.lease - parts[index], size - sum(parts)))
    return parts[mine] + size - sum(parts)
