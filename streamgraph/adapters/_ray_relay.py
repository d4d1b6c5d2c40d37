"""The way from a Ray task back to its host, which Ray cannot call: one actor beside the host, which both can call.

Each attempt has a line, which its host opens before the task exists and closes after its end. A question waits on the
line until it has its answer, so no more are held than an agent has calls in flight. Both are bytes here: the relay
imports nobody's code.
"""

import asyncio
from itertools import count

Question = tuple[int, bytes]


class _Line:
    def __init__(self) -> None:
        self.questions: asyncio.Queue[Question | None] = asyncio.Queue()
        self.answers: dict[int, asyncio.Queue[bytes | None]] = {}
        self.begun = False
        self.stopping = asyncio.Event()


class Relay:
    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._numbers = count()

    # For the host.

    async def open(self, id: str) -> None:
        self._lines[id] = _Line()

    async def next(self, id: str) -> Question | None:
        """The first is None, for the task's beginning."""
        return await self._lines[id].questions.get()

    async def answer(self, id: str, number: int, answer: bytes) -> None:
        if line := self._lines.get(id):
            line.answers.pop(number).put_nowait(answer)

    async def stop(self, id: str) -> bool:
        """Whether the task has begun. If not, it now never will."""
        line = self._lines[id]
        line.stopping.set()
        return line.begun

    async def close(self, id: str) -> None:
        if line := self._lines.pop(id, None):
            line.stopping.set()
            line.questions.put_nowait(None)
            for answer in line.answers.values():
                answer.put_nowait(None)

    # For the task.

    async def begin(self, id: str) -> bool:
        """Whether it may."""
        if not (line := self._lines.get(id)) or line.stopping.is_set():
            return False
        line.begun = True
        line.questions.put_nowait(None)
        return True

    async def attend(self, id: str) -> None:
        """Return when it has to stop."""
        if line := self._lines.get(id):
            await line.stopping.wait()

    async def ask(self, id: str, question: bytes) -> bytes | None:
        """None if the attempt is over."""
        if not (line := self._lines.get(id)):
            return None
        number = next(self._numbers)
        answer = line.answers[number] = asyncio.Queue()
        line.questions.put_nowait((number, question))
        return await answer.get()
