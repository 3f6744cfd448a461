"""Middleware for agents that work for long: files, a plan, skills, and ways to use very many tools."""

from treadle.long_tasks.code_mode import CodeMode
from treadle.long_tasks.plan import Plan
from treadle.long_tasks.skills import Skills
from treadle.long_tasks.tool_search import ToolSearch
from treadle.long_tasks.workspace import Workspace, WorkspaceState

__all__ = ["CodeMode", "Plan", "Skills", "ToolSearch", "Workspace", "WorkspaceState"]
