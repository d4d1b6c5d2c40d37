"""The example service, with each response signed by the process that gave it."""

import os
import runpy
from pathlib import Path

app = runpy.run_path(str(Path(__file__).parents[2] / "examples/service.py"))["app"]


@app.middleware("http")
async def sign(request, call_next):
    response = await call_next(request)
    response.headers["X-Pid"] = str(os.getpid())
    return response
