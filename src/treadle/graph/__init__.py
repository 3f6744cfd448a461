"""Building graphs, running them, and reading their threads."""

from treadle.engine.program.config import Config
from treadle.engine.program.control import END, START, Command, Interrupt, Overwrite, Pause, RunControl, Send
from treadle.engine.program.messages import register_message
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy
from treadle.engine.program.state import Reducer
from treadle.engine.run.context import (
    Runtime,
    StreamWriter,
    get_config,
    get_runtime,
    get_store,
    get_stream_writer,
)
from treadle.engine.run.interrupts import interrupt
from treadle.engine.run.recorded import task
from treadle.engine.thread.snapshots import StateSnapshot, TaskSnapshot
from treadle.graph.builder import StateGraph
from treadle.graph.compiled import CompiledGraph
from treadle.storage.codec.classes import register_immutable
from treadle.storage.codec.trees import register_type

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
    "Reducer",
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
    "register_immutable",
    "register_message",
    "register_type",
    "task",
]
