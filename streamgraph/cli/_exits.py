"""Exit codes. A run's final status has the code of the same name."""

from enum import IntEnum


class Exit(IntEnum):
    COMPLETED = 0
    FAILED = 1  # Also: a replay diverged, or a store is damaged.
    BAD_INPUT = 2
    CANCELLED = 3
    BUDGET_EXHAUSTED = 4
    BLOCKED = 5
    REJECTED = 6
    REFUSED = 7
    PARKED = 8
    # As shells report signals: 128 and the signal's number.
    INTERRUPTED = 130
    CLOSED_PIPE = 141
    TERMINATED = 143
