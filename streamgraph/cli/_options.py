"""Options that several commands share, and how typed words become values."""

import json
import os
from collections.abc import Iterable
from typing import Any, NoReturn

import click


def to_settings(_context: click.Context, _option: click.Parameter, words: Iterable[str]) -> dict[str, Any]:
    return settings(words)


db_option = click.option(
    "--db",
    default="streamgraph.db",
    envvar="STREAMGRAPH_DB",
    show_default=True,
    show_envvar=True,
    metavar="PATH",
    help="The store.",
)
# Commands that need no store accept it too, so that an alias or a script can pass it to all alike.
unused_db_option = click.option("--db", expose_value=False, hidden=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
agents_option = click.option("--agents", metavar="MODULE_OR_FILE", help="The code that has a plan's agents.")
kinds_option = click.option("--kinds", metavar="MODULE_OR_FILE", help="The code that defines your own kinds.")
limit_option = click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="NAME=N",
    callback=to_settings,
    help="A limit such as concurrency=8, or a pool's size. Repeatable.",
)
grace_option = click.option(
    "--grace",
    type=click.FloatRange(0, 86_400),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long running work may go on after Ctrl-C.",
)
label_option = click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="NAME=TEXT",
    callback=lambda _context, _option, words: pairs(words),
    help="A label of the run. Repeatable.",
)


def pairs(words: Iterable[str]) -> dict[str, str]:
    found = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"expected NAME=VALUE, but got {word!r}")
        found[name] = text
    return found


def settings(words: Iterable[str]) -> dict[str, Any]:
    return {name: json_or_text(text) for name, text in pairs(words).items()}


def json_or_text(text: str) -> Any:
    try:
        return parse_json(text, "it")
    except click.BadParameter:
        return text


def parse_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{subject} is not valid JSON: {error}") from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def read_text(path: str) -> str:
    """The text of a UTF-8 file, or of standard input for `-`."""
    try:
        with click.open_file(path, "rb") as file:
            return str(file.read(), "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise click.BadParameter(f"cannot read {path!r} as UTF-8 text: {error}") from None


def full_path(db: str) -> str:
    """The store's path as it would be typed in any folder."""
    return os.path.abspath(os.path.expanduser(db)) if db and ":" not in db else db
