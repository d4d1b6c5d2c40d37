"""What the fuzzer has found."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import streamgraph as sg
from campaigns._stores import command, fill


def test_a_run_number_out_of_range_is_damage(tmp_path):
    asyncio.run(fill(db := tmp_path / "runs.db", ("r",)))
    with closing(sqlite3.connect(db, isolation_level=None)) as sql:
        sql.execute("UPDATE runs SET number = ?", (2**62,))
    with sg.open(db) as runs, pytest.raises(sg.StoreDamaged):
        runs["r"].snapshot()
    assert command(db, "verify").exit_code == 1
