"""Files that an agent reads and changes, kept in its thread or in a real folder."""

from treadle.long_tasks.workspace.middleware import Workspace
from treadle.long_tasks.workspace.state import WorkspaceState

__all__ = ["Workspace", "WorkspaceState"]
