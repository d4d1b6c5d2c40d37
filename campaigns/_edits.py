"""Turns a fuzzer's bytes into edits of sound data. Bytes alone would seldom get past the first check of a form."""

import copy
import datetime
import decimal
import uuid
from collections.abc import Iterator
from itertools import islice
from typing import Any

WORDS = """
    input op0 op1 n more g a name kind agent inputs from take items messages failure when key ordered branch group
    groups output needs reserve retry timeout priority effect tools detached finalizer budget tokens usd supervisor
    workspace task map quorum loop route gate k expand until branches default per_key field op value all any not in
    contains exists == < type object array string integer properties required enum const anyOf allOf oneOf prefixItems
    pattern minimum multipleOf additionalProperties $ref $defs # #/$defs/a operator add replace remove version
    evidence status data count
""".split()  # noqa: SIM905
SCALARS = [None, True, False, 0, 1, -1, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf"), "", "a.0", "\0", "("]
BEYOND_JSON = [
    "\ud800",
    b"\xc1",
    datetime.datetime(2020, 1, 1),
    decimal.Decimal("NaN"),
    uuid.UUID(int=0),
    {1},
    (1,),
    {1: 2},
]


class Editor:
    def __init__(self, data: bytes) -> None:
        self._bytes = iter(data)

    def number(self, below: int) -> int:
        wide = next(self._bytes, 0) * 256 if below > 256 else 0
        return (wide + next(self._bytes, 0)) % below

    def choice(self, choices: Any) -> Any:
        return choices[self.number(len(choices))]

    def anything(self, depth: int = 3) -> Any:
        match self.number(7 if depth else 4):
            case 0:
                return self.choice(WORDS)
            case 1:
                return self.choice(SCALARS)
            case 2:
                return copy.copy(self.choice(BEYOND_JSON))
            case 3:
                return bytes(self.number(256) for _ in range(self.number(8))).decode(errors="replace")
            case 4:
                return [self.anything(depth - 1) for _ in range(self.number(4))]
        return {self.choice(WORDS): self.anything(depth - 1) for _ in range(self.number(4))}

    def edited(self, sound: Any) -> Any:
        """A copy in which a few parts are replaced, removed, added or copied from elsewhere."""
        holder = [copy.deepcopy(sound)]
        for _ in range(1 + self.number(3)):
            places = list(_places(holder))
            (container, key), (other, other_key) = self.choice(places), self.choice(places)
            match self.number(5):
                case 0 if container is not holder:
                    del container[key]
                case 1 if isinstance(container, dict):
                    container[self.choice(WORDS)] = self.anything()
                case 2:
                    container[key] = copy.deepcopy(other[other_key])
                case _:
                    container[key] = self.anything()
        return holder[0]

    def spliced(self, sound: bytes) -> bytes:
        """A copy in which a few bytes give way to some of the fuzzer's."""
        start, removed, added = self.number(len(sound)), self.number(8), self.number(40)
        return sound[:start] + bytes(islice(self._bytes, added // self.choice((1, 8)))) + sound[start + removed :]


def _places(container: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])
