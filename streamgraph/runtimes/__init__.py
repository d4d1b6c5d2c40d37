"""What executes an attempt: agents, and the context through which they report."""

from streamgraph.runtimes._agent import Agent, AgentLike, Call, ModelAgent, agent, as_agent, is_model_agent
from streamgraph.runtimes._briefing import Session
from streamgraph.runtimes._context import BlockingContext, Context, usage_of
from streamgraph.runtimes._runtime import Runtime
from streamgraph.runtimes._threads import Threads

__all__ = [
    "Agent",
    "AgentLike",
    "BlockingContext",
    "Call",
    "Context",
    "ModelAgent",
    "Runtime",
    "Session",
    "Threads",
    "agent",
    "as_agent",
    "is_model_agent",
    "usage_of",
]
