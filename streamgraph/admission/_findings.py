"""Where violations are collected, so that every check can report and go on."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

from streamgraph.vocabulary.errors import Violation

_LISTED = 30
# Comparing names is slow. These keep a huge plan that is wrong throughout from taking quadratic time.
_COMPARED = 2000
_HINTED = 100


def closest(word: str, names: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word[:200].lower(), list(islice(names, _COMPARED)), n=1)), None)


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(repr, islice(names, _LISTED))) + more


def choices(word: str, names: Collection[str], noun: str) -> str:
    """The fix for a name that is not among `names`."""
    if not names:
        return f"There are no {noun}."
    match = closest(word, names)
    return (f"Did you mean {match!r}? " if match else "") + f"The {noun} are {listed(names)}."


class Site:
    """A part of a plan that violations are reported against."""

    __slots__ = ("found", "operator", "path")

    def __init__(self, found: list[Violation], path: str = "", operator: str | None = None) -> None:
        self.found = found
        self.path = path
        self.operator = operator

    def reject(self, code: str, message: str, fix: str, field: str = "") -> None:
        subject = "" if self.operator is None else f"operator {self.operator!r}: "
        self.found.append(Violation(code, ".".join(filter(None, (self.path, field))), subject + message, fix))

    def unknown(self, noun: str, word: str, names: Collection[str], field: str) -> None:
        fix = (
            choices(word, names, f"{noun}s".replace("chs", "ches")) if len(self.found) < _HINTED else "Check the name."
        )
        self.reject(f"unknown_{noun.replace(' ', '_')}", f"there is no {noun} {word!r}", fix, field)
