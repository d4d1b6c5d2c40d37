"""Chooses the kind of store that an address names."""

import os
import re

from streamgraph.log._contract import Store
from streamgraph.log._sqlite import SqliteStore
from streamgraph.vocabulary.errors import StoreError


def open_store(db: str | os.PathLike[str], *, write: bool = False) -> Store:
    """Open the store at `db`. With `write`, create it if need be, and count as a live host until it is closed."""
    address = os.fspath(db)
    # One slash is enough, because `Path` folds two into one. The rest of a URL may hold a password: never show it.
    if url := re.match(r"([A-Za-z][\w+]+):/", address):
        raise StoreError(f"{url[1]}:// stores are not supported. Give the path of a SQLite file.")
    if address in ("", ":memory:") or "\0" in address:
        raise StoreError(f"{address!r} cannot be a store, which is always a file. Give a path such as 'runs.db'.")
    return SqliteStore(address, write=write)
