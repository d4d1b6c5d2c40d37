"""The store, as an event loop uses it.

Writes go through one thread and reads through another, so that a reader never delays a commit. A third looks for what
other processes have done, and wakes the loop only if there is something.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from streamgraph.log import Store, open_store
from streamgraph.runtimes import Threads
from streamgraph.vocabulary.errors import StoreError

T = TypeVar("T")

POLL_SECONDS = 0.02
ROLL_CALL_SECONDS = 0.25  # A death leaves no mark in the store, so it has to be asked after.
CACHE_BYTES = 64 * 2**20


class Storage:
    def __init__(self, db: str | os.PathLike[str]) -> None:
        self.db = db
        self.closed = False
        self._writing, self._reading = Threads("write", limit=1), Threads("read", limit=1)
        self._write_lock, self._blob_lock = threading.Lock(), threading.Lock()
        self._stopped = threading.Event()
        self._stores: list[Store] = []
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()
        self._cached_bytes = 0

    async def open(self, on_change: Callable[[bool], None]) -> None:
        await self._writing.call(self._open)
        self.host = self._writer.host
        threading.Thread(target=self._watch, args=(on_change,), name="streamgraph-watch", daemon=True).start()

    def _open(self) -> None:
        self._stores.extend(open_store(self.db, write=write) for write in (True, False, False))
        self._writer, self._reader, self._blobs = self._stores

    def submit(self, job: Callable[[Store], Any], done: Callable[[Any, BaseException | None], None]) -> None:
        self._writing.submit(lambda: self._write(job), done)

    def write(self, job: Callable[[Store], T]) -> asyncio.Future[T]:
        if self.closed:
            raise StoreError("this host has been left; open another to change the store")
        return self._writing.call(self._write, job)

    async def read(self, job: Callable[[Store], T]) -> T:
        """Handles outlive their host, so this works after `close` too."""
        if self.closed:
            with contextlib.closing(Threads("read")) as threads:
                return await threads.call(self.read_apart, job)
        return await self._reading.call(job, self._reader)

    def read_apart(self, job: Callable[[Store], T]) -> T:
        """Read on the calling thread, with a connection of its own."""
        with open_store(self.db) as store:
            return job(store)

    def fetch(self, digest: bytes) -> bytes:
        """A payload, from any thread. Nearly all were written a moment ago, and come from memory."""
        if (blob := self._cache.get(digest)) is not None:
            return blob
        with self._blob_lock:
            blob = self.read_apart(lambda store: store.blob(digest)) if self.closed else self._blobs.blob(digest)
        self.remember({digest: blob})
        return blob

    def remember(self, blobs: dict[bytes, bytes]) -> None:
        with self._blob_lock:
            for digest, blob in blobs.items():
                if digest not in self._cache:
                    self._cache[digest] = blob
                    self._cached_bytes += len(blob)
            while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])

    def forget(self) -> None:
        with self._blob_lock:
            self._cache.clear()
            self._cached_bytes = 0

    async def close(self) -> None:
        self.closed = True
        self._stopped.set()
        await self._reading.call(lambda: None)
        await self._writing.call(self._close)
        self._reading.close()
        self._writing.close()
        self.forget()

    def _close(self) -> None:
        with self._write_lock, self._blob_lock, contextlib.ExitStack() as stack:
            for store in self._stores:  # The writer closes last, and tidies up.
                stack.callback(store.close)

    def _write(self, job: Callable[[Store], T]) -> T:
        with self._write_lock:
            return job(self._writer)

    def _watch(self, on_change: Callable[[bool], None]) -> None:
        hosts, roll_call, unaccounted = {self.host}, 0.0, True
        while not self._stopped.wait(POLL_SECONDS):
            # A store that cannot be read now fails the next commit too, which is where that is reported.
            with contextlib.suppress(StoreError), self._write_lock:
                if self._stopped.is_set():
                    return
                before, changed = hosts, self._writer.changed()
                if time.monotonic() >= roll_call:
                    hosts, roll_call = self._writer.live_hosts(), time.monotonic() + ROLL_CALL_SECONDS
                    # A host can come, write and die between two roll calls.
                    changed, unaccounted = changed or unaccounted, changed
                else:
                    unaccounted |= changed
                if changed or hosts != before:
                    try:
                        self._writing.loop.call_soon_threadsafe(on_change, bool(before - hosts))
                    except RuntimeError:  # The loop ended without leaving the host.
                        return
