"""One connection to PostgreSQL: its settings, making it again, and clear errors that never hold a password."""

import re
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import count
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from streamgraph.log._address import EXAMPLE, public_address
from streamgraph.log._database import bad_text, closed, damaged
from streamgraph.vocabulary.errors import StoreAway, StoreError

LEASE_SECONDS = 6.0
MAX_KEY = 200  # Characters. An index refuses long entries.

# A silent network is noticed within about ten seconds. The URL can say otherwise.
_DEFAULTS = {
    "fallback_application_name": "streamgraph",
    "connect_timeout": 5,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
# By the start of a SQLSTATE. A read-only server is one that a failover has not reached yet.
_AWAY = ("08", "25006", "25P03", "53", "55P03", "57", "58")
_DAMAGE = ("23", "42P01", "42703", "42883", "XX001", "XX002")


class Collision(StoreAway):
    """Two transactions got in each other's way, and this one was undone."""


class Server:
    """What a URL says. Besides libpq's settings, it takes `schema` and `lease`."""

    def __init__(self, url: str) -> None:
        self.name = public_address(url)
        place, _, query = url.partition("?")
        ours, theirs = {"schema": "streamgraph", "lease": str(LEASE_SECONDS)}, []
        for setting in filter(None, query.split("&")):
            name, _, value = setting.partition("=")
            if name in ours:
                ours[name] = unquote(value)
            else:
                theirs.append(setting)
        try:
            self.settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(f"{place}?{'&'.join(theirs)}")
        except (psycopg.Error, UnicodeError):
            self.settings = {}  # Raised below, so that the library's error, which quotes the URL, is not its context.
        if not self.settings or not re.fullmatch(r"[\d,]*", str(self.settings.get("port", ""))):
            raise StoreError(
                f"the store's URL is malformed or has an unknown setting. Give it like {EXAMPLE}, percent-encoded."
            )
        self.schema = ours["schema"]
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", self.schema):
            raise StoreError(f"the schema in {self.name} must be 1 to 63 small letters, digits and underscores.")
        if not re.fullmatch(r"\d{1,4}(\.\d+)?", ours["lease"]) or float(ours["lease"]) < 1:
            raise StoreError(f"the lease in {self.name} must be a number of seconds, from 1 to 9999.")
        self.lease_seconds = float(ours["lease"])


class Link:
    """Connects when it is first used, and again after a fault. It repeats no statement by itself."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection: psycopg.Connection[Any] | None = None
        self._closed = False

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def rows(self, query: str, *parameters: object) -> list[Any]:
        """Run a statement, or several if there are no parameters, and return the rows of the last."""
        try:
            connection = self._connection or self._connect()
            if parameters:
                cursor = connection.execute(_numbered(query), parameters, prepare=True, binary=True)
            else:
                cursor = connection.execute(query, prepare=False)
            while cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description else []
        except UnicodeEncodeError as fault:
            raise bad_text(self._server.name, fault) from fault
        except psycopg.Error as fault:
            raise self._explain(fault) from None

    def notifications(self, seconds: float) -> list[str]:
        """Wait this long, and return what was heard."""
        try:
            return [each.payload for each in (self._connection or self._connect()).notifies(timeout=seconds)]
        except psycopg.Error as fault:
            raise self._explain(fault) from None

    def drop(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        self._closed = True
        self.drop()

    def _connect(self) -> psycopg.Connection[Any]:
        server = self._server
        if self._closed:
            raise closed(server.name)
        settings: dict[str, Any] = server.settings | {"client_encoding": "UTF8"}
        self._connection = connection = psycopg.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **settings)
        # Every query has an index, but a plan that is made while the tables are small would not use it.
        connection.execute(
            f'SET search_path = "{server.schema}"; SET enable_seqscan = off; SET jit = off;'
            " SET default_transaction_isolation = 'read committed';"
            " SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
        )
        return connection

    def _explain(self, fault: psycopg.Error) -> StoreError:
        name, state = self._server.name, fault.sqlstate or ""
        cause = " ".join((fault.diag.message_primary or str(fault)).split())
        if state.startswith("40"):
            return Collision(f"a write to the store {name} collided with another: {cause}. Try again.")
        if state.startswith(_AWAY) or (not state and isinstance(fault, psycopg.OperationalError)):
            self.drop()
            return StoreAway(f"cannot use the store {name}: {cause}. Check the URL, and that the server takes writes.")
        if state == "42501":
            return StoreError(
                f"a right is missing for the store {name}: {cause}. Creating a store takes CREATE on the database or "
                "the schema. Using one takes USAGE on the schema and SELECT on its tables, and to write, "
                "INSERT, UPDATE and DELETE."
            )
        if state.startswith(_DAMAGE):
            return damaged(name, f"PostgreSQL reports {cause!r}")
        return StoreError(f"cannot use the store {name}: {cause}.")


def searchable(text: str) -> str:
    """Text as it goes into a column, which only searches. What PostgreSQL would refuse is replaced by its digest."""
    if len(text) <= MAX_KEY and "\0" not in text:
        return text
    return text[:MAX_KEY].replace("\0", " ").ljust(MAX_KEY) + sha256(text.encode()).hexdigest()


def as_parameters(values: Sequence[object]) -> list[Any]:
    return [searchable(value) if isinstance(value, str) else value for value in values]


@lru_cache(maxsize=256)
def _numbered(query: str) -> str:
    numbers = count(1)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", query)
