"""Our own workloads, a module for each group. Every module here has `BENCHMARKS`: lists of figures, by name."""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks import Figure


def discover() -> dict[str, list[Figure]]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return {name: figures for module in modules for name, figures in module.BENCHMARKS.items()}
