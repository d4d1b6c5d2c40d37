"""When a pool may next start something: its declared rates, and its recovery from a provider's refusal.

Starts are spaced evenly, because providers enforce a minute's limit over much shorter spans. Spacing alone keeps
requests within any sliding minute. Tokens come in uneven lumps, so they are also summed over the last minute.
"""

from math import ceil, inf

import msgspec

# A minute's allowance is spread over 3% more, which absorbs LATENESS and jitter on the way to the provider.
PACED_MINUTE = 61.8
# A start that is at most this many seconds late keeps its slot, so late timers cost no throughput.
LATENESS = 0.01


def _slot(due: float, now: float) -> float:
    return due if now - due <= LATENESS else now


class Meter(msgspec.Struct):
    """What has been used of a pool's rates. It travels between hosts."""

    request_due: float = 0.0
    tokens_due: float = 0.0
    credit: float = 0.0  # seconds waited for tokens that went unused, to take off the next wait
    tokens: dict[int, float] = {}  # by the second, rounded up, in which they were charged


class Rate:
    """A pool's requests and tokens per minute; either is infinite if undeclared."""

    def __init__(self) -> None:
        self.rpm = self.tpm = inf
        self.meter = Meter()
        self.largest = 0.0  # the biggest charge asked for so far
        self.announced = inf  # the biggest that the ledger expects, which bounds what a crash can hide
        self.usual: float | None = None

    def guess(self) -> float:
        """The tokens to charge for an attempt of which nothing is known."""
        return self.tpm / 20 if self.usual is None else self.usual

    def opens_at(self, tokens: float) -> float:
        """When an attempt of this size may start. One that is bigger than `tpm` gets a minute to itself."""
        if self.tpm < inf:
            self.largest = max(self.largest, tokens)
            if tokens > self.announced:
                return inf
        meter = self.meter
        opens = max(meter.request_due, meter.tokens_due)
        excess = sum(meter.tokens.values()) + tokens - self.tpm
        if excess > 0:
            for second in sorted(meter.tokens):
                if meter.tokens[second] > 0:
                    opens = max(opens, second + 60)
                    excess -= meter.tokens[second]
                    if excess <= 0:
                        break
        return opens

    def charge(self, tokens: float, now: float) -> None:
        meter = self.meter
        if self.rpm < inf:
            meter.request_due = _slot(meter.request_due, now) + PACED_MINUTE / self.rpm
        if self.tpm < inf:
            self._add(tokens, now)

    def refund(self, tokens: float, charged_at: float) -> None:
        """Undo the latest charge."""
        self.meter.request_due -= PACED_MINUTE / self.rpm
        self.correct(-tokens, charged_at, charged_at)

    def correct(self, tokens: float, charged_at: float, now: float) -> None:
        """Add tokens that an attempt used beyond its charge, or take back (if negative) those that it did not use."""
        meter, second = self.meter, ceil(charged_at)
        if tokens > 0:
            self._add(tokens, now)
        elif second in meter.tokens:
            before = meter.tokens[second]
            meter.tokens[second] = after = max(0, before + tokens)
            seconds = self._seconds(before) - self._seconds(after)
            shortened = min(seconds, max(0, meter.tokens_due - now))
            meter.tokens_due -= shortened
            meter.credit = min(meter.credit + seconds - shortened, self._seconds(self.largest))

    def _seconds(self, tokens: float) -> float:
        return min(tokens / self.tpm, 1) * PACED_MINUTE  # a provider forgets after a minute, however much was used

    def _add(self, tokens: float, now: float) -> None:
        meter, second = self.meter, ceil(now)
        if second not in meter.tokens:
            meter.tokens = {old: used for old, used in meter.tokens.items() if old + 60 > now}
        meter.tokens[second] = meter.tokens.get(second, 0) + tokens
        if now - meter.tokens_due > LATENESS:  # it was idle, and idleness earns no burst
            meter.tokens_due, meter.credit = now, 0
        seconds = self._seconds(tokens)
        discount = min(meter.credit, seconds)
        meter.credit -= discount
        meter.tokens_due = min(meter.tokens_due + seconds - discount, now + PACED_MINUTE)


class Cooldown:
    """Shuts a pool until a time, then feels for the provider's real limit as TCP does.

    The pace halves at each refusal, climbs quickly to a little under the pace that was refused, then creeps.
    """

    FIRST_PACE = 5.0  # starts a second
    SLOWEST_PACE = 2.0
    MEMORY = 300.0  # seconds without a refusal, after which the pool runs free again

    def __init__(self) -> None:
        self.until = self.due = 0.0
        self.pace = self._safe_pace = inf
        self._tried = True

    def begin(self, until: float) -> None:
        # Attempts that were in flight together are refused together, and count as one refusal.
        if self._tried:
            self._safe_pace = self.pace * 0.8
            self.pace = self.FIRST_PACE if self.pace == inf else max(self.SLOWEST_PACE, self.pace / 2)
            self._tried = False
        self.due = self.until = max(self.until, until)

    def charge(self, now: float) -> None:
        self._tried = True
        if now > self.until + self.MEMORY:
            self.pace = inf
            return
        if now - self.due < 1 / self.pace + LATENESS:  # a pace that is not being used proves nothing
            self.pace = max(min(self.pace + 2, self._safe_pace), self.pace + 0.05)
        self.due = _slot(self.due, now) + 1 / self.pace

    def refund(self) -> None:
        self.due = max(self.until, self.due - 1 / self.pace)
