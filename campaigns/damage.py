"""`python -m campaigns.damage`: flip bits in a store and cut it short, then use it as a user would.

Every answer must be the right one or a clear error, and `verify` must object whenever an answer is lost.
"""

import asyncio
import json
import tempfile
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import click

import streamgraph as sg
from campaigns._stores import RUNS, command, expected, fill, readable_records

READINGS = [(name, run, "--json") for run in RUNS for name in ("show", "replay", "why")]


@click.command()
@click.option("--copies", type=click.IntRange(1), default=1000, show_default=True, help="How many copies to harm.")
@click.option("--seed", type=int, default=0, show_default=True)
def main(copies: int, seed: int) -> None:
    """Harm copies of a store. Exits 1 at a misread, a traceback, or damage that `verify` misses."""
    random, tally = Random(seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "runs.db")
        asyncio.run(fill(db))
        intact, records = db.read_bytes(), {run: readable_records(db, run) for run in RUNS}
        answers = {words: command(db, *words).stdout for words in READINGS}
        for _ in range(copies):
            for file in Path(folder).glob("runs.db-[ws]*"):
                file.unlink()
            harm, content = harmed(intact, random)
            db.write_bytes(content)
            try:
                tally[judge(db, records, answers)] += 1
            except Exception as error:
                error.add_note(f"The store had {harm}.")
                raise
    click.echo("\n".join(f"{number:>7,} {what}" for what, number in tally.most_common()))


def harmed(intact: bytes, random: Random) -> tuple[str, bytes]:
    # Most of the file is payloads, while its structure is near the start of the file and of each page.
    place = random.randrange(random.choice((len(intact), len(intact), 32_000)))
    if random.random() < 0.2:
        return f"been cut to {place} bytes", intact[:place]
    content, bit = bytearray(intact), random.randrange(8)
    place -= random.choice((0, place % 2048 // 32 * 32))
    content[place] ^= 1 << bit
    return f"bit {bit} of byte {place} flipped", bytes(content)


def judge(db: Path, records: dict[str, list[Any]], answers: dict[tuple[str, str, str], str]) -> str:
    lost = set()
    for words, answer in answers.items():
        done = command(db, *words)
        assert "Error: " in done.stderr if done.exit_code else done.stdout == answer, f"{words} gave {done.output}"
        lost |= {words[1]} if done.exit_code else set()
    for run, recorded in records.items():
        prefix = readable_records(db, run)
        assert prefix == recorded[: len(prefix)], f"run {run} was misread"
        lost |= {run} if prefix != recorded else set()
        if len(prefix) > 1:
            shown = command(db, "show", run, "--at", str(len(prefix)), "--json")
            assert json.loads(shown.stdout or "{}").get("position") == len(prefix), f"show --at gave {shown.output}"
    command(db, "runs")
    found = command(db, "verify").exit_code
    assert found or not lost, f"verify finds nothing, but {lost} cannot be read"
    try:
        assert asyncio.run(fill(db, (RUNS[0], "new"))) == [expected(RUNS[0]), expected("new")], "a host misread"
    except sg.StreamgraphError as error:
        assert found, f"verify finds nothing, but a host says: {error}"
    return f"verify objected, and {len(RUNS) - len(lost)} of {len(RUNS)} runs were whole" if found else "harmless"


if __name__ == "__main__":
    main()
