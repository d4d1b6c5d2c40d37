"""The books of a budget: what each scope has spent and set aside, and what an attempt is expected to cost."""

from collections import defaultdict
from typing import Any

import msgspec

from streamgraph.vocabulary.outcomes import Usage
from streamgraph.vocabulary.plans import Reserve

SLACK = 1e-9  # Ten times 0.1 must fit in 1.0.
RUN = "run"
REPORTED = ("tokens", "usd", "tool_calls")
UNITS = (*REPORTED, "compute_seconds")

Amounts = defaultdict[str, float]


def no_amounts() -> Amounts:
    return defaultdict(float)


class Account:
    opened: float | None = None  # When its wall clock began.
    overdue = False
    timer = compute_timer = 0
    running = 0

    def __init__(self, scope: str, terms: dict[str, Any]) -> None:
        self.scope = scope
        # A shared budget only withholds permits. An operator's own is an explicit cap, which also stops its work.
        self.is_cap = scope.startswith("operator ")
        self.spent, self.reserved = no_amounts(), no_amounts()
        self.set_terms(terms)

    def set_terms(self, terms: dict[str, Any]) -> None:
        self.terms = terms  # A `Budget` as data.
        self.limits: dict[str, float] = {unit: terms[unit] for unit in UNITS if unit in terms}
        self.holds = terms.get("on_exhausted") == "hold"
        self.reported: tuple[tuple[str, str], ...] = ()  # What has been recorded under these terms.

    @property
    def overspent(self) -> bool:
        return any(self.spent[unit] > limit + SLACK for unit, limit in self.limits.items())


class Reservation(msgspec.Struct, gc=False):
    accounts: tuple[Account, ...]
    amounts: dict[str, float]  # What is still set aside.
    probe: bool  # It is the attempt from which its agent's cost will be learned.

    def draw_down(self, unit: str, amount: float) -> None:
        if held := self.amounts.get(unit):
            amount = held if held < amount else amount
            self.amounts[unit] = held - amount
            for account in self.accounts:
                left = account.reserved[unit] - amount
                account.reserved[unit] = left if left > 0 else 0.0


class Costs(msgspec.Struct, gc=False):
    """The most that one attempt of an agent has cost so far."""

    tokens: float = 0
    usd: float = 0
    tool_calls: float = 0
    compute_seconds: float = 0
    known: bool = False  # An attempt has succeeded. One that broke off shows only part of the cost.
    probing: bool = False
    # Those of all its namesakes, such as one function's partials. They only bound its first try, as they may differ.
    kin: "Costs | None" = None

    @property
    def awaited(self) -> bool:
        """Whether an attempt is under way that will tell what to reserve."""
        return self.probing or bool(self.kin and self.kin.probing and not self.kin.known)

    def set_probing(self, probing: bool) -> None:
        self.probing = probing
        if self.kin:
            self.kin.probing = probing

    def estimate(self, declared: Reserve | None, unit: str) -> float | None:
        amount: float | None = getattr(declared, unit) if declared else None
        return getattr(self, unit) if amount is None and self.known else amount

    def learn(self, usage: Usage | None, seconds: float, succeeded: bool) -> None:
        self.known |= succeeded
        if self.kin:
            self.kin.learn(usage, seconds, succeeded)
        if seconds > self.compute_seconds:
            self.compute_seconds = seconds
        if usage and (usage.tokens > self.tokens or usage.usd > self.usd or usage.tool_calls > self.tool_calls):
            for unit in REPORTED:
                setattr(self, unit, max(getattr(self, unit), getattr(usage, unit)))
