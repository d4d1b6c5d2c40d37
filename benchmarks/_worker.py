"""The process in which one case runs. It prints its readings, or why it was skipped, as one line of JSON."""

import asyncio
import json
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import Skipped, Trial


def main(folder: str, module: str, function: str, arguments: str) -> object:
    trial = Trial(Path(folder))
    try:
        asyncio.run(getattr(import_module(module), function)(trial, **json.loads(arguments)))
    except Skipped as reason:
        return {"skipped": str(reason)}
    except ModuleNotFoundError as error:
        if not module.startswith("benchmarks.peers."):
            raise
        return {"skipped": f"{error.name} is not installed: pip install -r benchmarks/requirements.txt"}
    return trial.readings


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
