"""What Treadle's own graphs, agents and stores make of LangChain's objects, and the other way round."""

from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from treadle import graph
from treadle import messages as own
from treadle.adapters import Kind
from treadle.graph import FlowNode
from treadle.langchain.graphs import with_context
from treadle.langchain.messages import as_langchain_message
from treadle.langchain.models import LangChainModel
from treadle.langchain.runnables import RunnableNode
from treadle.langchain.tools import LangChainTool, as_langchain_tool


def adapt(value: Any, kind: Kind) -> Any:
    if not isinstance(value, Runnable) or isinstance(value, FlowNode | graph.CompiledGraph):
        return value
    if kind == "tool":
        return LangChainTool(value) if isinstance(value, BaseTool) else value
    if kind == "model":
        return LangChainModel(value)
    return RunnableNode(value) if kind == "node" else value


def to_langchain(value: Any) -> Any:
    """One of Treadle's graphs as a runnable, a tool as a `BaseTool`, or a message as LangChain's.

    A list is converted item by item.
    """
    if isinstance(value, list):
        return [*map(to_langchain, value)]
    if isinstance(value, graph.CompiledGraph):
        return with_context(value)
    return as_langchain_message(value) if isinstance(value, own.BaseMessage) else as_langchain_tool(value)
