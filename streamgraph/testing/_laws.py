"""`check_operator`: the laws that every kind owes, tried on random inputs in random orders."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from random import Random
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from streamgraph.contract import Kind, Outcome, encode
from streamgraph.operators import KINDS
from streamgraph.testing import _hash_seeds, _trials
from streamgraph.testing._audit import PROGRESS
from streamgraph.testing._bench import END, SUBJECT, Bench, Feed, Trial
from streamgraph.testing._errors import LawBroken, as_broken, require
from streamgraph.testing._story import shrink
from streamgraph.testing._watched import watched
from streamgraph.testing._world import REPLAYS, Move
from streamgraph.values import plain
from streamgraph.vocabulary.errors import BadValue, PlanRejected, StreamgraphError

DETERMINISTIC = "it is deterministic"
ENDS = "it ends once its inputs have ended"
CRASHES = "a crash anywhere changes nothing"
ANY_ORDER = "the order of arrival does not matter"
AGREES = "it agrees with the reference"

CRASHES_A_RUN = 8  # Work that is lost ten times fails, which is no fault of its kind's.
MOST_FAILURES = 3  # Shrinking can get stuck, so the shortest story of a few is told.
TRIES = 200  # At a trial that admission accepts.

Cardinality = Literal["one", "many"]


class Case(msgspec.Struct):
    """What a reference function is given."""

    options: Any
    """An instance of the kind's `Options`."""
    agents: Sequence[Callable[..., Any]]
    """Plain functions, which may raise."""
    inputs: list[Feed]
    """Each has `.many`, `.items` (outcomes in item order), `.keys` and `.end` (its final status)."""
    history: list[tuple[int | None, str]]
    """In order: the input's index and the key of every item, and `None` and the key of every result of an agent's."""

    @property
    def arrivals(self) -> list[tuple[int, str]]:
        """The items of `history`."""
        return [(index, key) for index, key in self.history if index is not None]


def check_operator(
    kind: type[Kind] | str,
    *,
    options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    inputs: Sequence[Cardinality] | None = None,
    values: Sequence[Any] = _trials.SAMPLES,
    results: Sequence[Any] | None = None,
    agents: Sequence[Callable[..., Any]] | None = None,
    order_independent: bool = False,
    reference: Callable[[Case], Any] | None = None,
    examples: int = 100,
    max_steps: int = 300,
    hash_seeds: int = 2,
    seed: int | None = None,
) -> None:
    """Property-test a kind, or a built-in one by name. Raises `LawBroken`, with a shrunk story.

    What is left out is generated: `options` (one mapping, or several to choose from) from their types, and `inputs`
    within the kind's bounds. Inputs carry `values`. Agents answer with any of `results` (by default `values`) or
    raise, unless `agents` gives plain functions. An operator that needs more than `max_steps` results and timers after
    its last input counts as never ending. `seed` runs that one example only. A kind at the top level of a module is
    also replayed in `hash_seeds` new processes, which import that module.

    `reference(case)` gives the value that the operator should, or for a many-valued one a dict of them by key. An
    `Outcome` in a value's place stands for that status, and an agent's exception that it lets through for a failure.
    """
    __tracebackhide__ = True  # For pytest: the story says more than this frame.
    given: dict[str, Any] = {
        "options": options,
        "inputs": inputs,
        "values": values,
        "results": results,
        "agents": agents,
    }
    given |= {"order_independent": order_independent, "reference": reference, "max_steps": max_steps}
    check = _Check(_kind_of(kind), **given)
    if examples < 1:
        raise BadValue(f"`examples` must be 1 or more, but is {examples!r}")
    tried = ((each, check.example(each)) for each in (range(examples) if seed is None else [seed]))
    failures = list(islice(((each, broken) for each, broken in tried if broken), MOST_FAILURES))
    if failures := failures or check.under_other_hash_seeds(hash_seeds):
        example, broken = min(failures, key=lambda failure: str(failure[1]).count("\n"))
        defaults = check_operator.__kwdefaults__ or {}
        changed = [f"{name}={_source(it)}" for name, it in given.items() if it != defaults[name]]
        broken.reproduce = f"check_operator({', '.join([_source(kind), *changed, f'seed={example}'])})"
        if "<lambda>" in broken.reproduce:
            broken.reproduce = f"add seed={example} to the call"
        raise broken
    if agents and check.raised and not check.answered and seed is None:
        message = f"every call of an agent raised, as with {check.raised!r}, so only failures were tested"
        raise BadValue(f"{message}; give `values` that the agents accept") from check.raised


