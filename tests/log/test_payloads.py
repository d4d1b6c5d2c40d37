"""Payloads that resemble earlier ones are kept as deltas, which nobody can tell but by the store's size."""

import os
import random
import sqlite3
from contextlib import closing
from itertools import count

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from log.log_helpers import blobs, digest, start, step

from streamgraph.log import open_store
from streamgraph.vocabulary.errors import StoreDamaged, StoreError

encode = msgspec.msgpack.encode


def noise(seed, size=1024):
    return random.Random(seed).randbytes(size)


def store_all(store, run, contents, *, end=False):
    assert not store.commit([start(run)])
    for first, content in enumerate(contents, 2):
        assert not store.commit([step(run, first, blobs=blobs(content))])
    if end:
        assert not store.commit([step(run, len(contents) + 2, ended=2.0)])


@pytest.fixture
def stored(address, request):
    """Gives the contents of the rows that hold payloads."""

    def stored():
        if isinstance(address, str):
            query = f"SELECT content FROM {address.rpartition('=')[2]}.blobs"
            return [content for (content,) in request.getfixturevalue("server").sql(query)]
        with closing(sqlite3.connect(address)) as connection:
            return [content for (content,) in connection.execute("SELECT content FROM blobs")]

    return stored


PARTS = [noise(index) for index in range(120)]
GROWTH = {
    "list": lambda n: [encode(PARTS[:n])],
    "front": lambda n: [encode(PARTS[:n][::-1])],
    "repetitive": lambda n: [encode(["x" * 1024] * n)],
    "window": lambda n: [encode(PARTS[max(0, n - 30) : n])],
    "record": lambda n: [encode({"round": n * 7, "a": PARTS[:n:2], "b": PARTS[1:n:2], "last": str(n)})],
    "side by side": lambda n: [encode([noise(-1, 3000), *(noise(f"{it}/{k}") for k in range(n))]) for it in range(3)],
}


@pytest.mark.parametrize("shape", GROWTH)
def test_a_growing_value_costs_what_it_gains(store, stored, shape):
    contents = [content for n in range(1, 81) for content in GROWTH[shape](n)]
    store_all(store, "r", contents)
    assert sum(map(len, stored())) < (2048 if shape == "window" else 1500) * len(contents)
    assert [store.blob(digest(content)) for content in contents] == contents


RUN_IDS = map(str, count())
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3000), st.sampled_from([0, 1, 40, 2000]), st.booleans()))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EDITS, max_size=12))
def test_any_edits_read_back(store, rounds):
    run = next(RUN_IDS)
    contents = [noise(run, 9000) + bytes(3000)]
    for edits in rounds:
        content = contents[-1]
        for place, cut, added, blank in edits:
            at = int(place * len(content))
            content = content[:at] + (bytes(added) if blank else noise(at, added)) + content[at + cut :]
        contents.append(content)
    store_all(store, run, contents + contents[::-1])
    assert [store.blob(digest(content)) for content in contents] == contents


def test_a_value_that_changes_without_growing_is_stored_whole_now_and_then(store, stored):
    store_all(store, "r", [noise(0, 4000) + b"%d" % n for n in range(100)])
    assert 3 <= sum(len(content) > 4000 for content in stored()) <= 5


def test_deleting_a_run_leaves_only_what_others_have(store, stored):
    secret, common = noise("secret"), noise("common", 9000)
    later = [common + noise(1), common + noise(1) + noise(2)]
    store_all(store, "first", [secret + common, *later, later[1] + noise("own")], end=True)
    store_all(store, "second", later, end=True)
    store_all(store, "third", later[1:], end=True)
    store.delete(["first"])
    assert [store.blob(digest(content)) for content in later] == later
    assert not any(part[100:200] in content for part in (secret, noise("own")) for content in stored())
    store.delete(["second"])
    assert (stored(), store.verify()) == (later[1:], [])
    store.delete(["third"])
    assert stored() == []


def test_two_runs_that_rest_on_each_others_payloads_make_no_circle(store):
    one, other = noise(0, 5000), noise(0, 5000) + b"more"
    store.commit([start("b", blobs=blobs(one, other)), start("a", blobs=blobs(other, one))])
    assert [store.blob(digest(one)), store.blob(digest(other))] == [one, other]


def test_nothing_rests_on_a_payload_that_was_refused_or_deleted(store):
    store.commit([start("r")])
    assert store.commit([start("r", blobs=blobs(noise(0, 5000)))]) == {"r"}
    store.commit([step("r", 2, blobs=blobs(noise(0, 5100)), ended=2.0)])
    assert store.verify() == []
    store.delete(["r"])
    store.commit([start("r", blobs=blobs(noise(0, 5200)))])
    assert store.blob(digest(noise(0, 5200))) == noise(0, 5200)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STREAMGRAPH_HISTORIES", 2))))
def test_payloads_read_back_whatever_befalls_their_runs(address, request, stored, seed):
    """Two hosts store overlapping values, while commits fail, are refused or sent again, and runs move and go."""
    rng, relay = random.Random(seed), None
    if isinstance(address, str):
        relay = request.getfixturevalue("relay")
        address = address.replace(f":{request.getfixturevalue('server').port}/", f":{relay.port}/")
    values = [b"".join(PARTS[first:last]) for first in range(3) for last in range(6, 14)]
    runs = {}  # Each with its host, epoch, next position and values.

    def append(run):
        _, epoch, first, _ = runs[run]
        return step(run, first, epoch=epoch, blobs=blobs(*rng.sample(values, 2)))

    with open_store(address, write=True) as one, open_store(address, write=True) as other:
        for _ in range(60):
            run, host = rng.choice("abcd"), rng.choice([one, other])
            if run not in runs:
                assert not host.commit([start(run)])
                runs[run] = [host, 1, 2, set()]
            holder, epoch, first, _ = runs[run]
            appends = [append(each) for each in runs]
            match rng.choice(["commit", "commit", "fail", "archive", "move", "delete"]):
                case "commit":
                    if relay and rng.random() < 0.2:
                        relay.lose_answer_to = b'"expected"'
                    refused = host.commit(appends)
                    assert refused == {each for each in runs if runs[each][0] is not host}
                    for each in (each for each in appends if each.run not in refused):
                        runs[each.run][2] += 1
                        runs[each.run][3].update(each.blobs.values())
                case "fail":
                    with pytest.raises(StoreError):
                        host.commit([*appends, start("\ud800")])
                case "archive":  # Its holder's next commit is turned back once.
                    host.archive([run])
                case "move":
                    holder.release(run, epoch)
                    runs[run][:2] = host, host.claim(run)
                case "delete":
                    assert not holder.commit([step(run, first, epoch=epoch, ended=2.0)])
                    host.delete([run])
                    del runs[run]
            kept = {value for *_, own in runs.values() for value in own}
            assert all(host.blob(digest(value)) == value for value in kept)
        assert (len(stored()), one.verify()) == (len(kept), [])


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM blobs WHERE number = 1",
        "UPDATE blobs SET base = digest",
        "UPDATE blobs SET content = x'00' WHERE number = 2",
        "UPDATE blobs SET content = x'9192ffcf7fffffffffffffff' WHERE number = 2",
    ],
)
def test_a_broken_chain_is_damage(tmp_path, damage):
    contents = [noise(0, size) for size in (4000, 5000, 6000)]
    with open_store(tmp_path / "runs.db", write=True) as store:
        store_all(store, "r", contents)
    with closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
        connection.executescript(damage)
    with open_store(tmp_path / "runs.db") as store, pytest.raises(StoreDamaged, match="payload"):
        store.blob(digest(contents[-1]))
