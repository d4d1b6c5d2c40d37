"""What the kernel asks its host to do, once the records that come with the request are on disk."""

import msgspec

from streamgraph.kernel._lifecycle import Attempt


class Launch(msgspec.Struct):
    attempt: Attempt


class Interrupt(msgspec.Struct):
    attempt: Attempt


class Continue(msgspec.Struct):
    """The attempt has its permits back."""

    attempt: Attempt


class Wake(msgspec.Struct):
    """Give the supervisor a turn, in place of any that is still going."""

    position: int
    turn: int
    after: int  # Signals past this position are news to it.
    deadline: float


Command = Launch | Interrupt | Continue | Wake
