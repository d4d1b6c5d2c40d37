"""Tools for testing graphs and operator kinds."""

from streamgraph.testing._clock import VirtualLoop, virtual_time

__all__ = ["VirtualLoop", "virtual_time"]
