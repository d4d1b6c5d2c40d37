"""Temporal's development server on loopback, with a synced SQLite file, eager starts and no workflow sandbox."""

import asyncio
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from typing import Any
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.workflow_streams import WorkflowStream, WorkflowStreamClient
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import Skipped, Trial, expect, jobs

QUEUE = "benchmark"
BATCH = 1000  # Activities in flight, of which the server allows 2,000, and messages to a stored signal.
SETTINGS = (
    "frontend.enableServerVersionCheck=false",
    "system.enableActivityEagerExecution=true",
    "history.transferProcessorMaxPollRPS=10000",  # By default, polling limits the pace of dependent steps.
)


async def fan_out(trial: Trial, n: int) -> None:
    async with _connected(trial) as client:
        with trial.timed(n):
            expect(await _run(client, FanOut, n), jobs.total(n))


async def runs(trial: Trial, n: int) -> None:
    async with _connected(trial) as client:
        with trial.timed(n * jobs.RUN_STEPS):
            await jobs.expect_runs(_run(client, FanOut, jobs.WIDTH) for _ in range(n))


async def loop(trial: Trial, n: int) -> None:
    async with _connected(trial) as client:
        with trial.timed(n):
            expect(await _run(client, CountTo, n), n)


async def pipeline(trial: Trial, n: int) -> None:
    async with _connected(trial) as client:
        with trial.timed(n):
            expect(await _run(client, Lanes, n), jobs.total(n))


async def messages(trial: Trial, n: int) -> None:
    async with _connected(trial) as client:
        with trial.timed(n):
            sender = await _start(client, Sender, n)
            topic = WorkflowStreamClient.create(client, sender.id).topic("out", type=str)
            await jobs.expect_messages((item.data async for item in topic.subscribe(poll_cooldown=timedelta())), n)
            await sender.result()


@activity.defn
async def echo(value: int) -> int:
    return value


pass_stage = activity.defn(jobs.pass_stage)


@activity.defn
async def send(n: int) -> int:
    async with WorkflowStreamClient.from_within_activity() as stream:
        topic = stream.topic("out", type=str)
        for index in range(n):
            topic.publish(jobs.message(index))
            if (index + 1) % BATCH == 0:
                await stream.flush()
    return n


async def _call(function: Any, *arguments: int) -> int:
    return int(await workflow.execute_activity(function, args=arguments, start_to_close_timeout=timedelta(minutes=10)))


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, n: int) -> int:
        room = asyncio.Semaphore(BATCH)

        async def task(value: int) -> int:
            async with room:
                return await _call(echo, value)

        numbers = range(await _call(echo, n))
        return await _call(echo, sum(await asyncio.gather(*map(task, numbers))))


@workflow.defn
class CountTo:
    @workflow.run
    async def run(self, n: int) -> int:
        value = 0
        while value < n:
            value = await _call(echo, value + 1)
        return value


@workflow.defn
class Lanes:
    @workflow.run
    async def run(self, n: int) -> int:
        async def lane(item: int) -> int:
            for stage in range(jobs.STAGES):
                item = await _call(pass_stage, stage, item)
            return item

        return sum(await asyncio.gather(*map(lane, range(n))))


@workflow.defn
class Sender:
    def __init__(self) -> None:
        self.stream = WorkflowStream()

    @workflow.run
    async def run(self, n: int) -> int:
        return await _call(send, n)


async def _start(client: Client, flow: Any, n: int) -> Any:
    return await client.start_workflow(flow.run, n, id=uuid4().hex, task_queue=QUEUE, request_eager_start=True)


async def _run(client: Client, flow: Any, n: int) -> int:
    return int(await (await _start(client, flow, n)).result())


@asynccontextmanager
async def _connected(trial: Trial) -> AsyncIterator[Client]:
    with _server(trial) as address:
        client = await Client.connect(address)
        async with Worker(
            client,
            task_queue=QUEUE,
            workflows=[FanOut, CountTo, Lanes, Sender],
            activities=[echo, pass_stage, send],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_concurrent_activities=BATCH,
            max_eager_activity_reservations_per_workflow_task=BATCH,
        ):
            await _run(client, CountTo, 3)  # The server finishes starting up on its first workflow.
            yield client


@contextmanager
def _server(trial: Trial) -> Iterator[str]:
    if not shutil.which("temporal"):
        raise Skipped("the `temporal` command is not on PATH; conda-forge has it as temporalio-cli")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [
        *("temporal", "server", "start-dev", "--headless", "--log-level=never", f"--ip={host}", f"--port={port}"),
        *(f"--db-filename={trial.db}", "--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"),
        *(f"--dynamic-config-value={setting}" for setting in SETTINGS),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            if not (server.stdout and server.stdout.readline()):  # Its banner comes once it listens.
                raise RuntimeError("Temporal's server exited before it was ready")
            yield f"{host}:{port}"
        finally:
            server.kill()
