"""`streamgraph schema`: the JSON Schema of a plan file."""

import click

from streamgraph.cli._options import kinds_option, unused_db_option
from streamgraph.cli._text import report_json


@click.command()
@kinds_option
@unused_db_option
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
def schema(kinds: str | None) -> None:
    """Print the JSON Schema of a plan, for editors and models."""
    from streamgraph.admission import plan_schema
    from streamgraph.cli._code import Code
    from streamgraph.replay import kinds_with

    report_json(plan_schema(kinds_with(Code(kinds).kinds())))
