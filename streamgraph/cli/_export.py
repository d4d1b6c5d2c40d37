"""`streamgraph export`: one run as a file."""

import os
from urllib.parse import quote

import click

from streamgraph.cli import _options as options
from streamgraph.cli._text import report_json, tell


@click.command()
@click.argument("run")
@click.argument("path", required=False)
@click.option("--html", is_flag=True, help="Write the inspector page, read-only, as one file that opens offline.")
@click.option("--otel", is_flag=True, help="Write OpenTelemetry spans as OTLP JSON, by default without payloads.")
@click.option("--payloads/--no-payloads", default=None, help="Keep values and free text. Without, it can only be read.")
@options.db_option
@options.json_option
def export(run: str, path: str | None, html: bool, otel: bool, payloads: bool | None, db: str, as_json: bool) -> None:
    """Write a run as self-contained JSONL, which `import` reads, or in another form."""
    if html and otel:
        raise click.UsageError("give --html or --otel, not both.")
    if html and payloads is False:
        raise click.UsageError("--html holds the payloads. Export with --no-payloads, import that, and export it.")
    payloads = not otel if payloads is None else payloads
    path = path or f"{quote(run, safe='')}.{'html' if html else 'otlp.jsonl' if otel else 'jsonl'}"
    if os.path.exists(path) and os.path.exists(db) and os.path.samefile(path, db):
        raise click.UsageError(f"{path} is the store itself. Give another path.")
    if html:
        from streamgraph.server import export_html

        export_html(db, run, path)
    elif otel:
        from streamgraph.projections.otel import export_spans

        with options.stored_run(db, run) as stored:
            export_spans(stored, path, payloads=payloads)
    else:
        with options.stored_run(db, run) as stored:
            stored.export(path, payloads=payloads)
    if as_json:
        form = "html" if html else "otel" if otel else "streamgraph"
        report_json({"id": run, "path": os.path.abspath(path), "format": form, "payloads": payloads})
    else:
        tell(f"Wrote {path}, with{'' if payloads else 'out'} payloads.")