def _kind_of(kind: object) -> type[Kind]:
    found = KINDS.get(kind) if isinstance(kind, str) else kind
    if not (isinstance(found, type) and issubclass(found, Kind) and hasattr(found, "name")):
        raise BadValue(f"{kind!r:.80} is not a kind; give a subclass of `Kind` with a `name`, or one of {[*KINDS]}")
    return found


def _source(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_source, value))}]"
    return getattr(value, "__name__", None) or repr(value)


class _Check:
    answered = False
    raised: Exception | None = None

    def __init__(
        self,
        kind: type[Kind],
        options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
        inputs: Sequence[Cardinality] | None,
        values: Sequence[Any],
        results: Sequence[Any] | None,
        agents: Sequence[Callable[..., Any]] | None,
        order_independent: bool,
        reference: Callable[[Case], Any] | None,
        max_steps: int,
    ) -> None:
        self.unwatched, self.kind = kind, watched(kind)
        self.played: dict[int, Bench] = {}
        self.options = [options] if isinstance(options, Mapping) else options
        self.inputs, self.agents, self.max_steps = inputs, agents, max_steps
        self.order_independent, self.reference = order_independent, reference
        self.values = [_as_data(value) for value in values]
        self.results = self.values if results is None else [_as_data(result) for result in results]
        if not (self.values and self.results) or self.options == []:
            raise BadValue("`values`, `results` and a list of `options` each need something to choose from")
        if not set(inputs or ()) <= {"one", "many"}:
            raise BadValue(f"`inputs` says 'one' or 'many' for each input, but is {inputs!r:.80}")

    def example(self, seed: int) -> LawBroken | None:
        random = Random(seed)
        self.played[seed] = bench = self._admitted_bench(random)
        broken = self._judge(bench, _trials.random_moves(random, bench, steering=seed % 3 == 2))
        self.answered, self.raised = self.answered or bench.answered, bench.raised or self.raised
        trial = replace(bench.trial, moves=bench.moves[: _trials.MOST_MOVES])
        return broken and shrink(trial, broken, self._simpler, self._test)

    def under_other_hash_seeds(self, count: int) -> list[tuple[int, LawBroken]]:
        """The examples that do not replay there. They are not shrunk, as each try would take a process."""
        return [
            (seed, LawBroken(DETERMINISTIC, f"with PYTHONHASHSEED={hash_seed}, {difference}", bench.story()))
            for hash_seed in (range(1, count + 1) if _hash_seeds.is_importable(self.unwatched) else ())
            for (seed, bench), difference in zip(
                self.played.items(),
                _hash_seeds.divergences(self.unwatched, [*self.played.values()], hash_seed),
                strict=True,
            )
            if difference
        ]

    def _admitted_bench(self, random: Random) -> Bench:
        rejections = []
        for _ in range(TRIES):
            try:
                return Bench(self.kind, self._trial(random))
            except PlanRejected as rejection:
                rejections.append(rejection.violations)
        why = "".join(f"\n  {violation.message}" for violation in min(rejections, key=len))
        raise StreamgraphError(
            f"no operator of kind {self.kind.name!r} could be admitted:{why}\n"
            "Pass `options`, `inputs` or `agents` that suit it."
        )

    def _trial(self, random: Random) -> Trial:
        kind, faults = self.kind, random.choice((0.0, 0.3))
        options = dict(random.choice(self.options)) if self.options else _trials.random_options(random, kind)
        shapes: Sequence[str] | None = self.inputs
        if shapes is None:
            shapes = [random.choice(("one", "many")) for _ in range(_trials.count_within(random, kind.inputs))]
        agents = self.agents
        if agents is None:
            count, flaky = _trials.count_within(random, kind.agents), random.random() < 0.5
            agents = [_trials.StandIn(self.results, random.getrandbits(32), flaky) for _ in range(count)]
        return Trial(options, agents, [_trials.random_feed(random, self.values, it == "many", faults) for it in shapes])

    def _simpler(self, trial: Trial) -> Iterator[Trial]:
        if self.inputs is None and trial.feeds:
            yield replace(trial, feeds=trial.feeds[:-1])
            yield replace(trial, feeds=trial.feeds[1:])
        if self.options is None:
            yield from (replace(trial, options=each) for each in _trials.smaller_options(trial.options, self.kind))
        yield from _trials.simpler(trial, self.values[0])

    def _test(self, trial: Trial) -> LawBroken | None:
        try:
            return self._judge(Bench(self.kind, trial), trial.moves)
        except PlanRejected:
            return None

    def _judge(self, bench: Bench, moves: Iterable[Move]) -> LawBroken | None:
        try:
            self._play(bench, moves, DETERMINISTIC)
            played = bench.moves
            again = self._play(Bench(self.kind, bench.trial), played, DETERMINISTIC)
            same = encode(again.audit.records) == encode(bench.audit.records)
            require(same, DETERMINISTIC, f"the same history gave {_shown(bench)}, and then {_shown(again)}")
            self._check_crashes(bench, played)
            steered = any(move.what in ("user", "wait") or move.detail == "reject" for move in played)
            if self.order_independent and not steered:
                self._check_orders(bench, played)
            if self.reference and not steered:
                _compare(bench, self.reference)
        except LawBroken as broken:
            broken.story = broken.story or bench.story()
            return broken
        return None

    def _play(self, bench: Bench, moves: Iterable[Move], replay_law: str) -> Bench:
        try:
            bench.start()
            for move in moves:
                bench.play(move)
            bench.finish(self.max_steps)
        except Exception as error:
            broken = as_broken(error)
            broken.law = {PROGRESS: ENDS, REPLAYS: replay_law}.get(broken.law, broken.law)
            broken.story = bench.story()
            raise broken from broken.__cause__
        return bench

    def _check_crashes(self, bench: Bench, played: list[Move]) -> None:
        """Between any two moves, with the crashes spread over as few runs as will hold them."""
        cuts = range(min(len(played), _trials.MOST_MOVES))
        runs = -(-len(cuts) // CRASHES_A_RUN)
        for run in range(runs):
            moves = list(played)
            for cut in reversed(cuts[run::runs]):
                moves.insert(cut, Move("crash"))
            other = self._play(Bench(self.kind, bench.trial), moves, CRASHES)
            if _shown(other) != _shown(bench):
                raise LawBroken(CRASHES, f"it gave {_shown(other)}, but {_shown(bench)} without crashes", other.story())

    def _check_orders(self, bench: Bench, played: list[Move]) -> None:
        items = [move for move in played if move.operator != SUBJECT and move.key != END]
        ends = [move for move in played if move.operator != SUBJECT and move.key == END]
        own = [move for move in played if move.operator == SUBJECT]
        for moves in ([*items[::-1], *ends[::-1], *own[::-1]], [*ends, *items], Random(0).sample(played, len(played))):
            other = self._play(Bench(self.kind, bench.trial), moves, DETERMINISTIC)
            if _shown(other, values_only=True) != _shown(bench, values_only=True):
                finding = f"it gave {_shown(bench)} in the first of these histories, but {_shown(other)} in the second"
                raise LawBroken(ANY_ORDER, finding, f"{bench.story()}\n\n{other.story()}")


def _compare(bench: Bench, reference: Callable[[Case], Any]) -> None:
    trial, (end, items) = bench.trial, bench.outcome()
    agents = [_Marking(agent) for agent in trial.agents]
    try:
        expected = reference(
            Case(bench.setup.topology.operators[SUBJECT].options, agents, trial.feeds, bench.history())
        )
    except _AgentRaised:
        expected = Outcome("failed")
    if isinstance(expected, Outcome) or not bench.many:
        agrees = end == _as_outcome(expected) or (bench.many and end.status == expected.status)
    elif isinstance(expected, Mapping):
        wanted = {str(key): _as_outcome(value) for key, value in expected.items()}
        unwanted = [key for key, item in items.items() if key not in wanted and item.status == "completed"]
        agrees = not unwanted and all(items.get(key) == item for key, item in wanted.items())
    else:
        raise BadValue(f"the operator has many values, so its reference must give a dict by key, not {expected!r:.80}")
    require(agrees, AGREES, f"it gave {_shown(bench)}, but the reference gave {expected!r}")


class _AgentRaised(Exception):
    pass


class _Marking:
    """Tells an agent's exception from a fault in the reference itself."""

    def __init__(self, agent: Callable[..., Any]) -> None:
        self._agent = agent

    def __call__(self, *arguments: Any) -> Any:
        try:
            return _as_data(self._agent(*map(_as_data, arguments)))
        except Exception as error:
            raise _AgentRaised from error


def _as_data(value: object) -> Any:
    return plain(encode(value), bytes)


def _as_outcome(expected: object) -> Outcome[Any]:
    status, value = (expected.status, expected.value) if isinstance(expected, Outcome) else ("completed", expected)
    return Outcome(status, _as_data(value))  # type: ignore[arg-type]


def _shown(bench: Bench, *, values_only: bool = False) -> str:
    """What the operator gave. Which tombstones it had got round to before an early end is a matter of order."""
    end, items = bench.outcome()
    if not bench.many:
        return repr(end.value) if end.status == "completed" else end.status
    shown = {key: item.value if item.status == "completed" else item.status for key, item in items.items()}
    if values_only:
        shown = {key: item.value for key, item in items.items() if item.status == "completed"}
    return f"{shown} ({end.status})"
