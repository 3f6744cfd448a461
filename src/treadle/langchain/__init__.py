"""Treadle for programs that are written on LangChain's messages, models, tools and runnables.

`treadle port` points LangGraph's imports here. Importing it also teaches Treadle's own graphs, agents and
savers about LangChain's objects. The rest of Treadle never imports it.
"""

from treadle.errors import import_extra

import_extra("langchain_core", "langchain")

from treadle.adapters import register_adapter
from treadle.errors import GraphRecursionError, InvalidUpdateError, NodeTimeoutError
from treadle.errors import RunDrainedError as GraphDrained
from treadle.graph import (
    END,
    INTERRUPT,
    START,
    CachePolicy,
    CheckpointTuple,
    EphemeralValue,
    ExecutionInfo,
    GraphBubbleUp,
    GraphInterrupt,
    GraphOutput,
    InMemoryCache,
    Interrupt,
    IsLastStep,
    NodeError,
    NodeInterrupt,
    Overwrite,
    ParentCommand,
    RemainingSteps,
    RetryPolicy,
    RunControl,
    Runtime,
    Send,
    StateSnapshot,
    StateUpdate,
    StreamMode,
    StreamPart,
    StreamWriter,
    UntrackedValue,
    get_stream_writer,
    task,
)
from treadle.graph import TaskSnapshot as PregelTask
from treadle.langchain.adapter import adapt, to_langchain
from treadle.langchain.channels import BinaryOperatorAggregate, DeltaChannel
from treadle.langchain.command import Command, register_command
from treadle.langchain.graphs import CompiledGraph, MessageGraph, StateGraph, entrypoint
from treadle.langchain.hints import (
    ActionRequest,
    All,
    Checkpointer,
    CheckpointMetadata,
    ContextT,
    DeprecatedKwargs,
    Durability,
    HumanInterrupt,
    HumanInterruptConfig,
    HumanResponse,
    InputT,
    Messages,
    OutputT,
    RunnableLike,
    StateT,
)
from treadle.langchain.injection import InjectedState, InjectedStore, ToolRuntime
from treadle.langchain.model_calls import TAG_HIDDEN, TAG_NOSTREAM, watch_model_calls
from treadle.langchain.models import register_sellers
from treadle.langchain.providers import init_chat_model, init_embeddings
from treadle.langchain.react import create_react_agent
from treadle.langchain.reducer import MessagesState, add_messages
from treadle.langchain.remote import RemoteException, RemoteGraph
from treadle.langchain.runnables import RunnableCallable, patch_configurable
from treadle.langchain.running import get_config, get_runtime, get_store, interrupt
from treadle.langchain.side_writes import CONFIG_KEY_READ, CONFIG_KEY_RUNTIME, CONFIG_KEY_SEND
from treadle.langchain.stores import (
    NOT_PROVIDED,
    AsyncPostgresStore,
    AsyncSqliteStore,
    InMemoryStore,
    NotProvided,
    PostgresStore,
    SqliteStore,
)
from treadle.langchain.storing import register_messages, register_shared
from treadle.langchain.tool_node import (
    AsyncToolCallWrapper,
    ToolCallRequest,
    ToolCallWithContext,
    ToolCallWrapper,
    ToolNode,
    tools_condition,
)
from treadle.langchain.tools import ToolInvocationError
from treadle.langchain.ui import (
    AnyUIMessage,
    RemoveUIMessage,
    UIMessage,
    delete_ui_message,
    push_ui_message,
    ui_message_reducer,
)
from treadle.messages import REMOVE_ALL_MESSAGES
from treadle.storage.savers import (
    AsyncPostgresSaver,
    AsyncSqliteSaver,
    InMemorySaver,
    MemorySaver,
    PostgresSaver,
    SqliteSaver,
)
from treadle.storage.savers import Saver as BaseCheckpointSaver
from treadle.storage.stores import (
    BaseStore,
    IndexConfig,
    Item,
    SearchItem,
    TTLConfig,
)

CompiledStateGraph = Pregel = CompiledGraph
BaseCache = InMemoryCache
CONF = "configurable"
"""The config's key for values of your own."""

# `treadle port` reads this list, as text, to know which names it can port.
__all__ = [
    "CONF",
    "CONFIG_KEY_READ",
    "CONFIG_KEY_RUNTIME",
    "CONFIG_KEY_SEND",
    "END",
    "INTERRUPT",
    "NOT_PROVIDED",
    "REMOVE_ALL_MESSAGES",
    "START",
    "TAG_HIDDEN",
    "TAG_NOSTREAM",
    "ActionRequest",
    "All",
    "AnyUIMessage",
    "AsyncPostgresSaver",
    "AsyncPostgresStore",
    "AsyncSqliteSaver",
    "AsyncSqliteStore",
    "AsyncToolCallWrapper",
    "BaseCache",
    "BaseCheckpointSaver",
    "BaseStore",
    "BinaryOperatorAggregate",
    "CachePolicy",
    "CheckpointMetadata",
    "CheckpointTuple",
    "Checkpointer",
    "Command",
    "CompiledGraph",
    "CompiledStateGraph",
    "ContextT",
    "DeltaChannel",
    "DeprecatedKwargs",
    "Durability",
    "EphemeralValue",
    "ExecutionInfo",
    "GraphBubbleUp",
    "GraphDrained",
    "GraphInterrupt",
    "GraphOutput",
    "GraphRecursionError",
    "HumanInterrupt",
    "HumanInterruptConfig",
    "HumanResponse",
    "InMemoryCache",
    "InMemorySaver",
    "InMemoryStore",
    "IndexConfig",
    "InjectedState",
    "InjectedStore",
    "InputT",
    "Interrupt",
    "InvalidUpdateError",
    "IsLastStep",
    "Item",
    "MemorySaver",
    "MessageGraph",
    "Messages",
    "MessagesState",
    "NodeError",
    "NodeInterrupt",
    "NodeTimeoutError",
    "NotProvided",
    "OutputT",
    "Overwrite",
    "ParentCommand",
    "PostgresSaver",
    "PostgresStore",
    "Pregel",
    "PregelTask",
    "RemainingSteps",
    "RemoteException",
    "RemoteGraph",
    "RemoveUIMessage",
    "RetryPolicy",
    "RunControl",
    "RunnableCallable",
    "RunnableLike",
    "Runtime",
    "SearchItem",
    "Send",
    "SqliteSaver",
    "SqliteStore",
    "StateGraph",
    "StateSnapshot",
    "StateT",
    "StateUpdate",
    "StreamMode",
    "StreamPart",
    "StreamWriter",
    "TTLConfig",
    "ToolCallRequest",
    "ToolCallWithContext",
    "ToolCallWrapper",
    "ToolInvocationError",
    "ToolNode",
    "ToolRuntime",
    "UIMessage",
    "UntrackedValue",
    "add_messages",
    "create_react_agent",
    "delete_ui_message",
    "entrypoint",
    "get_config",
    "get_runtime",
    "get_store",
    "get_stream_writer",
    "init_chat_model",
    "init_embeddings",
    "interrupt",
    "patch_configurable",
    "push_ui_message",
    "task",
    "to_langchain",
    "tools_condition",
    "ui_message_reducer",
]

register_messages()
register_shared()
register_sellers()
register_command()
watch_model_calls()
register_adapter("langchain_core", adapt)
