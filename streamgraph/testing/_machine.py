"""A host with its event loop taken out: the real kernel, scheduler and permits, moved one step at a time.

Its commit has two halves, `cycle` and `sync`, so that anything can happen between them. Agents do not run: each
attempt is a `Job` that does what it is told.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from streamgraph.host._permits import Holder, Permits
from streamgraph.kernel import Attempt, Continue, Interrupt, Kernel, Launch, Step, Verdicts, Wake
from streamgraph.log import Frame
from streamgraph.scheduler import Limits, Scheduler
from streamgraph.vocabulary import facts
from streamgraph.vocabulary.outcomes import Failure
from streamgraph.vocabulary.plans import OperatorSpec
from streamgraph.vocabulary.records import encode_records

if TYPE_CHECKING:
    from streamgraph.testing._world import World

RUN = "simulated"
WORKSPACE = "folder"
STOPPED = Failure("cancelled", "it stopped when told to")


class MemoryLog:
    """As much of a store as one run and its replay need."""

    def __init__(self) -> None:
        self.epoch = 0
        self.written: list[Frame] = []
        self.blobs: dict[bytes, bytes] = {}

    def frames(self, run: str) -> Iterator[Frame]:
        return iter(self.written)

    def blob(self, digest: bytes) -> bytes:
        return self.blobs[digest]


class Machine:
    """What outlasts a coordinator, short of a crash."""

    workspaces = {WORKSPACE: Path(WORKSPACE)}

    def __init__(self, world: World, limits: Limits) -> None:
        self.world = world
        self.scheduler = Scheduler(limits)
        self.jobs: list[Job] = []

    def now(self) -> float:
        return self.world.now

    def obstacle(self, *needs: object) -> None:
        """As a catalog, it has every agent."""

    def needs(self, spec: OperatorSpec) -> Mapping[str, float]:
        return spec.needs or {}


class Coordinator:
    kernel: Kernel
    id, owner = RUN, None
    gone = tentative = False
    executes = True
    wake: Wake | None = None

    def __init__(self, machine: Machine) -> None:
        self.engine = self.catalog = machine
        self.world = world = machine.world
        world.log.epoch = self.epoch = world.log.epoch + 1
        self.blobs: dict[bytes, bytes] = {}
        self.verdicts = Verdicts(self.fetch, self.blobs)
        self.permits = Permits(cast(Any, self))
        self.executions: dict[int, Job] = {}
        self.pending = False
        self.sealed: tuple[Step, Frame, dict[bytes, bytes]] | None = None

    def fetch(self, digest: bytes) -> bytes:
        return self.blobs.get(digest) or (self.sealed and self.sealed[2].get(digest)) or self.world.log.blob(digest)

    def apply(self, fact: facts.Fact) -> None:
        if not self.gone and not self.kernel.ended:
            self.pending = True
            self.kernel.apply(self.world.now, fact)

    def cycle(self) -> None:
        """Hand out permits, and seal what has piled up."""
        scheduler, now, kernel = self.engine.scheduler, self.world.now, self.kernel
        self.permits.ask(now)
        while self.executes and (grants := scheduler.grant(now)):
            for lane, count in grants:
                lane.tag.use(count, now)
        for lane, wait in scheduler.waits(now) if self.executes else ():
            lane.tag.report(wait)
        if self.pending:
            step = kernel.take()
            first, count = kernel.position - len(step.records) + 1, len(step.records)
            frame = Frame(first, count, facts.encode_inputs(step.inputs), encode_records(step.records))
            self.sealed, self.pending = (step, frame, self.blobs.copy()), False
            self.blobs.clear()

    def write(self) -> Step | None:
        """Make the sealed frame durable, unless another coordinator has claimed the run."""
        assert self.sealed
        (step, frame, blobs), self.sealed, log = self.sealed, None, self.world.log
        if self.epoch != log.epoch:
            return None
        log.written.append(frame)
        log.blobs.update(blobs)
        self.world.committed(step.records)
        return step

    def sync(self) -> None:
        """Commit, then act."""
        step = self.write()
        if step is None or self.world.audit.ended:
            self.drop()
            return
        launched = []
        for command in step.commands if self.executes else ():
            if isinstance(command, Launch):
                launched.append(Job(self, command.attempt))
            elif isinstance(command, Wake):
                self.wake = command
            elif isinstance(command, Interrupt | Continue) and (job := self.executions.get(command.attempt.id)):
                job.waiting = False
                job.interrupted |= isinstance(command, Interrupt)
        for job in launched:
            if job.attempt.fenced:
                job.finish(facts.Failed(job.attempt.id, STOPPED, not_performed=not job.attempt.reconciling))
            else:
                self.world.audit.called(job.attempt, self.fetch)

    def halt(self) -> None:
        """Disown its work, which keeps its permits until it has stopped."""
        self.executes = False
        for job in self.executions.values():
            job.reports, job.interrupted, job.waiting = False, True, False
        self.permits.withdraw()

    def drop(self) -> None:
        self.gone, self.sealed = True, None
        self.halt()


class Job(Holder):
    """One attempt, from its launch until its agent has really stopped."""

    reports = True
    interrupted = waiting = False
    announced = 0  # The position of the `EffectCommitted` record that it waits for before it acts.
    performed = False

    def __init__(self, coordinator: Coordinator, attempt: Attempt) -> None:
        super().__init__(coordinator.permits, attempt)
        self.coordinator = coordinator
        self.place = (attempt.node.name, attempt.work.key.text)
        coordinator.executions[attempt.id] = self
        coordinator.engine.jobs.append(self)

    def report(self, fact: facts.Fact) -> None:
        if self.reports or isinstance(fact, facts.Used):
            self.coordinator.apply(fact)

    def lend(self, fact: facts.Stalled | facts.PermissionAsked | facts.Paced) -> None:
        if not self.waiting and not self.attempt.fenced:
            self.report(fact)
            if self.attempt.lent and self.reports:
                self.waiting = True
                self._release(keep_workspace=True)

    def abandon(self) -> None:
        self.report(facts.Abandoned(self.attempt.id))
        self.reports = False
        self.coordinator.executions.pop(self.attempt.id, None)
        self._release(keep_workspace=True)

    def finish(self, fact: facts.Succeeded | facts.Failed) -> None:
        coordinator, seat = self.coordinator, self.seat
        machine = coordinator.engine
        self.report(fact)
        self.settle_tokens()
        if not self._release(keep_workspace=False):
            machine.scheduler.release_exclusive(seat.lane)
        coordinator.executions.pop(self.attempt.id, None)
        machine.jobs.remove(self)
        seat.executions -= 1
        if not seat.executions:
            coordinator.permits.vacate(seat)

    def _release(self, *, keep_workspace: bool) -> bool:
        held, self.holds_permits = self.holds_permits, False
        if held:
            self.coordinator.engine.scheduler.release(self.seat.lane, keep_exclusive=keep_workspace)
        return held
