"""The receiving end of an edge: it turns what a source gives into what the edge delivers.

The steps are always in this order: choose the branch, take results, items or the failure, filter, key, resequence.
Nothing is ever dropped. What does not pass leaves a tombstone, so that no pairing or order waits for it.
"""

from __future__ import annotations

import heapq
from operator import attrgetter
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from streamgraph.contract import WHOLE, Failure, Item, Key, Ref, Shape
from streamgraph.vocabulary.plans import Edge

if TYPE_CHECKING:
    from streamgraph.kernel._node import Node, Source


AT_ONCE = 2000  # Elements of a list that are delivered for one fact. The rest wait, so that the host can breathe.
MAX_AHEAD = 10_000  # They also wait while this much is queued, which bounds what a stop has to cancel in one go.

Rest = tuple[Item, list[Ref], int]  # A list, its elements, and the first that is still to be delivered.


def in_order(items: dict[str, Item], shape: Shape) -> list[Item]:
    # Items that were paired on explicit keys can come from different inputs, and so share a place.
    unsorted = [items[text] for text in sorted(items)] if shape.origin == "key" else items.values()
    return sorted(unsorted, key=attrgetter("key.order"))


def unexplained(end: Item | None, items: dict[str, Item]) -> Item | None:
    if end is None or end.status == "completed":
        return None
    told = any(item.broken for item in items.values()) if end.broken else bool(items)
    return None if told else end


