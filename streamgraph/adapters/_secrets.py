"""Keeping granted values out of whatever a program says. Each becomes its variable's name in brackets."""

import json
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

MIN_LENGTH = 6  # Hiding "1" or "true" would mangle everything, and hide nothing.


class Secrets:
    def __init__(self, values: Mapping[str, str]) -> None:
        self._names = {
            form: f"[{name}]"
            for name, value in values.items()
            for form in _forms(value.strip())
            if len(value.strip()) >= MIN_LENGTH
        }
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))

    def __bool__(self) -> bool:
        return bool(self._names)

    def hide(self, value: Any) -> Any:
        """Plain data without them, in its keys too."""
        if not self:
            return value
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        hidden, found = self._pattern.subn(lambda match: self._names[match[0]], str(value))
        return hidden if found else value

    def name_in(self, value: Any) -> str | None:
        """The name of one that plain data holds. A result with one is refused, since hiding it would falsify it."""
        if isinstance(value, dict | list):
            members = [*value, *value.values()] if isinstance(value, dict) else value
            return next(filter(None, map(self.name_in, members)), None)
        return self._names[match[0]] if self and (match := self._pattern.search(str(value))) else None

    def split(self, text: str) -> tuple[str, str]:
        """For text that comes in pieces: what can be shown now, and the end that may yet turn into a secret."""
        starts = range(max(0, len(text) - max(map(len, self._names), default=0)), len(text))
        cut = next((at for at in starts if any(form.startswith(text[at:]) for form in self._names)), len(text))
        for match in self._pattern.finditer(text) if self else ():
            if match.start() < cut < match.end():
                cut = match.start()
        return self.hide(text[:cut]), text[cut:]

    def found_in(self, file: Path) -> str | None:
        """The name of one that a file holds, or that a link points to."""
        if file.is_symlink():
            return self.name_in(os.readlink(file))
        if not file.stat().st_size:
            return None
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return next((name for form, name in self._names.items() if content.find(os.fsencode(form)) >= 0), None)


def _forms(value: str) -> set[str]:
    """As it is, and as error messages tend to quote it."""
    for_urls = (way(value, safe=safe, errors="replace") for way in (quote, quote_plus) for safe in ("", "/"))
    return {value, " ".join(value.split()), json.dumps(value)[1:-1], repr(value)[1:-1], *for_urls}
