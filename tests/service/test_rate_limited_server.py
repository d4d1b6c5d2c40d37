"""A real server that answers 429, as in the benchmark, with fewer calls and no stopwatch."""

import runpy
from pathlib import Path

measure = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/rate_limits.py"))["measure"]


async def test_a_declared_limit_draws_no_refusal(db):
    result = await measure(db, 13, 5, declared=True, window=2)
    assert (result.finished, result.refusals) == (13, 0)


async def test_every_call_finishes_when_the_limit_is_not_declared(db):
    result = await measure(db, 14, 10, declared=False)
    assert result.finished == 14 and result.refusals > 0