class Port(msgspec.Struct, eq=False):
    node: Node
    index: int
    edge: Edge
    upstream: Source
    source: str
    many: bool
    size: int | None
    items: dict[str, Item] = {}
    end: Item | None = None
    live: bool = True  # Its operator still listens.
    late: bool = False  # Its source had already given something when it joined.
    _fault: Item | None = None  # The edge's own first failure, with which it will end.
    _early: list[tuple[tuple[int, ...], int, Key, Item | None]] = []
    _held: int = 0
    _awaited: tuple[int, ...] | None = ()

    @property
    def keeps_keys(self) -> bool:
        return self.many and self.edge.take == "results" and self.edge.key is None

    def in_order(self) -> list[Item]:
        return in_order(self.items, self.node.admitted.inputs[self.index])

    def unexplained_end(self) -> Item | None:
        return unexplained(self.end, self.items)

    def shut(self) -> None:
        if self.live:
            self.live = False
            self.upstream.needed -= 1
            self.node.kernel.unfinished.pop(self, None)

    def feed(self, item: Item) -> None:
        """Take one of the source's items or messages."""
        if not self.live:
            return
        item = self._choose(item)
        if self.edge.take == "items" and item.status == "completed":
            self._flatten(item)
        else:
            self._pass(item)

    def announce(self, size: int) -> None:
        # Inputs that pair on an explicit key may have different keys, so their sizes say nothing of the pairs.
        if self.live and self.size is None and self.node.admitted.inputs[self.index].origin != "key":
            self.size = size
            self.node.kind.on_size(self.node, self)

    def close(self, end: Item) -> None:
        """Take the source's end, which for a single-valued source is also its item."""
        if not self.live:
            return
        take = self.edge.take
        if not self.many:
            end = self._filter(self._choose(end))
        elif take == "items" and not self.upstream.many:
            end = self._choose(end)
            if end.status == "completed" and (values := self.node.split(end.value)) is not None:
                self.announce(len(values))
                self.spread(end, values, 0)
                return
            if end.status == "completed":
                self._not_a_list(end)
        elif take == "failure":
            if end.broken and unexplained(end, self.upstream.outputs):
                self.feed(replace(end, key=Key("end", (len(self.items),))))
            end = Item(WHOLE, cause=end.cause)
        self.cut(end)

    def cut(self, end: Item) -> None:
        """End the input here."""
        if not self.many:
            self._deliver(end)
        while self._early:
            self._release()
        self.announce(len(self.items))
        if self.live:
            self.size = len(self.items)
            self.end = replace(self._fault, key=WHOLE) if self._fault and not end.broken else end
            self.shut()
            node = self.node
            node.open_inputs -= 1
            node.kernel.cause = end.cause
            node.kind.on_end(node, self)

    def _choose(self, item: Item) -> Item:
        edge = self.edge
        if edge.take == "failure":
            return item.holding(item.outcome(self.source)) if item.status in ("failed", "blocked") else _skip(item)
        if edge.branch is not None and item.status == "completed" and item.branch != edge.branch:
            return _skip(item)
        return item

    def _flatten(self, item: Item) -> None:
        values = self.node.split(item.value)
        if values is None:
            self._pass(self._not_a_list(item))
        elif values:
            self._pass_elements(item, values, range(len(values)))
        elif self.edge.ordered:
            self._resequence(item.key, None)

    def spread(self, whole: Item, values: list[Ref], start: int) -> None:
        """Deliver a single-valued source's list. A new generation needs all at once, to see what it can reuse."""
        stop = len(values) if self.node.generation else min(start + AT_ONCE, len(values))
        self._pass_elements(whole, values, range(start, stop))
        if stop == len(values):
            self.cut(whole)
        elif self.live:
            self.node.kernel.unfinished[self] = (whole, values, stop)

    def undelivered(self) -> list[Key]:
        """The keys of a long list's items that have yet to come."""
        whole, values, start = self.node.kernel.unfinished[self]
        return whole.key.children(len(values), range(start, len(values)))

    def _pass_elements(self, item: Item, values: list[Ref], indexes: range) -> None:
        plain = self.edge.key is None and self.edge.when is None and not self.edge.ordered
        take, cause = self._deliver if plain else self._pass, item.cause
        for key, index in zip(item.key.children(len(values), indexes), indexes, strict=True):
            take(Item(key, "completed", values[index], cause))

    def _not_a_list(self, item: Item) -> Item:
        return self._fail(item, "not_a_list", f"it takes the items of {self.source!r}, which gave no list")

    def _pass(self, item: Item) -> None:
        edge = self.edge
        if edge.key is not None:
            item = self._rekey(item, edge.key)
        item = self._filter(item)
        if edge.ordered:
            self._resequence(item.key, item)
        else:
            self._deliver(item)

    def _resequence(self, key: Key, item: Item | None) -> None:
        """With no item, the key only takes up its place in the order, as that of an empty list does."""
        self._held += 1
        heapq.heappush(self._early, (key.order, self._held, key, item))
        while self._early and self._is_awaited(self._early[0][0]):
            self._release()

    def _release(self) -> None:
        _, _, key, item = heapq.heappop(self._early)
        self._awaited = key.following
        if item:
            self._deliver(item)

    def _is_awaited(self, order: tuple[int, ...]) -> bool:
        awaited = self._awaited
        return awaited is not None and order[: len(awaited)] == awaited and not any(order[len(awaited) :])

    def _filter(self, item: Item) -> Item:
        when = self.edge.when
        if when is None or item.status != "completed" or self.node.test(item.value, when):
            return item
        return _skip(item)

    def _rekey(self, item: Item, field: str) -> Item:
        text = self.node.text(item.value, field) if item.status == "completed" else None
        if text and text not in self.items and all(text != held[2].text for held in self._early):
            return replace(item, key=replace(item.key, text=text))
        # Without a usable key it can pair with nothing, so it goes on under one that no field is likely to hold.
        item = replace(item, key=replace(item.key, text=f"{self.source}[{item.key.text}]"))
        if item.status != "completed":
            return item
        if text:
            return self._fail(item, "duplicate_key", f"two items of {self.source!r} have {text!r} in {field!r}")
        return self._fail(item, "missing_key", f"an item of {self.source!r} has no text or integer in {field!r}")

    def _fail(self, item: Item, code: str, message: str) -> Item:
        failed = Item(item.key, "failed", cause=item.cause, error=Failure(code, message, self.node.name))
        self._fault = self._fault or failed
        return failed

    def _deliver(self, item: Item) -> None:
        if self.live:
            while item.key.text in self.items:  # Keys are put together from agents' text, so two can come out alike.
                item = replace(item, key=replace(item.key, text=f"{item.key.text}'"))
            self.items[item.key.text] = item
            node = self.node
            node.kernel.cause = item.cause
            node.kind.on_item(node, self, item)
            if node.beats:
                node.keep_time()


def _skip(item: Item) -> Item:
    return Item(item.key, "skipped", cause=item.cause)
