"""Wakes those who wait for a run that this host does not coordinate, but only if that run has changed.

One read covers all such runs. Left to ask for themselves, the waiters would make one each whenever anyone wrote.
"""

import asyncio
from operator import methodcaller

from streamgraph.host._engine import Engine
from streamgraph.log import RunInfo
from streamgraph.vocabulary.errors import StoreError

REST_SECONDS_PER_RUN = 0.0002  # So that looking takes a small part of the time, however many runs there are.


class Lookout:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._seen: dict[str, tuple[RunInfo, int]] = {}
        self._asked = False
        self._task: asyncio.Task[None] | None = None

    def look(self) -> None:
        self._asked = True
        self._task = self._task or self._engine.spawn(self._keep_looking())

    async def _keep_looking(self) -> None:
        engine = self._engine
        try:
            while self._asked and (runs := engine.awaited_remotely()):
                self._asked, before = False, self._seen
                try:
                    self._seen = await engine.storage.read(methodcaller("progress", runs))
                except StoreError:  # Each waiter then meets the fault itself.
                    self._seen = {}
                for run in runs:
                    old, new = before.get(run), self._seen.get(run)
                    if not (old and old == new):
                        engine.announce(run, routine=bool(old and new and old[0] == new[0]))
                await asyncio.sleep(REST_SECONDS_PER_RUN * len(runs))
        finally:
            self._task = None
