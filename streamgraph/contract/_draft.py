"""What a kind sees of its operator at admission."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from streamgraph.vocabulary.plans import Schema
from streamgraph.vocabulary.predicates import Predicate


class Shape(msgspec.Struct, frozen=True, gc=False):
    """What is known of a stream before it runs."""

    schema: Schema | None = None  # Of each value; None if unknown.
    origin: str | None = None  # Where its keys come from; None for a single-valued stream.
    branches: tuple[str, ...] = ()  # Those that edges may name.
    approved: bool = False  # Set by a kind whose every value was passed by a person.

    @property
    def many(self) -> bool:
        return self.origin is not None


class Draft(Protocol):
    """An operator under admission. Each check reports what it finds and goes on, so that all is reported at once."""

    name: str
    options: Any  # An instance of the kind's `Options`.
    agents: tuple[str, ...]
    inputs: Sequence[Shape]
    output: Schema | None  # The schema that the plan declares.

    def reject(self, code: str, message: str, fix: str, field: str = "") -> None: ...

    def call(self, arguments: Sequence[Schema | None], agent: int = 0) -> Schema | None:
        """Check that an agent can take these arguments, and give the schema of what it returns."""

    def paired_origin(self) -> str | None:
        """Check that the many-valued inputs can pair by key, and give their origin; None if there are none."""

    def check_fields(self, fields: Predicate | str | None, schema: Schema | None, option: str) -> Schema | None:
        """Check that values of `schema` have the fields that an option names. For one path, give its schema."""

    def list_of(self, *schemas: Schema | None) -> Schema:
        """The schema of a list whose elements each fit one of these."""

    def record_of(self, **fields: Schema | None) -> Schema:
        """The schema of an object with exactly these fields."""

    def outcome_of(self, *schemas: Schema | None) -> Schema:
        """The schema of an `Outcome` whose value, if it has one, fits one of these."""
