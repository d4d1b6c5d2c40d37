"""The example service under real uvicorn, with several workers."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from support import check_replays

WORKERS = 3


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    command = [sys.executable, "-m", "uvicorn", "signed_app:app", "--app-dir", Path(__file__).parent, "--no-access-log"]
    command += ["--host", "127.0.0.1", "--port", "0", "--workers", str(WORKERS), "--timeout-worker-healthcheck", "60"]
    environment = os.environ | {"OTEL_SDK_DISABLED": "true"}
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while log.count("startup complete") < WORKERS:
                line = server.stderr.readline()
                log += line
                assert line and "Traceback" not in line, log
            with httpx.Client(
                base_url=re.search(r"http://127\.0\.0\.1:\d+", log)[0],
                headers={"X-Customer": "acme", "Connection": "close"},  # Each request may reach another worker.
                timeout=60,
                trust_env=False,
            ) as client:
                yield client
        finally:
            server.terminate()
    check_replays(folder / "service.db")


def read(client, name, after=0, until="RunEnded"):
    records = []
    with client.stream("GET", f"/runs/{name}/records", headers={"Last-Event-ID": str(after)}) as response:
        for line in response.iter_lines():
            if line.startswith("data: "):
                records.append(json.loads(line.removeprefix("data: ")))
                if records[-1]["type"] == until:
                    return records
    raise AssertionError(f"the stream ended before {until}")


def answer(client, name, decision="approve"):
    gate = read(client, name, until="GateOpened")[-1]["data"]["gate"]
    return client.post(f"/runs/{name}/answers", json={"gate": gate, "decision": decision})


def kill(pid):
    """Return once it is gone, so that it accepts no further connection."""
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        while True:
            os.kill(pid, 0)
            time.sleep(0.01)


def test_bad_requests_are_refused_and_customers_are_kept_apart(client):
    assert [client.put("/runs/a", json={"topic": topic}).status_code for topic in "xxy"] == [204, 204, 409]
    assert client.put("/runs/%07", json={"topic": "x"}).status_code == 422
    for path in "/runs/a", "/runs/a/records":
        response = client.get(path, headers={"X-Customer": "acne"})
        assert response.status_code == 404 and "acme" not in response.text
    assert [answer(client, "a", decision).status_code for decision in ("maybe", "reject", "approve")] == [422, 204, 409]
    assert read(client, "a")[-1]["status"] == "completed"
    assert client.get("/runs/a").json()["output"] is None


def test_runs_and_their_streams_outlive_the_worker_that_started_them(client):
    pids = {"waiting": client.put("/runs/waiting", json={"topic": "waiting"}).headers["X-Pid"]}
    before = read(client, "waiting", until="GateOpened")
    for name in "bcdef":
        pids[name] = client.put(f"/runs/{name}", json={"topic": name}).headers["X-Pid"]
    kill(int(pids["waiting"]))
    for name in pids:
        assert answer(client, name).status_code == 204
        types = [each["type"] for each in read(client, name)]
        assert types.count("GateOpened") == 1 and ("RunResumed" in types) == (pids[name] == pids["waiting"])
        assert client.get(f"/runs/{name}").json()["output"] == f"Published: We are pleased to announce {name}."
    assert before + read(client, "waiting", after=before[-1]["position"]) == read(client, "waiting")
