"""Private copies of a folder, their changes as git patches, and the agent that merges those."""

from streamgraph.workspaces._copies import Copies, Copy
from streamgraph.workspaces._git import WorkspaceError
from streamgraph.workspaces._merge import Conflict, Merge, merge_patches
from streamgraph.workspaces._scratch import Scratch, sweep, temporary_folder

__all__ = [
    "Conflict",
    "Copies",
    "Copy",
    "Merge",
    "Scratch",
    "WorkspaceError",
    "merge_patches",
    "sweep",
    "temporary_folder",
]
