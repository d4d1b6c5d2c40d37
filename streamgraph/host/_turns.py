"""A supervisor's turns, one at a time. The kernel keeps the deadline, so nothing here can hang a run."""

from __future__ import annotations

import asyncio
import traceback
from typing import TYPE_CHECKING

from streamgraph.kernel import Wake
from streamgraph.supervisor import Turn
from streamgraph.values import storable
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.outcomes import Failure

if TYPE_CHECKING:
    from streamgraph.host._coordinator import Coordinator


class Turns:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._task: asyncio.Task[None] | None = None

    def wake(self, wake: Wake) -> None:
        self.cancel()
        coordinator = self._coordinator
        settings = coordinator.kernel.topology.plan.supervisor
        # Without its agent, the wake waits for a person or for its deadline.
        if settings and settings.agent in coordinator.catalog.agents:
            self._task = coordinator.engine.spawn(self._take(wake, settings.agent))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _take(self, wake: Wake, agent: str) -> None:
        coordinator, error = self._coordinator, None
        turn = Turn(coordinator.run, wake, lambda usage: coordinator.apply(facts.Used(wake.position, usage)))
        try:
            async with asyncio.timeout(wake.deadline - coordinator.now()):
                await coordinator.catalog.agents[agent].function(turn)
        except Exception as raised:
            error = Failure("exception", storable("".join(traceback.format_exception_only(raised)).strip())[:2000])
        coordinator.apply(facts.TurnEnded(wake.position, turn.read, error))
