"""What executes an attempt: agents, and the context through which they report."""

from streamgraph.runtimes._agent import Agent, agent, as_agent
from streamgraph.runtimes._context import BlockingContext, Context, Session, usage_of
from streamgraph.runtimes._runtime import Runtime
from streamgraph.runtimes._threads import Threads

__all__ = ["Agent", "BlockingContext", "Context", "Runtime", "Session", "Threads", "agent", "as_agent", "usage_of"]
