"""`python -m campaigns.fuzz`: coverage-guided fuzzing of the decoders, with atheris.

Each target gets a process and a scratch folder of its own. It goes on past a crash, and reports each place only once.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import click

NAMES = ("plan_files", "plans", "predicates", "stored_values", "controls", "rows", "frames")


@click.command()
@click.argument("targets", nargs=-1, type=click.Choice(NAMES))
@click.option("--seconds", type=click.IntRange(1), default=60, show_default=True, help="For each target.")
@click.option("--seed", type=click.IntRange(1), default=1, show_default=True)
@click.option("--inside", type=click.Path(), hidden=True)
def main(targets: tuple[str, ...], seconds: int, seed: int, inside: str | None) -> None:
    """Fuzz some decoders, or all. Exits 1 if any raises something other than a clear error."""
    if inside:
        os.chdir(inside)
        fuzz(targets[0], seconds, seed)
    failed = False
    for target in targets or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            words = [target, f"--seconds={seconds}", f"--seed={seed}", f"--inside={folder}"]
            done = subprocess.run([sys.executable, "-m", "campaigns.fuzz", *words], capture_output=True, text=True)
            crashes = [path.read_text() for path in sorted(Path(folder).glob("*.crash"))]
        if not (runs := re.search(r"Done (\d+) runs", done.stderr)):
            crashes.append(done.stdout[-3000:] + done.stderr[-3000:])
        click.echo("\n".join([*crashes, f"{target}: {int(runs[1]) if runs else 0:,} inputs, {len(crashes)} crashes"]))
        failed |= bool(crashes)
    raise SystemExit(failed)


def fuzz(name: str, seconds: int, seed: int) -> None:
    import atheris  # type: ignore[import-untyped]

    with atheris.instrument_imports(include=["streamgraph"]):
        from campaigns._edits import Editor
        from campaigns._targets import TARGETS
        from streamgraph import StreamgraphError

    def try_input(data: bytes) -> None:
        steps = TARGETS[name](Editor(data))
        case = next(steps)
        try:
            with contextlib.suppress(StreamgraphError):
                next(steps, None)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = next((frame for frame in reversed(frames) if "streamgraph" in frame.filename), frames[-1])
            report = f"input: {case!a:.3000}\n{''.join(traceback.format_exception(error, limit=-4, chain=False))}"
            Path(f"{Path(last.filename).stem}-{last.lineno}.crash").write_text(report, errors="backslashreplace")

    options = [f"-max_total_time={seconds}", f"-seed={seed}", "-max_len=128", "-len_control=0", "-timeout=30"]
    atheris.Setup([name, *options], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
