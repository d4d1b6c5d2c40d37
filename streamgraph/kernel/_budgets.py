"""Budgets: reserve before a start, settle from reported usage, return what is unused.

A run, each group and each operator may have an account, and an attempt draws on all that enclose it. An account that
cannot pay for the next attempt makes work wait while any reservation may still come back. After that it is exhausted:
a group's or operator's remaining work fails, and the run's own account ends the run once nothing else can move.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from streamgraph.admission import Admitted
from streamgraph.kernel import _attempts, _closing, _work
from streamgraph.kernel._accounts import REPORTED, RUN, SLACK, UNITS, Account, Amounts, Costs, Reservation, no_amounts
from streamgraph.kernel._effects import lineage
from streamgraph.kernel._lifecycle import Attempt, Work
from streamgraph.vocabulary.outcomes import POLICY, Failure, Usage
from streamgraph.vocabulary.plans import Budget

if TYPE_CHECKING:
    from streamgraph.kernel._kernel import Kernel
    from streamgraph.kernel._node import Node

INSTANT = 1e-6  # Seconds. A date as a float is not much finer.
WARN_AT = 0.8
WAKE_AT_ONCE = 64  # Reconsidering every starved operator at each settlement would cost their number squared.


class Budgets:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.run = Account(RUN, kernel.topology.budget.as_data())
        self.usage = Usage()
        self.activations = 0
        self.accounts = {RUN: self.run}
        for name, group in (kernel.topology.plan.groups or {}).items():
            if group.budget:
                self.accounts[f"group {name}"] = Account(f"group {name}", group.budget.as_data())
        self._spent: dict[str, Amounts] = defaultdict(no_amounts)  # By unit, then by operator.
        self._costs: dict[str, Costs] = {}  # By agent.
        self.in_line: dict[Node, None] = {}  # What returns is kept for the first, or small requests would starve it.
        self._starved: dict[Node, None] = {}

    def accounts_of(self, admitted: Admitted) -> tuple[Account, ...]:
        """The accounts that can hold an operator back. Nothing holds back a finalizer."""
        spec = admitted.spec
        if spec.budget and (scope := f"operator {spec.name}") not in self.accounts:
            self.accounts[scope] = Account(scope, spec.budget.as_data())
        if spec.finalizer or (len(self.accounts) == 1 and len(self.run.terms) == 1):
            return ()
        return tuple(self.accounts[scope] for scope in _scopes(admitted) if scope in self.accounts)

    def affordable(self, node: Node) -> int:
        """How much of its queued work could start now."""
        count = min(node.flow.queued, self.activations_left(node))
        if node.accounts:
            count = min(count, self._tightest(node)[0])
        if count < node.flow.queued:
            self._starved[node] = None
        return count

    def starve(self, node: Node) -> bool:
        """Deal with an operator that can afford nothing, and say whether its work still waits."""
        _, account, unit = self._tightest(node)
        if self._may_return(node, account, unit):
            self.in_line[node] = None
            return True
        self.in_line.pop(node, None)
        if account is self.run:
            return True
        error = self.exhaust(account, unit)
        if not account.holds:
            cause = self.kernel.position
            for work in _work.select(node, None):
                if work.state == "queued":
                    _work.fail(node, work, error, (cause,), POLICY)
                    work.result = None  # A later generation may have another budget.
        return account.holds

    def explain(self, node: Node) -> dict[str, Any]:
        _, account, unit = self._tightest(node)
        holders = (each for each in self.kernel.attempts.values() if account in each.node.accounts)
        names = {attempt.node.name: None for attempt in islice(holders, 8)}
        return {"resource": f"{account.scope}: {unit}", "holders": [*names]}

    def shortfall(self, node: Node) -> Failure | None:
        """With nothing left running: the end that an operator's wait for budget comes to, unless a user is awaited."""
        _, account, unit = self._tightest(node)
        if self._may_return(node, account, unit):
            return None
        error = self.exhaust(account, unit)
        return None if account.holds else error

    def unblock(self) -> bool:
        """With nothing left running: free work that waits for budget needlessly, and say whether there was any."""
        freed = False
        for node in [node for node, hold in self.kernel.held.items() if hold == "budget"]:
            fits, account, unit = self._tightest(node)
            if stale := bool(fits) or (node in self.in_line and not self._may_return(node, account, unit)):
                node.flow.touch()
            freed |= stale or (self._may_return(node, account, unit) and node.flow.relieve())
        return freed

    def _may_return(self, node: Node, account: Account, unit: str) -> bool:
        reserved = account.running > 0 and account.reserved[unit] > SLACK
        return reserved or unit == "unknown_cost" or self._kept(node, account, unit) > 0

    def _kept(self, node: Node, account: Account, unit: str) -> float:
        """What an account keeps from this operator for the one that has waited longest."""
        first = next(iter(self.in_line), node)
        if first is node or not first.flow.queued or account not in first.accounts or unit not in account.limits:
            return 0.0
        cost = self._costs_of(first, first.flow.head()).estimate(first.spec.reserve, unit) or 0.0
        return cost if cost <= account.limits[unit] - account.spent[unit] + SLACK else 0.0

    def exhaust(self, account: Account, unit: str) -> Failure:
        spent = {"activations": self.activations, "seconds": account.terms.get(unit)}.get(unit, account.spent[unit])
        limit = account.terms.get(unit)
        self._report("BudgetExhausted", account, unit, spent=spent, limit=limit, held=account.holds)
        return Failure("budget_exhausted", f"the budget of {account.scope} is exhausted: {spent:g} of {limit} {unit}")

    def reserve(self, attempts: list[Attempt]) -> None:
        """For attempts of one operator and agent."""
        node = attempts[0].node
        costs = self._costs_of(node, attempts[0].work)
        amounts, probe = {}, False
        self.in_line.pop(node, None)
        for account in node.accounts:
            account.running += len(attempts)
            if account.opened is None:
                self.start_clock(account)
            for unit in account.limits:
                cost = costs.estimate(node.spec.reserve, unit)
                if cost:
                    amounts[unit] = cost
                elif cost is None and unit in ("tokens", "usd"):
                    costs.set_probing(probe := True)
                    amounts[unit] = getattr(costs.kin, unit, 0)
        for account in node.accounts:
            for unit, cost in amounts.items():
                account.reserved[unit] += cost * len(attempts)
        for attempt in attempts:
            attempt.reservation = Reservation(node.accounts, amounts.copy(), probe)
        if "compute_seconds" in (own := node.accounts[-1]).limits and own.is_cap:
            self._watch_compute(own)

    def charge(self, attempt: Attempt | None, usage: Usage) -> None:
        self.usage += usage
        for unit in REPORTED:
            if amount := getattr(usage, unit):
                self._spend(attempt, unit, amount)

    def settle(self, attempt: Attempt, lost: bool, succeeded: bool) -> None:
        node, reservation = attempt.node, attempt.reservation
        elapsed = 0.0 if lost else attempt.compute_seconds(self.kernel.now)  # Time spent dead is not computing.
        for account in node.accounts:
            if "compute_seconds" in account.limits:
                self._spend(attempt, "compute_seconds", elapsed)
                break
        else:
            self._spent["compute_seconds"][node.name] += elapsed
        if not node.accounts:
            return
        costs = self._costs_of(node, attempt.work)
        costs.learn(attempt.usage, elapsed, succeeded)
        if reservation and lost:  # Nobody knows what it spent, so assume the worst that it owned up to.
            for unit, amount in list(reservation.amounts.items()):
                self._spend(attempt, unit, amount)
        self._return(attempt, costs)
        if self._starved:
            self._wake_starved(everyone=not self.kernel.active or bool(reservation and reservation.probe))

    def set(self, scope: str, budget: Budget) -> None:
        """Change the given units of an account, opening it with what its operators have spent if it is new."""
        changes = budget.model_dump(exclude_unset=True, exclude_none=True)
        members = [node for node in self.kernel.nodes.values() if scope in _scopes(node.admitted)]
        account = self.accounts.setdefault(scope, Account(scope, {}))
        for unit in UNITS:
            if unit not in account.limits:
                total = getattr(self.usage, unit, None) if scope == RUN else None
                account.spent[unit] = total or sum(self._spent[unit][node.name] for node in members)
        account.set_terms(account.terms | changes)
        if account.opened is not None:
            self.start_clock(account)
        for node in members:
            node.accounts = self.accounts_of(node.admitted)
            node.flow.touch()
        for attempt in self.kernel.attempts.values():  # What is under way must be reserved for under the new terms.
            if account in attempt.node.accounts:
                self._return(attempt, self._costs_of(attempt.node, attempt.work))
                self.reserve([attempt])
                if attempt.usage and attempt.reservation:
                    for unit in REPORTED:
                        attempt.reservation.draw_down(unit, getattr(attempt.usage, unit))

    def start_clock(self, account: Account) -> None:
        kernel = self.kernel
        account.opened = kernel.now if account.opened is None else account.opened
        if seconds := account.terms.get("seconds"):
            kernel.timers.clear(account.timer)
            account.overdue = account.opened + seconds <= kernel.now
            account.timer = kernel.timers.set(account.opened + seconds, partial(self._time_up, account))

    @property
    def spent_out(self) -> bool:
        run = self.run
        return run.overdue or any(run.spent[unit] >= limit - SLACK for unit, limit in run.limits.items())

    def activations_left(self, node: Node) -> int:
        left: int = self.run.terms["activations"] - self.activations
        if node.spec.finalizer:
            return node.flow.queued
        return left if left > 0 else int(node.flow.head().attempts > 0)  # A retry is no new activation.

    def _tightest(self, node: Node) -> tuple[int, Account, str]:
        """How many more attempts fit, and the account and unit that allow the fewest."""
        costs = self._costs_of(node, node.flow.head())
        tightest = (self.activations_left(node), self.run, "activations")
        for account in node.accounts:
            if account.overdue:
                return 0, account, "seconds"
            for unit, limit in account.limits.items():
                unspent = limit - account.spent[unit]
                free = unspent - account.reserved[unit] - (self._kept(node, account, unit) if self.in_line else 0.0)
                cost = costs.estimate(node.spec.reserve, unit)
                if cost:
                    fits = max(0, int((free + SLACK) / cost))
                elif cost is not None:
                    fits = node.flow.queued if unspent >= -SLACK else 0
                elif free <= SLACK:
                    fits = 0
                elif unit not in ("tokens", "usd"):
                    continue
                elif free + SLACK < getattr(costs.kin, unit, 0):
                    fits = 0
                else:
                    fits, unit = int(not costs.awaited), "unknown_cost"
                if fits < tightest[0]:
                    tightest = (fits, account, unit)
        return tightest

    def _spend(self, attempt: Attempt | None, unit: str, amount: float) -> None:
        accounts: tuple[Account, ...] = (self.run,)
        if attempt:
            self._spent[unit][attempt.node.name] += amount
            accounts = attempt.node.accounts or accounts
            if attempt.reservation:
                attempt.reservation.draw_down(unit, amount)
        for account in accounts:
            account.spent[unit] = spent = account.spent[unit] + amount
            limit = account.limits.get(unit)
            if limit is None or spent < WARN_AT * limit:
                continue
            self._report("BudgetThresholdReached", account, unit, spent=spent, limit=limit)
            if spent > limit + SLACK and account.is_cap:
                self.kernel.queue.append((self._stop_work, (account, unit)))

    def _return(self, attempt: Attempt, costs: Costs) -> None:
        if reservation := attempt.reservation:
            for unit, amount in reservation.amounts.items():
                if amount:
                    reservation.draw_down(unit, amount)
            for account in reservation.accounts:
                account.running -= 1
            if reservation.probe:
                costs.set_probing(False)
            attempt.reservation = None

    def _costs_of(self, node: Node, work: Work) -> Costs:
        if (agent := node.agents[work.agent]) not in self._costs:
            self._costs[agent] = costs = Costs(known=self.kernel.topology.grants.agents[agent].free)
            if "@" in agent and not costs.known:
                costs.kin = self._costs.setdefault(f"{lineage(agent)}@", Costs())
        return self._costs[agent]

    def _wake_starved(self, everyone: bool) -> None:
        for node in list(self._starved if everyone else islice(self._starved, WAKE_AT_ONCE)):
            del self._starved[node]
            node.flow.touch()

    def _watch_compute(self, account: Account) -> None:
        kernel = self.kernel
        running = [attempt for attempt in kernel.attempts.values() if account in attempt.node.accounts]
        used = account.spent["compute_seconds"] + sum(attempt.compute_seconds(kernel.now) for attempt in running)
        left = account.limits["compute_seconds"] - used + 4 * INSTANT  # Work that ends right on the limit has fitted.
        kernel.timers.clear(account.compute_timer)
        if running and left < INSTANT:
            kernel.queue.append((self._stop_work, (account, "compute_seconds")))
        elif running:
            at = kernel.now + max(left / len(running), INSTANT if kernel.active else 1.0)
            account.compute_timer = kernel.timers.set(at, partial(self._watch_compute, account))

    def _time_up(self, account: Account) -> None:
        account.overdue = True
        error = self.exhaust(account, "seconds")
        self.kernel.cause = self.kernel.position
        if account is self.run and not account.holds:
            _closing.close(self.kernel, _closing.Conclusion("budget_exhausted", error=error), POLICY)
            return
        self._stop_work((account, "seconds"))
        for node in self.kernel.wanting:
            node.flow.touch()

    def _stop_work(self, overspent: tuple[Account, str]) -> None:
        account, unit = overspent
        if not account.holds:
            error = self.exhaust(account, unit)
            for attempt in list(self.kernel.attempts.values()):
                if account in attempt.node.accounts and not attempt.external:
                    _attempts.overrule(attempt, error)

    def _report(self, type: Any, account: Account, unit: str, **details: Any) -> None:
        if (type, unit) not in account.reported:
            account.reported += ((type, unit),)
            data = {"scope": account.scope, "unit": unit, **details}
            self.kernel.record(type, None, (self.kernel.cause,), data=data, actor=POLICY)


def _scopes(admitted: Admitted) -> list[str]:
    return [RUN, *(f"group {name}" for name in admitted.groups), f"operator {admitted.spec.name}"]
