"""Tools: what a model may call, and how one call of one is checked, approved and run."""

from treadle.tools.base import BaseTool
from treadle.tools.convert import ToolLike, to_tools, tool
from treadle.tools.events import ToolEndEvent, ToolStartEvent
from treadle.tools.functions import Tool
from treadle.tools.graphs import SharedReducer, total_usage
from treadle.tools.runtime import InjectedState, InjectedStore, InjectedToolCallId, ToolRuntime

__all__ = [
    "BaseTool",
    "InjectedState",
    "InjectedStore",
    "InjectedToolCallId",
    "SharedReducer",
    "Tool",
    "ToolEndEvent",
    "ToolLike",
    "ToolRuntime",
    "ToolStartEvent",
    "to_tools",
    "tool",
    "total_usage",
]
