"""Calls through a host to a loopback server that enforces a rate limit, with the limit declared and without."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import streamgraph as sg
from benchmarks import Case, Figure, Trial, expect, graphs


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


async def calls(trial: Trial, n: int, per_second: int, declared: bool, window: int = 1) -> None:
    g = sg.Graph("calls")
    g.output = g.map("call", call, g.input.items, needs={"provider": 1})
    pool = {"concurrency": 16, "rpm": 60 * per_second if declared else None}
    with serving(per_second * window, window) as provider:
        settings = {"limits": {"provider": pool}, "deps": provider.server_port}
        expect(await graphs.timed_result(trial, g, [*range(n)], n, **settings), [*range(n)])
    trial.readings["rate_percent"] = 100 * n / trial.readings["wall_s"] / per_second
    trial.readings["refused_calls"] = provider.refusals


_DECLARED, _UNDECLARED = (Case.of(calls, n=500, per_second=25, declared=declared) for declared in (True, False))

BENCHMARKS = {
    "rate_limits": [
        Figure("500 calls, of a declared 25 a second", _DECLARED["rate_percent"], at_least=95),
        Figure("answered with 429", _DECLARED["refused_calls"], at_most=0),
        Figure("the same, with no limit declared", _UNDECLARED["rate_percent"]),
        Figure("answered with 429", _UNDECLARED["refused_calls"]),
    ]
}
