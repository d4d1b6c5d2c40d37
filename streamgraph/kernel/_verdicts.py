"""The kernel's only window on values.

Live, each answer is worked out from the stored value and noted for the log. In replay the noted answers are read back
in order, so that no value is opened and a change in how values are judged cannot change history.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from streamgraph import values
from streamgraph.values import Fetch, Ref
from streamgraph.vocabulary.errors import BadValue, ReplayDiverged
from streamgraph.vocabulary.plans import Schema
from streamgraph.vocabulary.predicates import Predicate

T = TypeVar("T")

MAX_TEXT = 1000


class Verdicts:
    def __init__(self, fetch: Fetch, blobs: dict[bytes, bytes]) -> None:
        """`fetch` must also find what is put in `blobs`, which the host empties into the store."""
        self.blobs = blobs
        self.noted: list[Any] = []
        self._fetch = fetch
        self._recorded: deque[Any] | None = None

    def play_back(self, answers: Iterable[Any] | None) -> None:
        """Answer from these from now on; with None, go live."""
        self._recorded = None if answers is None else deque(answers)

    def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        answer: T
        if self._recorded is None:
            answer = question(*arguments)
            self.noted.append(answer)
        elif self._recorded:
            answer = self._recorded.popleft()
        else:
            raise ReplayDiverged("it asked something of a value that the recorded run did not ask")
        return answer

    def test(self, value: Ref, predicate: Predicate) -> bool:
        return self.ask(lambda: predicate.holds(values.plain(value, self._fetch)))

    def pick(self, value: Ref, path: str) -> Ref | None:
        return self.ask(self._pick, value, path)

    def split(self, value: Ref) -> list[Ref] | None:
        return self.ask(self._split, value)

    def text(self, value: Ref, path: str) -> str | None:
        return self.ask(self._text, value, path)

    def fingerprint(self, value: Ref) -> str:
        return self.ask(values.fingerprint, value, self._fetch)

    def misfit(self, value: Ref, schema: Schema | None) -> str | None:
        """Why a value does not fit a schema, if it does not."""
        return None if schema is None else self.ask(self._misfit, value, schema)

    def _pick(self, value: Ref, path: str) -> Ref | None:
        field = values.pick(value, path, self._fetch)
        return None if field is None else values.stow(field, self.blobs)

    def _split(self, value: Ref) -> list[Ref] | None:
        try:
            return [values.stow(element, self.blobs) for element in values.split(value, self._fetch)]
        except BadValue:
            return None

    def _text(self, value: Ref, path: str) -> str | None:
        field = values.pick(value, path, self._fetch)
        content = None if field is None else values.plain(field, self._fetch)
        if field and type(content) is not str:  # Such as a UUID, which goes by its text.
            content = values.jsonable(field, self._fetch)
        if type(content) not in (str, int) or len(text := str(content)) > MAX_TEXT:
            return None
        return values.storable(text)

    def _misfit(self, value: Ref, schema: Schema) -> str | None:
        try:
            values.validator(schema)(value, self._fetch)
        except BadValue as error:
            return values.storable(str(error))
        return None
