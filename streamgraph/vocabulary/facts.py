"""Facts: everything that enters the kernel. They are logged, so that replay can feed them in again.

An attempt is named by the position of its `OperatorStarted` record. Values are references. Tags and the order of
fields are part of the stored format.
"""

from typing import Any

import msgspec

from streamgraph.vocabulary.grants import AgentGrant
from streamgraph.vocabulary.outcomes import USER, Actor, Failure, Usage


class _Fact(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


# From the host.


class Started(_Fact, tag=0):
    plan: bytes
    grants: bytes
    input: bytes
    context: bytes
    nonce: str
    kinds: dict[str, int]  # The version of each kind that the plan uses.
    held: bool = False  # As by `Held`, which cannot come first.


class Suspended(_Fact, tag=1):
    reason: str


class Resumed(_Fact, tag=2):
    """A new coordinator has the run: whatever was in flight is lost."""


class Ticked(_Fact, tag=3):
    """Only time has passed."""


class Controlled(_Fact, tag=4):
    key: str
    actor: Actor
    controls: list[dict[str, Any]]
    problem: str | None = None  # Why the entrance could not make sense of them.
    wake: int | None = None  # From a supervisor's turn: the position of its `SupervisorWoken` record.


class TurnEnded(_Fact, tag=5):
    wake: int  # The position of its `SupervisorWoken` record.
    read: int  # The position up to which the supervisor has seen the signals.
    error: Failure | None = None


class Held(_Fact, tag=6):
    """The run is being forked, and must not close before it is next resumed."""


class Forked(_Fact, tag=7):
    parent: str
    pause: float  # Seconds from the fork point to the making of the fork.
    agents: dict[str, AgentGrant]  # Today's, since a user may fork with other code.
    pools: dict[str, float]
    effects: list[tuple[str, str | None, tuple[str, ...]]]  # The parent's later ones: operator, key or any, labels.
    repeat_effects: bool = False  # The user consents to repeating those of its settled work.
    actor: Actor = USER
    reason: str = ""


# From the scheduler.


class Granted(_Fact, tag=10):
    operator: str
    count: int


class Withheld(_Fact, tag=11):
    operator: str
    reason: str
    resource: str
    holders: tuple[str, ...] = ()
    until: float | None = None


# From a runtime, about one attempt.


class AttemptFact(_Fact):
    attempt: int


class Succeeded(AttemptFact, tag=20):
    value: bytes


class Failed(AttemptFact, tag=21):
    error: Failure
    trace: str | None = None
    not_performed: bool = False
    retry_after: float | None = None


class Abandoned(AttemptFact, tag=22):
    """It was told to stop, and did not within the grace."""


class TimedOut(AttemptFact, tag=23):
    error: Failure


class Emitted(AttemptFact, tag=24):
    key: str
    value: bytes


class Progressed(AttemptFact, tag=25):
    progress: dict[str, Any]


class Used(AttemptFact, tag=26):
    """A supervisor's turn reports this too, under the position of its wake."""

    usage: Usage
    model: str | None = None


class Checkpointed(AttemptFact, tag=27):
    value: bytes
    emitted: int  # How many `Emitted` facts lead up to it, counting those behind the checkpoint that it went on from.
    appends: bool = False  # It is one more entry of a journal, and the earlier ones still count.


class EffectBegun(AttemptFact, tag=28):
    label: str


class Signalled(AttemptFact, tag=29):
    topic: str  # milestone or decomposition
    value: bytes


class Stalled(AttemptFact, tag=30):
    """It has a message to emit, and no room downstream."""


class PermissionAsked(AttemptFact, tag=31):
    subject: bytes


class AdviceTaken(AttemptFact, tag=32):
    pass


class ToolUsed(AttemptFact, tag=33):
    """A call with its arguments or, with a `status`, its result."""

    tool: str
    call: str
    value: bytes | None = None
    status: str | None = None


class Identified(AttemptFact, tag=34):
    """The runtime's own id for the work, by which a later attempt can find it again."""

    id: str


class Lost(AttemptFact, tag=35):
    """Whatever ran it has vanished."""


class Paced(AttemptFact, tag=36):
    """It is about to make another request, which its pools' rates must allow."""


Fact = (
    Started
    | Suspended
    | Resumed
    | Ticked
    | Controlled
    | TurnEnded
    | Held
    | Forked
    | Granted
    | Withheld
    | Succeeded
    | Failed
    | Abandoned
    | TimedOut
    | Emitted
    | Progressed
    | Used
    | Checkpointed
    | EffectBegun
    | Signalled
    | Stalled
    | PermissionAsked
    | AdviceTaken
    | ToolUsed
    | Identified
    | Lost
    | Paced
)


class Inputs(msgspec.Struct, array_like=True, gc=False):
    """What the kernel was told between two commits."""

    facts: list[tuple[float, Fact]] = []  # Each with its time.
    verdicts: list[Any] = []  # The host's answers to questions about values, in the order of asking.


encode_inputs = msgspec.msgpack.Encoder().encode
decode_inputs = msgspec.msgpack.Decoder(Inputs).decode
