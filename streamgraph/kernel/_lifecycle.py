"""Work, the attempts at it, and the moves that it may make.

Work settles exactly once. An attempt can outlive its claim on the work: one that is cancelled or timed out is fenced
at once, so that nothing waits for it, and stays on the books only until it has really stopped.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import msgspec

from streamgraph.contract import Item, Key, Ref
from streamgraph.vocabulary.facts import Checkpointed, Emitted
from streamgraph.vocabulary.outcomes import Failure, Usage

if TYPE_CHECKING:
    from streamgraph.kernel._accounts import Reservation
    from streamgraph.kernel._node import Node

State = Literal["new", "queued", "running", "backoff", "asking", "unknown", "escalated", "settled", "withdrawn"]
Event = Literal["queue", "start", "back_off", "ask", "doubt", "escalate", "settle", "withdraw"]

TRANSITIONS: dict[tuple[State, Event], State] = {
    ("new", "queue"): "queued",
    ("new", "ask"): "asking",  # A gate, or consent to repeat an effect.
    ("new", "settle"): "settled",  # An earlier generation's result is reused.
    ("new", "withdraw"): "withdrawn",
    ("queued", "start"): "running",
    ("queued", "settle"): "settled",  # Its item is cancelled, or its budget is spent.
    ("queued", "ask"): "asking",  # In a fork, for consent to repeat what the parent went on to do.
    ("queued", "withdraw"): "withdrawn",
    ("running", "settle"): "settled",
    ("running", "queue"): "queued",  # Its attempt was lost, or its `reconcile` function is to run.
    ("running", "back_off"): "backoff",
    ("running", "doubt"): "unknown",
    ("running", "escalate"): "escalated",
    ("running", "withdraw"): "withdrawn",
    ("backoff", "queue"): "queued",
    ("backoff", "ask"): "asking",
    ("backoff", "settle"): "settled",
    ("backoff", "withdraw"): "withdrawn",
    ("asking", "queue"): "queued",
    ("asking", "settle"): "settled",
    ("asking", "withdraw"): "withdrawn",
    ("unknown", "queue"): "queued",
    ("unknown", "settle"): "settled",
    ("unknown", "withdraw"): "withdrawn",  # The doubt itself stays open.
    ("escalated", "queue"): "queued",
    ("escalated", "settle"): "settled",
    ("escalated", "withdraw"): "withdrawn",
}

PERSON = -1  # In place of an agent's index, for a question.


# The collector need not scan work, as it refers to nothing that refers back: attempts and timers go by number.
class Work(msgspec.Struct, gc=False, eq=False):
    """One activation."""

    key: Key
    step: int
    agent: int
    arguments: tuple[Ref, ...]
    causes: tuple[int, ...]
    generation: int  # Part of its idempotency key, so it stays as it is when a later generation carries the work on.
    required: bool = False
    isolated: bool = False
    state: State = "new"
    earlier: Work | None = None  # The step before, for the same key.
    result: Item | None = None
    attempt: int = 0  # The one whose facts count.
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    cooldowns: int = 0
    timer: int = 0
    question: str | None = None
    checkpoint: Checkpointed | None = None
    journal: list[Ref] | None = None
    covered: list[Emitted] | None = None  # What was emitted on the way to its checkpoint, repeats included.
    runtime_id: str | None = None
    messages: dict[str, Item] | None = None
    effects: tuple[str, ...] = ()  # Labels of all that it may have done to the world.
    exposed: bool = False  # Its last attempt may have had an effect that no checkpoint accounts for.
    reconciling: bool = False
    parked: bool = False  # It belongs to an earlier generation, and the present one has not claimed it.
    invalid: bool = False

    @property
    def open(self) -> bool:
        return self.state != "settled" and self.state != "withdrawn"

    def move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]


class Attempt(msgspec.Struct, eq=False):
    """One try at a piece of work. The host reads this and never changes it."""

    id: int  # The position of its `OperatorStarted` record.
    node: Node
    work: Work
    number: int
    since: float  # When it last got its permits.
    computed: float = 0.0  # For how long it had held them before that.
    external: bool = False
    reconciling: bool = False
    fenced: bool = False  # What it reports feeds nothing.
    interrupted: bool = False
    lent: bool = False  # It holds no permits for now.
    pays: bool = False  # It gets them back as a new request would, within its pools' rates.
    overruled: Failure | None = None  # Why external work was interrupted, which is how it will have failed.
    usage: Usage | None = None
    reservation: Reservation | None = None
    question: str | None = None
    permitted: bool = False  # The answer to its last request for permission.
    advice_read: int = 0
    emitted: list[Emitted] | None = None  # Since its last checkpoint.

    def compute_seconds(self, now: float) -> float:
        return self.computed + (0.0 if self.lent else now - self.since)
