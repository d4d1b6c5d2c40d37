"""The two things that the API changes: it passes on controls, and stores forks. It never runs an agent itself."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from fastapi import HTTPException
from pydantic import Field, StrictBool

from streamgraph.contract import Kind
from streamgraph.host import Host
from streamgraph.log import RunInfo, open_store
from streamgraph.projections import Report
from streamgraph.replay import Changes, Fork, Prospect, kinds_with
from streamgraph.vocabulary.controls import Control, Text
from streamgraph.vocabulary.errors import RunImported, RunSuspended
from streamgraph.vocabulary.grants import Grants
from streamgraph.vocabulary.outcomes import Actor, Receipt
from streamgraph.vocabulary.plans import Model, Name, PositiveCount

ANSWER_SECONDS = 20


class ForkRequest(Model):
    at: PositiveCount | None = None
    """The last position to inherit; by default, all up to the run's closing."""
    redo: Literal["failed"] | Annotated[tuple[Name | tuple[Name, Name], ...], Field(max_length=1000)] = ()
    """What failed; or these operators, and items given as operator and key."""
    reason: Text = ""
    dry_run: StrictBool = False
    """Say what would run, and store nothing."""


class Forked(Report, kw_only=True):
    id: str | None
    """Null for a dry run."""
    position: int
    """The last that it inherits."""
    prospects: list[Prospect]
    resumed: bool = False
    """If not, it is suspended until a host that has its code resumes it."""


class Steering:
    def __init__(self, db: str | os.PathLike[str], host: Host | None, kinds: Iterable[type[Kind]]) -> None:
        self._db, self._host, self._kinds = db, host, tuple(kinds)

    @property
    def possible(self) -> bool:
        """The store can be written."""
        if self._host or "://" in os.fspath(self._db):  # A database server says so only when it is tried.
            return True
        path = os.path.realpath(os.path.expanduser(self._db))
        return all(os.access(each, os.W_OK) for each in (path, os.path.dirname(path)))

    async def control(self, run: RunInfo, controls: Sequence[Control], key: str | None, actor: Actor) -> Receipt:
        """Raises `TimeoutError` if a coordinator lives but does not answer. The control then stays in its inbox."""
        self._check_changeable(run)
        # A host without agents or graphs adopts nothing: it only carries the control.
        async with contextlib.nullcontext(self._host) if self._host else Host(self._db, kinds=self._kinds) as host:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await (await host.get(run.id)).control(controls, key=key, actor=actor)

    async def fork(self, parent: RunInfo, request: ForkRequest, actor: Actor) -> Forked:
        self._check_changeable(parent)
        forked = await asyncio.to_thread(self._fork, parent.id, request, actor)
        if self._host and forked.id:
            with contextlib.suppress(RunSuspended):  # It lacks the code, and the fork says so.
                await self._host.resume(forked.id)
                forked.resumed = True
        return forked

    def _check_changeable(self, run: RunInfo) -> None:
        if run.imported:
            raise RunImported(run.id)
        if not self.possible:
            raise HTTPException(409, "the store is read-only; serve a copy that can be written")

    def _fork(self, parent: str, request: ForkRequest, actor: Actor) -> Forked:
        id = None if request.dry_run else os.urandom(6).hex()
        with open_store(self._db, write=id is not None) as store:
            fork = Fork(store, parent, request.at, kinds_with(self._kinds), Grants(), time.time())
            fork.change(Changes(redo=request.redo, reason=request.reason, actor=actor))
            if id:
                fork.store(store, id)
            return Forked(id=id, position=fork.position, prospects=fork.prospects())
