"""One turn of a supervisor."""

from collections.abc import Callable
from typing import Any

from streamgraph.kernel import Wake
from streamgraph.vocabulary.outcomes import SUPERVISOR, Receipt, Usage


class Turn:
    def __init__(self, run: Any, wake: Wake, charge: Callable[[Usage], None]) -> None:
        self._run = run
        self._charge = charge
        self.number = wake.turn
        self.read = wake.position

    async def control(self, control: Any, *, key: str | None = None) -> Receipt:
        receipt: Receipt = await self._run.control(control, key=key, actor=SUPERVISOR)
        return receipt
