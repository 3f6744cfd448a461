"""Building graphs, running them, and reading their threads."""

from importlib import import_module
from typing import TYPE_CHECKING

from treadle.engine.interface.config import RECURSION_LIMIT, Config, StreamMode
from treadle.engine.interface.config import merge as merge_configs
from treadle.engine.interface.control import (
    ABSENT,
    END,
    INTERRUPT,
    START,
    Command,
    GraphBubbleUp,
    Interrupt,
    NodeError,
    Overwrite,
    ParentCommand,
    Pause,
    RunControl,
    Send,
)
from treadle.engine.interface.current import (
    as_task,
    current_task,
    get_config,
    get_runtime,
    get_store,
    get_stream_writer,
    require_task,
)
from treadle.engine.interface.keys import EphemeralValue, IsLastStep, RemainingSteps, UntrackedValue
from treadle.engine.interface.observer import Chunk, Event, Observer, Span, add_observer, remove_observer
from treadle.engine.interface.task import (
    ExecutionInfo,
    FlowNode,
    Function,
    GraphCall,
    Memo,
    Progress,
    Runtime,
    StreamWriter,
    Task,
    Wrapper,
)
from treadle.engine.program.messages import register_message
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy
from treadle.engine.program.state import Reducer, isolated
from treadle.engine.run.interrupts import NodeInterrupt, interrupt
from treadle.engine.run.retries import within
from treadle.engine.thread.reading import Step
from treadle.engine.thread.snapshots import StateSnapshot, TaskSnapshot
from treadle.graph.builder import StateGraph
from treadle.graph.compiled import CompiledGraph, GraphTool
from treadle.graph.functions import never_blocks, read_function
from treadle.graph.running import (
    AnyConfig,
    Ending,
    GraphOutput,
    RunHandle,
    RunOptions,
    StateUpdate,
    StreamPart,
)
from treadle.graph.steering import Steered
from treadle.storage.codec.classes import register_immutable
from treadle.storage.codec.trees import register_type
from treadle.storage.log.backend import CheckpointTuple

GraphInterrupt = Pause
RunnableConfig = Config
CompiledStateGraph = CompiledGraph

__all__ = [
    "ABSENT",
    "END",
    "INTERRUPT",
    "RECURSION_LIMIT",
    "START",
    "AnyConfig",
    "CachePolicy",
    "CheckpointInfo",
    "CheckpointTuple",
    "Chunk",
    "Command",
    "CompiledGraph",
    "CompiledStateGraph",
    "Config",
    "CustomEvent",
    "DoneEvent",
    "Drawing",
    "Ending",
    "EphemeralValue",
    "Event",
    "ExecutionInfo",
    "FlowNode",
    "Function",
    "GraphBubbleUp",
    "GraphCall",
    "GraphInfo",
    "GraphInterrupt",
    "GraphOutput",
    "GraphTool",
    "InMemoryCache",
    "Interrupt",
    "InterruptEvent",
    "IsLastStep",
    "Memo",
    "NodeEndEvent",
    "NodeError",
    "NodeInfo",
    "NodeInterrupt",
    "NodeStartEvent",
    "Observer",
    "Overwrite",
    "ParentCommand",
    "Pause",
    "Progress",
    "Reducer",
    "RemainingSteps",
    "RetryPolicy",
    "RunControl",
    "RunHandle",
    "RunOptions",
    "RunnableConfig",
    "Runtime",
    "Send",
    "Span",
    "StateGraph",
    "StateSnapshot",
    "StateUpdate",
    "Steered",
    "Step",
    "StreamMode",
    "StreamPart",
    "StreamWriter",
    "Task",
    "TaskSnapshot",
    "ThreadReader",
    "ThreadTree",
    "UntrackedValue",
    "Wrapper",
    "add_observer",
    "as_task",
    "current_task",
    "entrypoint",
    "get_config",
    "get_runtime",
    "get_store",
    "get_stream_writer",
    "interrupt",
    "isolated",
    "merge_configs",
    "never_blocks",
    "read_function",
    "register_immutable",
    "register_message",
    "register_type",
    "remove_observer",
    "require_task",
    "task",
    "within",
]
_EVENTS = ("CustomEvent", "DoneEvent", "InterruptEvent", "NodeEndEvent", "NodeStartEvent")
_LAZY = {
    "task": "treadle.engine.run.recorded",
    "entrypoint": "treadle.graph.entrypoints",
    "Drawing": "treadle.graph.drawing",
    "ThreadReader": "treadle.graph.threads",
    **dict.fromkeys(("GraphInfo", "NodeInfo"), "treadle.engine.interface.description"),
    **dict.fromkeys(("CheckpointInfo", "ThreadTree"), "treadle.engine.thread.tree"),
    **dict.fromkeys(_EVENTS, "treadle.engine.interface.events"),
}

if TYPE_CHECKING:
    from treadle.engine.interface.description import GraphInfo, NodeInfo
    from treadle.engine.interface.events import (
        CustomEvent,
        DoneEvent,
        InterruptEvent,
        NodeEndEvent,
        NodeStartEvent,
    )
    from treadle.engine.run.recorded import task
    from treadle.engine.thread.tree import CheckpointInfo, ThreadTree
    from treadle.graph.drawing import Drawing
    from treadle.graph.entrypoints import entrypoint
    from treadle.graph.threads import ThreadReader
else:

    def __getattr__(name):
        """`task` needs asyncio, which is slow to import, and most runs need none of the rest."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
