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
    tokens: dict[int, float] = {}  # by the second, rounded up, in which they were charged


class Rate:
    """A pool's requests and tokens per minute; either is infinite if undeclared."""

    def __init__(self) -> None:
        self.rpm = self.tpm = inf
        self.meter = Meter()
        self.largest = 0.0  # the biggest charge so far, which bounds what a crash can hide
        self.usual: float | None = None

    def guess(self) -> float:
        """The tokens to charge for an attempt of which nothing is known."""
        return self.tpm / 20 if self.usual is None else self.usual

    def opens_at(self, tokens: float) -> float:
        """When an attempt of this size may start. One that is bigger than `tpm` gets a minute to itself."""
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
            self.largest = max(self.largest, tokens)
            self.correct(tokens, now)

    def refund(self, tokens: float, charged_at: float) -> None:
        """Undo the latest charge."""
        self.meter.request_due -= PACED_MINUTE / self.rpm
        self.correct(-tokens, charged_at)

    def correct(self, tokens: float, at: float) -> None:
        """Add tokens that were used at a time, or take back (if negative) some that were charged then."""
        meter, second = self.meter, ceil(at)
        if tokens > 0:
            if second not in meter.tokens:
                meter.tokens = {old: used for old, used in meter.tokens.items() if old + 60 > at}
            meter.tokens[second] = meter.tokens.get(second, 0) + tokens
            # A provider forgets after a minute, however much was used.
            paid = _slot(meter.tokens_due, at) + tokens * PACED_MINUTE / self.tpm
            meter.tokens_due = max(meter.tokens_due, min(paid, at + PACED_MINUTE))
        elif second in meter.tokens:
            before = meter.tokens[second]
            meter.tokens[second] = after = max(0, before + tokens)
            meter.tokens_due -= (min(before, self.tpm) - min(after, self.tpm)) * PACED_MINUTE / self.tpm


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
            self.pace += 2 if self.pace < self._safe_pace else 0.1
        self.due = _slot(self.due, now) + 1 / self.pace

    def refund(self) -> None:
        self.due = max(self.until, self.due - 1 / self.pace)
