"""What a conversation leaves in the log, so that a later attempt repeats nothing that has finished.

Each model response, tool result and answer to a request for permission is one entry, stored once. A later attempt runs
the agent's loop from its start and is served from the entries until they run out. That restores the history, and with
it the counts behind every cap and retry limit, without knowing how the SDK keeps any of them.
"""

from collections import deque
from itertools import takewhile
from typing import Any, Literal

import msgspec

from streamgraph.adapters._pydantic_ai._files import Changes
from streamgraph.adapters._pydantic_ai._keys import Keys
from streamgraph.runtimes import Context


class _Entry(msgspec.Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Response(_Entry, frozen=True):
    message: dict[str, Any]
    advice: list[str] = []  # What was added to the request that it answers.


class Result(_Entry, frozen=True):
    response: int  # The place in the journal of the response that made the call. Some servers reuse a call's id.
    call: str
    outcome: Literal["returned", "retry", "failed", "deferred"]
    value: Any = None
    files: Changes | None = None


class Decision(_Entry, frozen=True):
    response: int
    call: str
    approved: bool


class Rewind(_Entry, frozen=True):
    """The model's answers since the last finished tool led nowhere. The next attempt asks again from there."""


class Outage(_Entry, frozen=True):
    """The provider failed, or could not be reached."""


Entry = Response | Result | Decision | Rewind | Outage


class Journal:
    def __init__(self, ctx: Context, keys: Keys) -> None:
        self._ctx = ctx
        self._keys = keys
        entries: list[Entry] = ctx.journal(Entry)
        self._kinds = [type(entry) for entry in entries]
        self.unplayed: deque[tuple[int, Response]] = deque()
        self.results: dict[tuple[int, str], Result] = {}
        self.decisions: dict[tuple[int, str], bool] = {}
        self.files = [entry.files for entry in entries if isinstance(entry, Result) and entry.files]
        acted_on = -1
        for place, entry in enumerate(entries):
            match entry:
                case Response():
                    self.unplayed.append((place, entry))
                case Result() if entry.outcome != "deferred":
                    self.results[entry.response, entry.call] = entry
                    acted_on = entry.response
                case Decision():
                    self.decisions[entry.response, entry.call] = entry.approved
                case Rewind():
                    while self.unplayed and self.unplayed[-1][0] > acted_on:
                        self.unplayed.pop()

    @property
    def outages(self) -> int:
        """How many there have been in a row."""
        return len(list(takewhile(lambda kind: kind is Outage, reversed(self._kinds))))

    async def add(self, entry: Entry) -> int:
        """Queue an entry, and give its place."""
        place = len(self._kinds)
        self._kinds.append(type(entry))
        await self._ctx.append(self._keys.hide(msgspec.to_builtins(entry, builtin_types=[bytes])))
        return place
