"""Keeping keys out of the log. A key is known by its value, so it is found wherever it is echoed."""

import os
import traceback
from collections.abc import Iterable
from typing import Any

from streamgraph.adapters._secrets import Secrets
from streamgraph.values import encode, plain

_SECRET_ENDINGS = ("KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIAL", "CREDENTIALS")
# Anything shorter is a placeholder or an ordinary word, and replacing it would spoil results.
_SHORTEST_KNOWN = 8
_SHORTEST_GUESSED = 16


class OriginalError(Exception):
    """Stands in for a cause whose traceback held a key."""


class Keys:
    """The values given, and those of the environment's variables that are named like secrets."""

    def __init__(self, known: Iterable[str]) -> None:
        given = {f"secret {number}": key for number, key in enumerate(known, 1) if len(key) >= _SHORTEST_KNOWN}
        named = {name: os.environ[name] for name in os.environ if name.upper().endswith(_SECRET_ENDINGS)}
        self._secrets = Secrets(given | {name: key for name, key in named.items() if len(key) >= _SHORTEST_GUESSED})

    def hide(self, value: Any) -> Any:
        """The value itself if it holds no key, and otherwise its plain data without them."""
        return self._secrets.hide(plain(encode(value), bytes)) if self.name_in(value) else value

    def name_in(self, value: Any) -> str | None:
        if not self._secrets:
            return None
        data = encode(value)  # One search of this is far cheaper than one of each member.
        suspect = self._secrets.name_in(data.decode(errors="surrogateescape"))
        return suspect and self._secrets.name_in(plain(data, bytes))

    def hide_in_bytes(self, data: bytes) -> bytes:
        hidden: str = self._secrets.hide(data.decode(errors="surrogateescape"))
        return hidden.encode(errors="surrogateescape")

    def hide_in_error(self, error: BaseException) -> OriginalError | None:
        """A stand-in for an error that shows a key anywhere in its chain; None if it shows none."""
        trace = "".join(traceback.format_exception(error))
        return None if (hidden := self._secrets.hide(trace)) == trace else OriginalError(f"\n{hidden}")
