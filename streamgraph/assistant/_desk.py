"""What an outside assistant may do with a store, as tools that take and give JSON.

It is a supervisor and never a user: its plans are a model's, its controls are the supervisor's, and each of its runs
has the budget that the user set. It reaches only the runs of one owner. The store is not created before a graph starts.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic import Json as JsonText

from streamgraph.adapters.catalog import Catalog
from streamgraph.admission import violations_of
from streamgraph.assistant._terms import GUIDE, Json, described, finite
from streamgraph.host import Host, grants_for
from streamgraph.log import RunInfo, open_store
from streamgraph.supervisor import DEFINITION, Tool, tools_for
from streamgraph.vocabulary.errors import BadValue, PlanRejected, RunNotFound, RunSuspended, StreamgraphError, Violation
from streamgraph.vocabulary.plans import Budget

MAX_OPEN_RUNS = 8  # Or the budget could be multiplied at one stroke.
MAX_VIOLATIONS = 20
MAX_LISTED_RUNS = 20
_SUPERVISING = tools_for(cast(Any, None))  # Bound to no run: only their descriptions and schemas are read.
_RUN = {"type": "string", "description": "The run's id. By default, the latest run."}
_PLAN = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "objective": {"type": "string", "description": "What the whole run is to achieve."},
        "operators": {"type": "array", "items": DEFINITION},
        "output": {"type": "string", "description": "The operator whose result is the run's."},
    },
    "required": ["name", "operators", "output"],
}
_START = f"""\
Start a durable graph of the agents in list_catalog. A rejected plan starts nothing, and comes back with all its \
violations, each with a fix. Follow the run with wait_graph. When its work has settled it is idle: add work or finish \
it with update_graph, or it closes by itself after 300 s.
{GUIDE}"""


class _Start(BaseModel):
    model_config = ConfigDict(title="start_graph", extra="forbid", defer_build=True)

    plan: dict[str, Any] | JsonText[dict[str, Any]] = Field(union_mode="left_to_right")
    input: Any = None
    id: str | None = None


class Desk:
    def __init__(
        self,
        db: str | os.PathLike[str],
        catalog: Catalog,
        *,
        budget: Budget | Mapping[str, Any] | None = None,
        owner: str = "mcp",
        **settings: Any,
    ) -> None:
        """`settings` are further arguments of the host."""
        self._db, self._catalog, self._budget, self._owner = db, catalog, finite(budget), owner
        self._host = Host(db, agents=catalog.agents, limits=catalog.limits, workspaces=catalog.workspaces, **settings)
        self._leaving = contextlib.AsyncExitStack()
        self._open = False
        self._starting = asyncio.Lock()
        self._resumed: set[str] = set()
        self._tools: dict[str, dict[str, Tool]] = {}

    async def __aenter__(self) -> Self:
        await self._adopt()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._leaving.aclose()

    @staticmethod
    def offered() -> list[Json]:
        """Each tool's `name`, `description` and `input_schema`."""
        start = {
            "plan": _PLAN,
            "input": {"description": "Any JSON value. Operators read it as `input`."},
            "id": {"type": "string", "description": "Optional. The same id again starts no second run."},
        }
        tools: list[tuple[str, str, Json]] = [
            ("list_catalog", "The agents, pools and workspaces that a plan may name, and each run's budget.", {}),
            ("start_graph", _START, {"properties": start, "required": ["plan"]}),
            ("list_runs", "Your latest runs, newest first, with those of earlier connections.", {}),
        ]
        for tool in _SUPERVISING.values():
            properties = {"run": _RUN, **tool.parameters["properties"]}
            tools.append((tool.name, tool.description, tool.parameters | {"properties": properties}))
        return [
            {"name": name, "description": description, "input_schema": {"type": "object", "properties": {}} | schema}
            for name, description, schema in tools
        ]

    async def call(self, tool: str, arguments: Mapping[str, Any]) -> Json:
        """A tool's reply. Whatever went wrong is under `error`."""
        try:
            if tool in _SUPERVISING:
                return await self._supervise(tool, dict(arguments))
            if tool == "start_graph":
                return await self._start(_Start.model_validate(arguments))
            if tool == "list_catalog":
                return self._list_catalog()
            if tool == "list_runs":
                return {"runs": [_listed(info) for info in await self._latest(MAX_LISTED_RUNS)]}
            raise BadValue(f"there is no tool {tool!r:.80}; use {', '.join(each['name'] for each in self.offered())}")
        except ValidationError as error:
            return _rejection(violations_of(error))
        except PlanRejected as error:
            return _rejection(error.violations)
        except StreamgraphError as error:
            return {"error": str(error)}

    def _list_catalog(self) -> Json:
        catalog = self._catalog
        grants = grants_for(catalog.agents, catalog.limits, catalog.workspaces)
        listing = {
            "agents": described(catalog.agents),
            "pools": [pool for pool in grants.pools if pool != "concurrency"],
            "workspaces": [*grants.workspaces],
            "budget": self._budget.as_data(),
        }
        hint = "There are no agents. Ask the user to add `--catalog FILE` to the command `streamgraph mcp`."
        return listing if catalog.agents else listing | {"hint": hint}

    async def _start(self, given: _Start) -> Json:
        plan: Json = {"supervisor": {}} | given.plan
        if isinstance(plan["supervisor"], dict) and plan["supervisor"].get("agent"):
            message = "you supervise this run yourself"
            raise PlanRejected([Violation("invalid_field", "supervisor.agent", message, "Leave `agent` out.")])
        async with self._starting:
            await self._enter()
            running = [info.id for info in await self._unended(archived=None)]
            if len(running) >= MAX_OPEN_RUNS and given.id not in running:
                raise BadValue(f"{len(running)} runs are open; finish or stop one of them first: {json.dumps(running)}")
            run = await self._host.start(
                plan, given.input, id=given.id, budget=self._budget, owner=self._owner, author="model"
            )
        now = await run.snapshot()
        return {"run": run.id, "status": now.status, "budget": now.budget}

    async def _supervise(self, tool: str, arguments: Json) -> Json:
        wanted = arguments.pop("run", None)
        info = next(iter(await self._latest(1)), None)
        if info and wanted and wanted != info.id:
            info = await asyncio.to_thread(self._find, wanted)
        if info is None:
            subject = f"run {wanted!r:.80}" if wanted else "run yet"
            raise RunNotFound(f"you have no {subject}; see list_runs, or use start_graph")
        if info.id not in self._tools:
            self._tools[info.id] = tools_for(await self._host.get(info.id))
        tools = self._tools[info.id]
        reply = {"run": info.id} | await tools[tool](arguments)
        if info.parked:
            reply["parked"] = info.parked
        if tool == "wait_graph" and reply.get("state") == "ended":
            reply["status"] = (await (await self._host.get(info.id)).snapshot()).status
            reply["result"] = await tools["view_graph"]({"record": reply["position"]})
        return reply

    def _find(self, id: object) -> RunInfo | None:
        if isinstance(id, str) and id.isprintable():
            with open_store(self._db) as store, contextlib.suppress(RunNotFound):
                info = store.info(id)
                return info if info.owner == self._owner else None
        return None

    async def _latest(self, limit: int) -> list[RunInfo]:
        await self._adopt()
        return await self._host.runs(owner=self._owner, limit=limit) if self._open else []

    async def _unended(self, archived: bool | None) -> list[RunInfo]:
        return [
            info
            for status in ("running", "closing")
            for info in await self._host.runs(owner=self._owner, status=status, archived=archived)
        ]

    async def _adopt(self) -> None:
        """Take up its owner's runs that nobody coordinates, if there is a store yet."""
        if not (self._open or "://" in str(self._db) or os.path.exists(self._db)):
            return
        async with self._starting:
            await self._enter()
        for info in await self._unended(archived=False):
            if info.id not in self._resumed:
                self._resumed.add(info.id)
                with contextlib.suppress(RunSuspended):  # It stays parked, and each reply about it says why.
                    await self._host.resume(info.id)

    async def _enter(self) -> None:
        if not self._open:
            await self._leaving.enter_async_context(self._host)
            self._open = True


def _listed(info: RunInfo) -> Json:
    fields = {"run": info.id, "name": info.graph, "status": info.status}
    return fields | {"parked": info.parked} if info.parked else fields


def _rejection(violations: list[Violation]) -> Json:
    shown = [
        {"path": each.path[:300], "code": each.code, "message": each.message[:500], "fix": each.fix[:500]}
        for each in violations[:MAX_VIOLATIONS]
    ]
    error = f"nothing was started; correct {len(violations)} violation(s), and call start_graph again"
    return {"error": error, "violations": shown}
