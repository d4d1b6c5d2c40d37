"""`streamgraph draw`: a plan as a Mermaid flowchart."""

import click

from streamgraph.cli._options import unused_db_option
from streamgraph.cli._text import report


@click.command()
@click.argument("plan")
@unused_db_option
def draw(plan: str) -> None:
    """Draw a plan file or a Python graph in Mermaid."""
    from streamgraph import admission
    from streamgraph.builder import load_plan
    from streamgraph.cli._code import Code, is_python, split_target

    file, variable = split_target(plan)
    report(admission.draw(Code(file).graph(variable).plan() if is_python(plan) else load_plan(plan)))
