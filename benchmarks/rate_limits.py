"""Calls through a host to a loopback server that enforces a rate limit, with the limit declared and without.

python benchmarks/rate_limits.py [CALLS [PER_SECOND]]
"""

import asyncio
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import streamgraph as sg


class Provider(HTTPServer):
    """Accepts `allowed` requests in any sliding `window` of seconds, and answers the rest with 429."""

    request_queue_size = 128

    def __init__(self, allowed: int, window: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.allowed, self.window = allowed, window
        self.recent: deque[float] = deque(maxlen=allowed)
        self.refusals = 0

    def admit(self) -> bool:
        now = time.monotonic()
        if len(self.recent) == self.allowed and now - self.recent[0] < self.window:
            self.refusals += 1
            return False
        self.recent.append(now)
        return True


class Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_GET(self) -> None:
        if self.server.admit():
            self.send_response_only(204)
        else:
            self.send_response_only(429)
            self.send_header("Retry-After", str(self.server.window))
        self.end_headers()


@contextmanager
def serving(allowed: int, window: int) -> Iterator[Provider]:
    with Provider(allowed, window) as provider:
        threading.Thread(target=provider.serve_forever, args=(0.05,)).start()
        try:
            yield provider
        finally:
            provider.shutdown()


async def call(ctx: sg.Context, item: int) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", ctx.deps)
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    head = await reader.read()
    writer.close()
    if wait := head.partition(b"Retry-After:")[2]:
        raise sg.RetryAfter(int(wait))
    return item


@dataclass
class Measurement:
    finished: int
    refusals: int
    seconds: float


async def measure(db: Path, calls: int, per_second: int, *, declared: bool, window: int = 1) -> Measurement:
    g = sg.Graph("calls")
    g.output = g.map("call", call, g.input.items, needs={"provider": 1})
    pool = {"concurrency": 16, "rpm": 60 * per_second if declared else None}
    with serving(per_second * window, window) as provider:
        async with sg.Host(db, limits={"provider": pool}, deps=provider.server_port) as host:
            began = time.perf_counter()
            run = await host.start(g, list(range(calls)))
            return Measurement(len(await run.result()), provider.refusals, time.perf_counter() - began)


def main(calls: int = 500, per_second: int = 25) -> None:
    print(f"{calls} calls; the server allows {per_second} in any second")
    for declared in True, False:
        with tempfile.TemporaryDirectory() as folder:
            result = asyncio.run(measure(Path(folder, "runs.db"), calls, per_second, declared=declared))
        share = result.finished / result.seconds / per_second
        print(
            f"{'declared' if declared else 'undeclared':>10}: {result.finished} finished in {result.seconds:.1f} s, "
            f"{share:.1%} of the allowed rate, {result.refusals} answered with 429"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
