"""An operator at run time: the handle that its kind holds, and the stream that it gives.

A node keeps all that it has given in its present generation, so that a reader who joins late gets the same stream.
Once it has ended, every call from its kind is ignored: a failure policy can end it in the middle of a hook.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from streamgraph.admission import Admitted
from streamgraph.contract import NOTHING, WHOLE, Failure, Item, Key, Predicate, Ref, list_of
from streamgraph.kernel import _advice, _closing, _work
from streamgraph.kernel._flow import Flow
from streamgraph.kernel._lifecycle import PERSON, Work
from streamgraph.kernel._ports import Port, in_order
from streamgraph.kernel._questions import Terms
from streamgraph.values import stow
from streamgraph.vocabulary.outcomes import POLICY, Actor
from streamgraph.vocabulary.records import ITEM_RECORDS, TERMINAL_RECORDS, Record

if TYPE_CHECKING:
    from streamgraph.kernel._generations import History
    from streamgraph.kernel._kernel import Kernel


class Source:
    """Anything that an edge can read: an operator, the run's input, or a value put in an input's place."""

    many = False
    end: Item | None = None
    size: int | None = None
    needed = 0  # Readers that still listen.

    def __init__(self, kernel: Kernel, name: str) -> None:
        self.kernel = kernel
        self.name = name
        self.readers: dict[Port, None] = {}
        self.outputs: dict[str, Item] = {}
        self.messages: list[Item] = []

    def backlog(self, port: Port) -> list[tuple[int, Callable[[Any], None], Any]]:
        """What a new reader has missed, each piece with the position at which it happened."""
        events: list[tuple[int, Callable[[Any], None], Any]] = []
        if self.size is not None and port.edge.take == "results":
            events.append((0, port.announce, self.size))
        for item in self.messages if port.edge.take == "messages" else self.outputs.values():
            events.append((item.cause, port.feed, item))
        if self.end:
            events.append((self.end.cause, port.close, self.end))
        return events


class Node(Source):
    # These last across generations.
    generation = 0
    opened_by = 0  # The revision or new generation, if any, that is a cause of all its work.
    started = False  # An agent or a person has been put to work.
    excused = False  # A control took away its readers, and with them the run's interest in its failure.
    accepted = False  # A control has accepted failures among its items, which later generations will meet again.
    supervisors_own = False  # The supervisor added or redefined it.
    history: History | None = None
    beats: frozenset[int] = frozenset()  # After how many items its kind's timer has fired.
    overrides: dict[int, Source] | None = None
    advice: tuple[_advice.Advice, ...] = ()

    def __init__(self, kernel: Kernel, admitted: Admitted) -> None:
        super().__init__(kernel, admitted.spec.name)
        self.flow = Flow(self, admitted.spec.priority)
        self.reset(admitted)

    def reset(self, admitted: Admitted) -> None:
        self.admitted = admitted
        self.spec = spec = admitted.spec
        self.kind = admitted.kind()
        self.options = admitted.options
        self.many = admitted.shape.many
        self.agent_count = len(admitted.effects)
        self.partial = admitted.on_failure == "partial" or self.accepted
        self.accepting = False
        self.unneeded = False  # It was cancelled for that reason, so it can be revived.
        self.inputs: list[Port] = []
        self.open_inputs = len(spec.inputs)
        self.works: dict[str, Work] = {}  # The latest step for each key.
        self.unwanted: set[str] | None = None  # Keys whose results nobody needs any more.
        self.pending = 0
        self.counts: dict[str, int] = {}
        self.errors: list[Failure] = []  # The first few.
        self.awaited = False  # It counts towards the kernel's `unsettled`.
        self.timer = 0
        self.fresh: tuple[Item, Record] | None = None  # The result that its kind is being told of.
        self.accounts = self.kernel.budgets.accounts_of(admitted)

    def open(self) -> None:
        """Connect to the sources and start the kind. A finalizer waits until the run closes."""
        kernel, spec = self.kernel, self.spec
        if spec.finalizer and not kernel.conclusion:
            return
        if spec.finalizer or not spec.detached:
            self.awaited = True
            kernel.unsettled += 1
        else:
            kernel.has_detached = True
        missed = []
        for index, edge in enumerate(spec.inputs):
            many = self.admitted.inputs[index].many
            if self.overrides and index in self.overrides:
                upstream = self.overrides[index]
                edge = edge.model_copy(update={"take": "items" if many else "results", "branch": None})
            else:
                upstream = kernel.source(edge.source)
            self.inputs.append(port := Port(self, index, edge, upstream, many))
            missed += upstream.backlog(port)
        self.kind.on_start(self)
        if missed:
            kernel.queue.extend((action, what) for _, action, what in sorted(missed, key=lambda event: event[0]))

    @property
    def in_background(self) -> bool:
        """Whether it is detached, and so is everything that depends on it, and it holds nothing back."""
        found, stack = {self}, [self]
        while stack:
            node = stack.pop()
            if not node.spec.detached or node.flow.pressing:
                return False
            stack += (readers := {port.node: None for port in node.readers if port.live and port.node not in found})
            found.update(readers)
        return True

    @property
    def value(self) -> Ref:
        """Its result as one value."""
        if not self.many or (self.end and self.end.status == "skipped"):
            return self.end.value if self.end else NOTHING
        values = [item.value for item in in_order(self.outputs) if item.status == "completed"]
        return stow(list_of(values), self.kernel.verdicts.blobs)

    def cancel(self, why: str, actor: Actor | None = None) -> None:
        """End as cancelled, and stop the work upstream that nobody else needs."""
        self.abandon(why, actor)
        self.release_inputs()

    def abandon(self, why: str, actor: Actor | None) -> None:
        self._conclude(Item(WHOLE, "cancelled", error=Failure("cancelled", why, self.name)), actor)

    def publish_message(self, message: Item) -> None:
        message = replace(message, key=Key.at(len(self.messages), message.key.text))
        self.messages.append(message)
        self.kernel.queue.extend((port.feed, message) for port in self.readers if port.edge.take == "messages")

    def keep_time(self) -> None:
        """A new generation gets its old inputs all at once, so fire its timer where time did before."""
        if self.generation and self.timer and not self.end and self._arrivals() in self.beats:
            self.set_timer(None)
            self.kind.on_timer(self)

    def stop_item(self, request: tuple[Key, int]) -> None:
        key, self.kernel.cause = request
        if self.end:
            return
        self.unwanted = self.unwanted or set()
        if key.text not in self.unwanted and self.admitted.kind.strict:
            self.release_inputs(key)
        self.unwanted.add(key.text)
        _work.cancel(self, _work.select(self, key.text), "nothing needs it any more", keep=False)

    def _arrivals(self) -> int:
        return sum(len(port.items) for port in self.inputs)

    # The operator contract.

    def run(
        self,
        key: Key,
        arguments: Sequence[Ref],
        causes: Sequence[Item],
        *,
        step: int = 0,
        agent: int = 0,
        required: bool = False,
        isolated: bool = False,
    ) -> None:
        if not 0 <= agent < self.agent_count:
            raise ValueError(f"operator {self.name!r} has no agent number {agent}")
        positions = self._causes(causes)
        if self.opened_by and self.opened_by not in positions:
            positions += (self.opened_by,)
        work = Work(key, step, agent, tuple(arguments), positions, self.generation, required, isolated)
        _work.declare(self, work)

    def ask(
        self,
        subject: Item,
        *,
        prompt: str | None = None,
        approvers: Sequence[str] = (),
        deadline: float | None = None,
        default: Literal["approve", "reject"] | None = None,
    ) -> None:
        step = self.works[subject.key.text].step + 1 if subject.key.text in self.works else 0
        work = Work(subject.key, step, PERSON, (subject.value,), self._causes([subject]), self.generation)
        _work.declare(self, work, Terms("gate", prompt, tuple(approvers), deadline, default))

    def give(self, item: Item, causes: Sequence[Item] = (), **notes: Any) -> None:
        if self.end:
            return
        if (
            self.spec.output and not self.agent_count and item.status == "completed"
        ):  # An agent's is checked by the host.
            misfit = self.kernel.verdicts.misfit(item.value, self.spec.output)
            item = item.failing("invalid_output", misfit) if misfit else item
        if not self.many and self.accepting and item.broken:
            item = Item(WHOLE, "skipped", cause=item.cause)
        item = self._publish(item, causes, notes) if self.many else self._conclude(item, causes=causes, notes=notes)
        if item.status == "failed" and not self.accepting:
            self._apply_policy(item)

    def expect(self, count: int) -> None:
        if not self.end and self.size is None:
            self.size = count
            self.kernel.record("ItemsExpected", self.name, (self.kernel.cause,), data={"count": count})
            self.kernel.queue.extend((port.announce, count) for port in self.readers if port.edge.take == "results")

    def finish(self, *, tolerant: bool = False) -> None:
        counts = self.counts
        ends = [] if tolerant and self.outputs else [port.end for port in self.inputs if port.end]
        broken = next((end for end in ends if end.broken), None)
        if self.accepting or (self.partial and "completed" in counts):
            end = Item(WHOLE)
        elif "failed" in counts:
            end = self._failure()
        elif broken:
            end = broken.tombstone(WHOLE)
        elif self.partial and "blocked" in counts:
            end = Item(WHOLE, "blocked", error=self.errors[0])
        elif "completed" not in counts and any(end.status == "skipped" for end in ends):
            end = Item(WHOLE, "skipped")
        else:
            end = Item(WHOLE)
        self._conclude(end)

    def abort(self, end: Item) -> None:
        if self.many:
            self._conclude(replace(end, key=WHOLE))
        else:
            self.give(end)

    def release_inputs(self, key: Key | None = None) -> None:
        kernel = self.kernel
        for port in self.inputs:
            if key is None:
                port.shut()
            upstream = port.upstream
            if not isinstance(upstream, Node) or upstream.end or upstream.name == kernel.topology.output:
                continue
            if key is None:
                kernel.queue.append((upstream._stop_if_unneeded, kernel.position))
            elif (
                upstream.needed == 1
                and port.keeps_keys
                and upstream.admitted.shape.origin == self.admitted.shape.origin
            ):
                kernel.queue.append((upstream.stop_item, (key, kernel.position)))
        if key is None:
            self.open_inputs = 0

    def set_timer(self, seconds: float | None) -> None:
        kernel, cause = self.kernel, self.kernel.cause

        def fire() -> None:
            kernel.cause, self.timer = cause, 0
            self.beats |= {self._arrivals()}
            self.kind.on_timer(self)

        kernel.timers.clear(self.timer)
        self.timer = 0
        if seconds is not None and not self.end:
            self.timer = kernel.timers.set(kernel.now + seconds, fire, moving=True)

    def report_verdict(self, item: Item, verdict: str) -> None:
        data = {"verdict": verdict}
        self.kernel.record("VerdictReached", self.name, self._causes([item]), key=item.key.text or None, data=data)

    def test(self, value: Ref, predicate: Predicate) -> bool:
        return self.kernel.verdicts.test(value, predicate)

    def pick(self, value: Ref, path: str = "") -> Ref | None:
        return self.kernel.verdicts.pick(value, path)

    def split(self, value: Ref) -> list[Ref] | None:
        return self.kernel.verdicts.split(value)

    def text(self, value: Ref, path: str = "") -> str | None:
        return self.kernel.verdicts.text(value, path)

    def fingerprint(self, value: Ref) -> str:
        return self.kernel.verdicts.fingerprint(value)

    # Giving and ending.

    def _causes(self, items: Sequence[Item]) -> tuple[int, ...]:
        if len(items) == 1:
            return (items[0].cause or self.kernel.cause,)
        return tuple({item.cause: None for item in items if item.cause}) or (self.kernel.cause,)

    def _record(
        self, item: Item, causes: Sequence[Item], notes: dict[str, Any] | None, actor: Actor | None, terminal: bool
    ) -> Item:
        """Record an item or the end, and give it back with that record as its cause."""
        kernel = self.kernel
        type = (TERMINAL_RECORDS if terminal else ITEM_RECORDS)[item.status]
        if self.fresh and self.fresh[0] is item and item.cause == kernel.position:
            # The usual case is a result passed on as it is. One record then serves for both, which saves a third.
            record = self.fresh[1]
            record.type = type
        else:
            error = item.error
            if item.status == "failed" and not (error and error.operator):
                error = replace(error or Failure("failed", "failed"), operator=self.name, key=item.key.text or None)
            has_value = item.status == "completed" and not (terminal and self.many)
            value = stow(item.value, kernel.verdicts.blobs) if has_value else None
            fields = {"key": item.key.text or None, "status": item.status, "value": value, "error": error}
            record = kernel.record(type, self.name, self._causes(causes or [item]), actor=actor, **fields)
            branch = item.branch if self.admitted.shape.branches else self.admitted.branch
            item = Item(item.key, item.status, value or NOTHING, record.position, error, branch)
        if item.branch:
            notes = {**(notes or {}), "branch": item.branch}
        if notes:
            record.data = {**(record.data or {}), **notes}
        return item

    def _publish(
        self, item: Item, causes: Sequence[Item] = (), notes: dict[str, Any] | None = None, actor: Actor | None = None
    ) -> Item:
        text = item.key.text
        if not text or text in self.outputs:
            raise ValueError(f"operator {self.name!r} must give each item a key of its own, but used {text!r}")
        self.outputs[text] = item = self._record(item, causes, notes, actor, False)
        self.counts[item.status] = self.counts.get(item.status, 0) + 1
        if item.error and item.status != "cancelled":
            self.errors = sorted([*self.errors, item.error], key=lambda error: error.operator != self.name)[:3]
        for port in self.readers:
            if port.edge.take != "messages":
                self.kernel.queue.append((port.feed, item))
        return item

    def _conclude(
        self,
        end: Item,
        actor: Actor | None = None,
        causes: Sequence[Item] = (),
        notes: dict[str, Any] | None = None,
    ) -> Item:
        if self.end:
            return self.end
        kernel = self.kernel
        if self.pending or self.history:
            for key in _work.withdraw_all(self):
                if self.many and key.text not in self.outputs:
                    error = Failure("cancelled", end.error.message if end.error else "not needed", self.name, key.text)
                    self._publish(Item(key, "cancelled", error=error), actor=actor)
        if self.many:
            notes = {"items": dict(self.counts)}
        self.end = end = self._record(end if end.key is WHOLE else replace(end, key=WHOLE), causes, notes, actor, True)
        self.retire()
        if self.advice:
            _advice.report_undelivered(self)
        for port in self.readers:
            kernel.queue.append((port.close, end))
        return end

    def retire(self) -> None:
        """Stop listening and waiting, at the end of a generation."""
        kernel = self.kernel
        self.accepted |= self.accepting
        for port in self.inputs:
            port.shut()
        if self.timer:
            kernel.timers.clear(self.timer)
        if self.awaited:
            self.awaited = False
            kernel.unsettled -= 1
        kernel.demands[self] = None

    def _failure(self) -> Item:
        failed = self.counts["failed"]
        errors = [error for error in self.errors if error.operator == self.name]
        details = "; ".join(f"[{error.key}] {error.message}" for error in errors) + ("; ..." if failed > 3 else "")
        message = f"{failed} of {self.size or len(self.outputs)} items failed: {details}"
        return Item(WHOLE, "failed", error=Failure(errors[0].code if errors else "failed", message, self.name))

    def _apply_policy(self, failed: Item) -> None:
        limit, fast = self.spec.max_failures, self.admitted.on_failure == "fail_fast"
        self.kernel.cause = failed.cause
        if self.many and (fast or (limit is not None and self.counts["failed"] > limit)):
            self._conclude(self._failure(), POLICY)
        if fast:
            _closing.close(self.kernel, _closing.failure([failed.error] if failed.error else []), POLICY)

    def _stop_if_unneeded(self, cause: int) -> None:
        if not self.end and not self.needed:
            self.kernel.cause = cause
            self.unneeded = True
            self.cancel("nothing needs it any more")
