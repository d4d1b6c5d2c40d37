"""`streamgraph rerun`: call one attempt's agent again, here, for a debugger."""

import os
import sys
from contextlib import redirect_stdout

import click

from streamgraph.cli import _options as options
from streamgraph.cli._exits import Exit
from streamgraph.cli._text import one_line, report, report_json, tell, value_text


@click.command()
@click.argument("run")
@click.argument("operator")
@click.argument("file", required=False)
@options.item_option
@click.option("--position", type=int, help="That of the attempt's start; by default the last that failed, or the last.")
@click.option("--pdb", "debug", is_flag=True, help="Open pdb where the agent raises.")
@click.option("--allow-effects", is_flag=True, help="Let it do again whatever it does to the world.")
@click.option("--workspace", type=click.Path(exists=True, file_okay=False), help="The folder for it to work in.")
@options.agents_option
@options.catalog_option
@options.db_option
@options.json_option
def rerun(
    run: str,
    operator: str,
    file: str | None,
    item: str | None,
    position: int | None,
    debug: bool,
    allow_effects: bool,
    workspace: str | None,
    agents: str | None,
    catalog: str | None,
    db: str,
    as_json: bool,
) -> None:
    """Run one attempt again on its recorded inputs, storing nothing.

    It finds the code that the run was started with. For other code, give FILE[:NAME] or --agents.
    """
    from streamgraph.cli._code import users_traceback
    from streamgraph.cli._lines import record_line
    from streamgraph.cli._source import Source
    from streamgraph.vocabulary.errors import StreamgraphError

    folder = workspace and os.path.abspath(workspace)
    with options.stored_run(options.full_path(db), run) as stored:
        info = stored.info()
        source = Source.recall(info, Source.of(file, agents, {}, catalog))
        code = source.load()
        entries = {**code.agents(), **(code.graph(source.variable, info.graph).agents if source.graph else {})}
        try:
            with redirect_stdout(sys.stderr):  # What the agent prints must not mix with its result.
                result = stored.rerun(
                    entries,
                    operator,
                    item,
                    position=position,
                    allow_effects=allow_effects,
                    deps=code.deps(),
                    workspace=folder,
                    kinds=code.kinds(),
                )
        except StreamgraphError:
            raise
        except Exception as error:
            tell(users_traceback(error))
            if debug:
                import pdb

                pdb.post_mortem(error.__traceback__)
            raise SystemExit(Exit.FAILED) from None
    recorded = record_line(result.recorded) if result.recorded else "no end"
    tell("The same result as in the run." if result.same else one_line(f"The run has {recorded}", 400))
    if as_json:
        report_json(result.as_json())
    else:
        report(value_text(result.value, 2))
