"""Merges the events of several transcripts by time, holding one event of each."""

from collections.abc import Iterator
from heapq import heappop, heappush, heappushpop
from itertools import count

from streamgraph.projections.importers._contract import Event


class Interleaving:
    """A transcript adds its child's after yielding the spawning call, so no clock can put the child first.

    Of two events at one time, that of the later transcript goes first: a child's end, then its parent's return.
    Events without times do not interleave.
    """

    def __init__(self) -> None:
        self._heads: list[tuple[float, int, Event, Iterator[Event]]] = []
        self._ranks = count(0, -1)
        self._now = 0.0

    def add(self, events: Iterator[Event]) -> None:
        if event := next(events, None):
            heappush(self._heads, (event.time or self._now, next(self._ranks), event, events))

    def __iter__(self) -> Iterator[Event]:
        heads = self._heads
        while heads:
            self._now, rank, first, events = heappop(heads)
            yield first
            while event := next(events, None):
                if heads:
                    self._now, rank, event, events = heappushpop(heads, (event.time or self._now, rank, event, events))
                yield event
