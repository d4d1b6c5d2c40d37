"""Everything that reads a run also reads another tool's recording."""

import pytest
from pytest import approx

import streamgraph as sg
from streamgraph.projections.importers import Called, Ended, Importer, Returned, Spent, Started, import_recording


class Team(Importer):
    """A lead works 1 s, starts two children that take 4 s and 6 s, waits for both, and works 1 s more."""

    name = "team"

    def __init__(self, timed):
        self.timed = timed

    def recognises(self, head):
        return head == "team"

    def read(self, recording):
        def at(seconds):
            return 1000.0 + seconds if self.timed else None

        yield Started("lead", at(0))
        for child in "ab":
            yield Called("lead", at(1), id=child, tool="spawn")
            yield Started(child, at(1), parent="lead", call=child)
        for child, end in (("a", 5), ("b", 7)):
            yield Spent(child, at(end), id=child, usage=sg.Usage(tokens=end), model="small")
            yield Ended(child, at(end), value=child)
            yield Returned("lead", at(end), id=child)
        yield Ended("lead", at(8), value="both")


def imported(tmp_path, timed):
    (tmp_path / "team.txt").write_text("team")
    import_recording(tmp_path / "team.txt", tmp_path / "team.db", id="r", importers=[Team(timed)])
    return tmp_path / "team.db"


def test_a_recording_with_times(tmp_path, read):
    run = read(db=imported(tmp_path, True))
    assert [it.operator for it in run.why().lineage.shown] == ["lead", "b", "a"]
    assert run.why("a").independent_of.shown == ["b"]
    assert [it.type for it in run.why("a").started_by.shown[:2]] == ["OperatorStarted", "ToolCalled"]
    assert {it.operator: it.critical_seconds for it in run.timeline().tracks.shown} == {"lead": 2, "a": 0, "b": 6}
    assert [run.whatif({"concurrency": n}).predicted.seconds for n in (1, 2)] == approx([12, 8])
    assert all(run.why(at=at).as_json() for at in range(1, run.position))
    with pytest.raises(sg.StreamgraphError, match="can only be read"):
        run.replay()


def test_without_times_they_stay_unknown(tmp_path, read):
    run = read(db=imported(tmp_path, False))
    assert (run.timeline().seconds, run.cost().total.seconds, run.cost().total.usage.tokens) == (None, None, 12)
    with pytest.raises(sg.StreamgraphError, match="has no times"):
        run.whatif()
