"""What the debugger's answers share: they are bounded, they turn into JSON, and a notebook draws them as tables."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any, Generic, TypeVar

import msgspec

from streamgraph.projections._json import as_json

T = TypeVar("T")
S = TypeVar("S")

SHOWN = 20


class Report(msgspec.Struct, kw_only=True):
    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = as_json(self)
        return fields

    def _repr_html_(self) -> str:
        return _html(self.as_json())


class Some(msgspec.Struct, Generic[T]):
    """Part of a list that may be very long."""

    total: int = 0
    shown: list[T] = []

    def __bool__(self) -> bool:
        return self.total > 0


def some(things: Sequence[S], limit: int | None, describe: Callable[[S], T]) -> Some[T]:
    """Only what is shown is described, which may mean reading its payload."""
    return Some(len(things), [describe(each) for each in things[:limit]])


def first(things: Sequence[T], limit: int | None) -> Some[T]:
    return Some(len(things), list(things[:limit]))


def _html(data: Any) -> str:
    match data:
        case {"total": int(total), "shown": list(shown)}:
            return _html(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")
        case dict():
            cells = {name: cell for name, value in data.items() if (cell := _html(value))}
            return _table([[f"<b>{escape(name)}</b>", cell] for name, cell in cells.items()])
        case [dict(), *_] if all(isinstance(row, dict) for row in data):
            names = list({name: None for row in data for name, value in row.items() if value})
            header = [f"<b>{escape(name)}</b>" for name in names]
            return _table([header, *([_html(row.get(name)) for name in names] for row in data)])
        case list():
            return ", ".join(map(_html, data))
    return "" if data is None else escape(str(round(data, 4) if isinstance(data, float) else data))


def _table(rows: list[list[str]]) -> str:
    body = "".join("<tr>" + "".join(f'<td style="text-align:left">{it}</td>' for it in row) + "</tr>" for row in rows)
    return body and f"<table>{body}</table>"
