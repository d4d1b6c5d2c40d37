"""A web service that drafts announcements, and publishes each one once its customer approves.

    pip install fastapi uvicorn
    uvicorn service:app --workers 4

Each worker process has a host on the same store. Any of them answers for any run, they share the model's limits, and
they adopt the runs of one that dies.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse

import streamgraph as sg


async def draft(ctx: sg.Context, topic: str) -> str:
    await asyncio.sleep(0.1)  # Call your model here.
    await ctx.usage(tokens=200)
    return f"We are pleased to announce {topic}."


async def publish(text: str) -> str:
    return f"Published: {text}"


graph = sg.Graph("announcement", input=str)
drafted = graph.task("draft", draft, graph.input, needs={"model": 1}, reserve={"tokens": 500}, timeout=60, retry=2)
graph.output = graph.task("publish", publish, graph.gate("review", drafted))

host = sg.Host("service.db", graphs=[graph], limits={"per_owner": 4, "model": {"concurrency": 2, "rpm": 600}})


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with host:
        yield


app = FastAPI(lifespan=lifespan)


async def authenticate(x_customer: Annotated[str, Header()]) -> str:
    """Authentication goes here. This believes a header, which is safe only behind a proxy that sets it."""
    return x_customer


Customer = Annotated[str, Depends(authenticate)]


async def own_run(customer: Customer, name: str) -> sg.Run[Any]:
    try:
        return await host.get(f"{customer}/{name}")  # With the customer in every id, nobody can name another's run.
    except sg.RunNotFound:  # Its message suggests similar ids, whoever owns them.
        raise HTTPException(404) from None


OwnRun = Annotated[sg.Run[Any], Depends(own_run)]


@app.put("/runs/{name}", status_code=204)
async def start(customer: Customer, name: str, topic: Annotated[str, Body(embed=True, max_length=1000)]) -> None:
    """Sending the same request again starts nothing new."""
    await host.start(graph, topic, id=f"{customer}/{name}", owner=customer, budget={"tokens": 2000})


@app.get("/runs/{name}")
async def show(run: OwnRun) -> dict[str, Any]:
    snapshot = (await run.snapshot()).as_json()
    return {field: snapshot[field] for field in ("status", "gates", "output", "usage")}


@app.get("/runs/{name}/records")
async def records(run: OwnRun, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    """Server-sent events. A client that reconnects, to any worker, goes on where it left off."""

    async def events() -> AsyncIterator[str]:
        async for record in run.records(after=last_event_id):
            shown = record.as_json()
            if record.type == "ResourceWaiting":  # Its holders may be other customers' runs.
                shown["data"] = shown["payload"] = {"reason": record.data["reason"]}
            yield f"id: {record.position}\ndata: {json.dumps(shown)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@app.post("/runs/{name}/answers", status_code=204)
async def answer(
    run: OwnRun,
    customer: Customer,
    gate: Annotated[str, Body()],
    decision: Annotated[Literal["approve", "reject"], Body()],
) -> None:
    receipt = await run.control(sg.AnswerGate(gate=gate, decision=decision), actor=sg.Actor("user", customer))
    if not receipt.applied:
        raise HTTPException(409, receipt.reason)


@app.exception_handler(sg.RunConflict)
@app.exception_handler(sg.BadValue)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409 if isinstance(error, sg.RunConflict) else 422)
