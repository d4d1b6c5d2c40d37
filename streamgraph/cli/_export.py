"""`streamgraph export`: one run as a file."""

import click

from streamgraph.cli import _options as options
from streamgraph.cli._text import tell


@click.command()
@click.argument("run")
@click.argument("path")
@click.option("--no-payloads", is_flag=True, help="Leave out every value and free text. It can then only be read.")
@options.db_option
def export(run: str, path: str, no_payloads: bool, db: str) -> None:
    """Write a run as self-contained JSONL, which `import` reads."""
    with options.stored_run(db, run) as stored:
        stored.export(path, payloads=not no_payloads)
    tell(f"Wrote {path}, with{'out' * no_payloads} payloads.")
