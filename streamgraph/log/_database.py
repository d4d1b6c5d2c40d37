"""What the store needs of a database. All else is written once, in SQL that both kinds understand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from streamgraph.log._contract import Standing
from streamgraph.log._format import Columns
from streamgraph.vocabulary.errors import StoreDamaged, StoreError

T = TypeVar("T")

BATCH_ROWS = 500


class Payload(NamedTuple):
    digest: bytes
    base: bytes | None
    content: bytes


class Entry(msgspec.Struct, gc=False):
    """One run's part of a commit."""

    run: str
    expected: bytes | None
    """The run's cell as this host knows it, or `None` for a new run. It has the holder and the epoch: the fence."""
    index: int
    """Where the cells go. The first replaces the end mark, and the last is the new one."""
    cells: list[bytes] = []
    columns: Columns | None = None
    """The run's row, if that is new or changes."""
    labels: list[tuple[str, str]] = []
    payloads: list[Payload] = []
    letters: list[int] = []


class Database(ABC):
    """A connection. Every method reports a fault as `StoreError`."""

    name: str
    """What messages call the store. It holds no secret."""
    host = ""
    """Empty for a reader."""
    remote: bool
    for_update: str
    """What makes a SELECT keep its rows from changing until the transaction ends."""

    @abstractmethod
    def rows(self, query: str, *parameters: object) -> list[Any]:
        """Run a statement with parameters written as `?` or `?1`. Text may come back as bytes."""

    @abstractmethod
    def cells(self, keys: range, most_bytes: int) -> list[object]:
        """The first frame cells in a range of keys, of about this size in all."""

    @abstractmethod
    def write(self, entries: Sequence[Entry]) -> set[str]:
        """Store the entries durably, or else none of them, and return the runs that are not as `expected`."""

    @abstractmethod
    def transact(self, work: Callable[[], T], exclusive: Literal["blobs", "ledger"] | None = None) -> T:
        """Do the work in one durable transaction, as the only writer of the `exclusive` table.

        It may be tried several times, but takes effect once. A host that it finds not to be live stays dead.
        """

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Let every read in the block see one state."""

    @abstractmethod
    def live_hosts(self) -> set[str]: ...

    @abstractmethod
    def standing(self) -> Standing: ...

    @abstractmethod
    def changed(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def at_once(self) -> AbstractContextManager[bool]:
        """One transaction for every `write` in the block, if that takes no waiting. It gives whether it does not."""
        return nullcontext(False)

    def scrub(self) -> None:  # noqa: B027
        """Rid the files of deleted content, unless that is a server's business."""

    def faults(self) -> list[str]:
        """What is wrong beneath the tables, as far as a client can tell."""
        return []

    def value(self, query: str, *parameters: object) -> Any:
        """Return the first column of the first row, or `None`."""
        rows = self.rows(query, *parameters)
        return rows[0][0] if rows else None

    def rows_for(self, query: str, items: Sequence[tuple[object, ...]]) -> list[Any]:
        """Run a statement on a table of items, which it calls `given`, with `column1` and so on. It goes in batches."""
        rows = []
        for first in range(0, len(items), BATCH_ROWS):
            batch = items[first : first + BATCH_ROWS]
            marks = ", ".join([f"({', '.join('?' * len(batch[0]))})"] * len(batch))
            rows += self.rows(f"WITH given AS (VALUES {marks}) {query}", *chain.from_iterable(batch))
        return rows

    def damaged(self, what: str) -> StoreDamaged:
        return damaged(self.name, what)

    def require_writer(self) -> None:
        if not self.host:
            raise StoreError(f"the store {self.name} was opened for reading. Open it with write=True to change it.")

    def check_format(self, version: int, ours: int) -> None:
        if version > ours:
            raise StoreError(
                f"the store {self.name} has format {version}, from a newer streamgraph. "
                f"This one reads format {ours}: upgrade it."
            )
        if version != ours:
            raise self.damaged(f"its format is given as {version}")


def damaged(store: str, what: str) -> StoreDamaged:
    return StoreDamaged(f"the store {store} is damaged: {what}. Restore it from a backup, or use a new store.")


def closed(store: str) -> StoreError:
    return StoreError(f"the store {store} has been closed. Open it again.")


def bad_text(store: str, fault: UnicodeEncodeError) -> StoreError:
    return StoreError(f"the store {store} cannot hold the text {fault.object!r}. Use valid Unicode.")
