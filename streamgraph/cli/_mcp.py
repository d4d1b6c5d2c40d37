"""`streamgraph mcp`: let an assistant start graphs and supervise them."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from streamgraph.cli import _options as options

if TYPE_CHECKING:
    from streamgraph.adapters.catalog import Catalog

GRACE_SECONDS = 1.0  # Clients kill a server that takes much longer to leave.

budget_option = click.option(
    "--budget",
    multiple=True,
    metavar="UNIT=N",
    callback=options.to_settings,
    help="Change one unit of each run's budget, such as tokens=50000 or usd=2. Repeatable.",
)


@click.command()
@options.catalog_option
@options.agents_option
@budget_option
@click.option("--owner", default="mcp", show_default=True, metavar="NAME", help="The owner whose runs it may reach.")
@options.limit_option
@options.db_option
def mcp(
    catalog: str | None, agents: str | None, budget: dict[str, Any], owner: str, limits: dict[str, Any], db: str
) -> None:
    """Serve the Model Context Protocol on standard input and output.

    The assistant is a supervisor: it cannot raise a budget or answer a gate. The next server goes on with its runs.
    """
    # For good, and before any of the user's code runs: whatever that or its children print goes to standard error.
    wire = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8", newline="\n")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A read of standard input cannot be cancelled, and to die is safe.

    import asyncio

    from streamgraph.assistant import Desk, serve_mcp

    entries, settings = gather(catalog, agents, limits)
    desk = Desk(options.full_path(db), entries, budget=budget, owner=owner, shutdown_grace=GRACE_SECONDS, **settings)
    asyncio.run(serve_mcp(desk, wire))


def gather(file: str | None, module: str | None, limits: dict[str, Any]) -> "tuple[Catalog, dict[str, Any]]":
    """A catalog file and a module's agents as one catalog, and the host's other arguments."""
    from dataclasses import replace

    from streamgraph.cli._code import Code

    code = Code(module, catalog=file)
    catalog = replace(code.catalog, agents=code.agents(), limits=code.limits(limits), workspaces=code.workspaces())  # type: ignore[arg-type]
    return catalog, {"deps": code.deps(), "kinds": code.kinds()}
