"""Private copies of a folder, their changes as git patches, and the agent that merges those."""

from streamgraph.workspaces._copies import Copies, Copy
from streamgraph.workspaces._git import WorkspaceError
from streamgraph.workspaces._merge import Conflict, Merge, merge_patches

__all__ = ["Conflict", "Copies", "Copy", "Merge", "WorkspaceError", "merge_patches"]
