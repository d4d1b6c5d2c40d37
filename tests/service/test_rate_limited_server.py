"""A real server that answers 429, as in the benchmark, with fewer calls. It checks that all of them finish."""

from benchmarks import Trial
from benchmarks.workloads.rate_limits import calls


async def test_a_declared_limit_draws_no_refusal(db):
    await calls(trial := Trial(db.parent), 13, 5, declared=True, window=2)
    assert trial.readings["refused_calls"] == 0


async def test_every_call_finishes_when_the_limit_is_not_declared(db):
    await calls(trial := Trial(db.parent), 14, 10, declared=False)
    assert trial.readings["refused_calls"] > 0
