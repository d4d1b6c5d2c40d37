"""An OpenAI-compatible chat server on loopback that answers from a script, and counts its calls.

A script is a function from a `Request` to a reply, or a list of replies, of which a conversation gets the one for its
turn. A reply is a `Reply`, or text.

    with ScriptedModel([calls("add", a=1, b=2), "It is 3"]) as server:
        agent = pydantic_ai.Agent(server.model())

It serves from a thread, so a host in a child process can be killed while the count goes on. To have the server itself
in a child, use `in_child("module:script")`, or `python tests/scripted_model.py FILE_OR_MODULE:SCRIPT`, which prints
its URL. `GET /counts` gives what `.counts` does.
"""

import asyncio
import contextlib
import inspect
import json
import os
import pkgutil
import runpy
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from typing import Any
from urllib.request import ProxyHandler, build_opener


@dataclass
class Reply:
    text: str | None = None
    tools: list = field(default_factory=list)  # Names, each with its arguments: a dict, or raw text.
    delay: float = 0.0
    status: int = 200  # With any other, `text` is the error's message.
    headers: dict = field(default_factory=dict)
    input_tokens: int = 10
    output_tokens: int = 5
    cached_tokens: int = 0


HANG = Reply(delay=3600)


def calls(tool, /, **arguments):
    return Reply(tools=[(tool, arguments)])


def rate_limited(seconds):
    return Reply("Slow down", status=429, headers={"Retry-After": str(seconds)})


@dataclass
class Request:
    body: dict
    headers: dict
    repeats: int = 0  # How many earlier requests had the same messages.
    status: int | None = None  # Set once it has been answered.

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def turn(self):
        """How many answers its conversation has had."""
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def tools(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", ())]

    @property
    def prompt(self):
        return self.said("user")[0]

    @property
    def instructions(self):
        return "\n".join(self.said("system", "developer"))

    def said(self, *roles):
        """The text of the messages with these roles. A tool's results have the role "tool"."""
        contents = [message["content"] or "" for message in self.messages if message["role"] in roles]
        return [each if isinstance(each, str) else "".join(part["text"] for part in each) for each in contents]

    def structured(self, value):
        """The reply that gives `value` as structured output, in the way that was asked for."""
        for tool in (tool["function"] for tool in self.body.get("tools", ())):
            if tool["name"].startswith("final_result"):
                wrapped = list(tool["parameters"].get("properties", ())) == ["response"]
                return Reply(tools=[(tool["name"], {"response": value} if wrapped else value)])
        return Reply(json.dumps(value))


def model_at(url: str, name: str = "scripted", key: str = "scripted-key") -> Any:
    """A pydantic-ai model that talks to a server."""
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key=key))


class ScriptedModel:
    def __init__(self, script):
        """A function may be `async`. It runs on the server's thread."""
        self.script = script if callable(script) else lambda request: script[request.turn]
        self.requests = []
        self._seen = {}
        self._faults = []

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        if self._faults:
            raise self._faults[0]

    def model(self, name="scripted", key="scripted-key"):
        return model_at(self.url, name, key)

    @property
    def finished(self):
        """The requests that got a whole, good answer."""
        return [request for request in self.requests if request.status == 200]

    @property
    def counts(self):
        """`repeated` counts the finished calls whose messages an earlier finished call had too."""
        finished = [json.dumps(request.messages) for request in self.finished]
        return {"calls": len(self.requests), "finished": len(finished), "repeated": len(finished) - len(set(finished))}

    async def received(self, count):
        """Wait until so many requests have come."""
        while len(self.requests) < count:
            await asyncio.sleep(0.005)

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        ready.set()
        await self._stop.wait()
        server.close()

    async def _connection(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while True:
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                if start.startswith("GET"):
                    writer.write(_response(200, json.dumps(self.counts)))
                    continue
                request = Request(json.loads(await reader.readexactly(int(headers["content-length"]))), headers)
                reply = await self._reply_to(request)
                if reader.at_eof():  # The client has gone, so this call never finished.
                    return
                request.status = reply.status
                writer.write(_answer(request, reply))
                await writer.drain()

    async def _reply_to(self, request):
        conversation = hash(json.dumps(request.messages))
        request.repeats = self._seen[conversation] = self._seen.get(conversation, -1) + 1
        self.requests.append(request)
        try:
            reply = self.script(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        except Exception as fault:
            self._faults.append(fault)
            reply = Reply(f"the script raised {fault!r}", status=400)
        reply = Reply(reply) if isinstance(reply, str) else reply
        await asyncio.sleep(reply.delay)
        return reply


def _answer(request, reply):
    if reply.status != 200:
        return _response(reply.status, json.dumps({"error": {"message": reply.text}}), reply.headers)
    tools = [
        {
            "index": index,
            "id": f"call_{request.turn}_{index}",
            "type": "function",
            "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
        }
        for index, (name, given) in enumerate(reply.tools)
    ]
    usage = {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
    head = {"id": f"chat_{request.turn}", "created": 1, "model": request.body["model"]}
    end = {"index": 0, "finish_reason": "tool_calls" if tools else "stop"}
    if not request.body.get("stream"):
        message = {"role": "assistant", "content": reply.text, "tool_calls": tools or None}
        whole = {**head, "object": "chat.completion", "choices": [{**end, "message": message}], "usage": usage}
        return _response(200, json.dumps(whole), reply.headers)
    text = reply.text or ""
    deltas = [{"content": piece} for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]
    deltas += [{"tool_calls": [tool]} for tool in tools]
    chunks = [{"choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]} for delta in deltas]
    chunks.append({"choices": [{**end, "delta": {}}], "usage": usage})
    events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    body = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return _response(200, body, {**reply.headers, "Content-Type": "text/event-stream"})


def _response(status, body, headers=()):
    fields = {"Content-Type": "application/json", "Content-Length": len(body.encode()), **dict(headers)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n{body}".encode()


@contextlib.contextmanager
def in_child(script):
    """Serve `FILE.py:NAME` or `MODULE:NAME` from a child process, and give its URL."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with subprocess.Popen([sys.executable, __file__, script], env=env, **pipes) as child:
        yield child.stdout.readline().strip()


def counts_at(url):
    with build_opener(ProxyHandler({})).open(url.removesuffix("/v1") + "/counts") as response:
        return json.load(response)


if __name__ == "__main__":
    place, _, name = sys.argv[1].rpartition(":")
    found = runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(sys.argv[1])
    with ScriptedModel(found) as served:
        print(served.url, flush=True)
        sys.stdin.read()  # It ends with its parent.
