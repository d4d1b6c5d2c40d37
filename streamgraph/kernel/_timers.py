"""Deadlines on the run's own clock, which is the time of the latest fact."""

import heapq
from collections.abc import Callable

NEVER = float("inf")


class Timers:
    def __init__(self) -> None:
        self.next = NEVER  # Never later than the first live timer.
        self.moving: set[int] = set()  # Timers that will move the run on by themselves, unlike a deadline for a person.
        self._heap: list[tuple[float, int]] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._serial = 0

    def set(self, at: float, action: Callable[[], None], *, moving: bool = False) -> int:
        self._serial += 1
        self._actions[self._serial] = action
        heapq.heappush(self._heap, (at, self._serial))
        self.next = self._heap[0][0]
        if moving:
            self.moving.add(self._serial)
        return self._serial

    def clear(self, timer: int) -> None:
        self._actions.pop(timer, None)
        self.moving.discard(timer)

    def postpone(self, seconds: float) -> None:
        self._heap = [(at + seconds, timer) for at, timer in self._heap]
        heapq.heapify(self._heap)
        self.next += seconds

    def fire_next(self) -> None:
        _, timer = heapq.heappop(self._heap)
        self.next = self._heap[0][0] if self._heap else NEVER
        self.moving.discard(timer)
        if action := self._actions.pop(timer, None):
            action()
