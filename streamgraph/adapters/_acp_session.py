"""The course of one attempt with an ACP agent: open or load its session, then take turns until there is a result."""

import asyncio
from contextlib import suppress
from typing import Any, cast

import acp
import msgspec
from acp import schema
from pydantic import ValidationError

from streamgraph.adapters._acp_client import Client
from streamgraph.adapters._acp_wire import Wire
from streamgraph.adapters._child import Child, ProgramFailed
from streamgraph.adapters.prompt import quote, schema_for
from streamgraph.runtimes import Context
from streamgraph.values import encode, validator
from streamgraph.vocabulary.errors import BadValue

MAX_REPAIRS = 2

_RESUMED = "You were interrupted. Go on with the task below, and do not repeat what you have already done."
_AGAIN = "Then give your whole answer again, as only your last message is kept."
_FRESH_FOLDER = "Your working folder has been reset, so make again any changes that you had made in it."


class Session:
    def __init__(self, ctx: Context, child: Child, cwd: str, startup_timeout: float, stop_grace: float) -> None:
        self._ctx, self._child, self._cwd = ctx, child, cwd
        self._startup_timeout, self._stop_grace = startup_timeout, stop_grace
        self._client = Client(ctx, child)
        self._wire = Wire(child, self._client.on_update)
        self._agent = acp.connect_to_agent(cast(acp.Client, self._client), self._wire)

    async def run(self, task: str) -> Any:
        try:
            return await self._work(await self._open(), task)
        except ConnectionError:
            if self._wire.fault:
                raise self._wire.fault from None
            with suppress(TimeoutError):  # How it exits says more, if it does.
                await asyncio.wait_for(self._child.finish(), self._stop_grace + 1)
            raise ProgramFailed("hung up before it had answered") from None
        except acp.RequestError as error:
            raise ProgramFailed(f"answered with an error: {error} {error.data or ''}".strip()) from None
        except ValidationError as error:
            raise ProgramFailed(f"answered with something that is not an ACP {error.title}") from None
        finally:
            await self._agent.close()

    async def _open(self) -> list[str]:
        """Gives what the agent must be told of an earlier attempt."""
        ctx = self._ctx
        files = schema.FileSystemCapabilities(read_text_file=True, write_text_file=ctx.workspace_access != "read")
        try:
            async with asyncio.timeout(self._startup_timeout):
                hello = await self._agent.initialize(acp.PROTOCOL_VERSION, schema.ClientCapabilities(fs=files))
                if hello.protocol_version != acp.PROTOCOL_VERSION:
                    raise ProgramFailed(f"speaks version {hello.protocol_version} of ACP, not {acp.PROTOCOL_VERSION}")
                if ctx.runtime_id and await self._load(ctx.runtime_id, hello.agent_capabilities):
                    self._id = ctx.runtime_id
                    return [_RESUMED, _FRESH_FOLDER] if self._client.is_disposable else [_RESUMED]
                self._id = (await self._agent.new_session(self._cwd)).session_id
        except TimeoutError:
            raise ProgramFailed(f"opened no session in {self._startup_timeout:g} s; see `startup_timeout`") from None
        self._client.memory.usd = 0.0
        await ctx.identify(self._child.secrets.hide(self._id))
        return []

    async def _load(self, id: str, able: schema.AgentCapabilities | None) -> bool:
        why = "it does not offer to"
        try:
            if able and able.session_capabilities and able.session_capabilities.resume:
                await self._agent.resume_session(session_id=id, cwd=self._cwd)
                return True
            if able and able.load_session:
                await self._agent.load_session(session_id=id, cwd=self._cwd)
                return True
        except acp.RequestError as error:
            why = str(error)
        if self._client.memory.had_effects:
            raise ProgramFailed(
                f"cannot load session {id} ({why}), and a new one might repeat its effects. "
                "To start afresh, invalidate the operator's result"
            )
        return False

    async def _work(self, preface: list[str], task: str) -> Any:
        wanted, repairs = schema_for(self._ctx), 0
        form = [] if wanted is None else [f"Your last message must be only JSON that fits this schema: {quote(wanted)}"]
        prompt, answer = [*preface, task, *form], None
        while True:
            advice = [f"Advice on your task: {quote(text)}" for text in await self._ctx.advice()]
            if prompt or advice:
                answer = await self._turn("\n\n".join(prompt + advice if prompt else [*advice, _AGAIN])) or answer
                prompt = []
                continue
            try:
                return self._child.as_result(answer if wanted is None else _parsed(answer or "", wanted))
            except (BadValue, msgspec.DecodeError, RecursionError) as error:
                if (repairs := repairs + 1) > MAX_REPAIRS:
                    raise ProgramFailed(f"gave {repairs} answers that do not fit the schema: {error}") from None
                prompt = [f"That answer cannot be used: {error}", *form]

    async def _turn(self, text: str) -> str | None:
        self._client.begin_turn(self._id)
        block = schema.TextContentBlock(type="text", text=text)
        turn = asyncio.create_task(self._agent.prompt(session_id=self._id, prompt=[block]))
        turn.add_done_callback(lambda _: turn.cancelled() or turn.exception())  # After a cancel, nobody asks.
        try:
            reason = (await asyncio.shield(turn)).stop_reason
        except asyncio.CancelledError:  # Given the chance, an agent leaves its session fit to be loaded.
            with suppress(Exception):
                async with asyncio.timeout(self._stop_grace):
                    await self._agent.cancel(session_id=self._id)
                    await asyncio.shield(turn)
            raise
        if reason != "end_turn":
            raise ProgramFailed(f"stopped before it had finished: {reason}")
        return await self._client.end_turn()


def _parsed(answer: str, wanted: dict[str, Any]) -> Any:
    value = msgspec.json.decode(answer.strip().removeprefix("```json").strip("`"))
    validator(wanted)(encode(value), bytes)
    return value
