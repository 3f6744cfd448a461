"""Building graphs, running them, and reading their threads."""

from treadle.engine.config import Config
from treadle.engine.context import (
    Runtime,
    StreamWriter,
    get_config,
    get_runtime,
    get_store,
    get_stream_writer,
)
from treadle.engine.control import END, START, Command, Interrupt, Overwrite, Pause, RunControl, Send
from treadle.engine.interrupts import interrupt
from treadle.engine.policies import CachePolicy, InMemoryCache, RetryPolicy
from treadle.engine.recorded import task
from treadle.engine.snapshots import StateSnapshot, TaskSnapshot
from treadle.graph.builder import StateGraph
from treadle.graph.compiled import CompiledGraph
from treadle.storage.codec import register_type

GraphInterrupt = Pause
RunnableConfig = Config
CompiledStateGraph = CompiledGraph

__all__ = [
    "END",
    "START",
    "CachePolicy",
    "Command",
    "CompiledGraph",
    "CompiledStateGraph",
    "Config",
    "GraphInterrupt",
    "InMemoryCache",
    "Interrupt",
    "Overwrite",
    "RetryPolicy",
    "RunControl",
    "RunnableConfig",
    "Runtime",
    "Send",
    "StateGraph",
    "StateSnapshot",
    "StreamWriter",
    "TaskSnapshot",
    "get_config",
    "get_runtime",
    "get_store",
    "get_stream_writer",
    "interrupt",
    "register_type",
    "task",
]
