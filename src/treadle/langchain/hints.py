"""Names that ported code uses only to annotate, or to build plain dicts."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict, TypeVar

from treadle.storage.savers import Saver

StateT = TypeVar("StateT", default=Any)
"""Stands for a graph's state in annotations."""
InputT = TypeVar("InputT", default=Any)
"""Stands for a graph's input in annotations."""
OutputT = TypeVar("OutputT", default=Any)
"""Stands for a graph's output in annotations."""
ContextT = TypeVar("ContextT", default=Any)
"""Stands for a run's context in annotations."""

All: TypeAlias = Literal["*"]
"""Every node, as in `interrupt_before="*"`."""
Checkpointer: TypeAlias = Saver | bool | None
"""What `compile(checkpointer=...)` takes."""
Durability: TypeAlias = Literal["sync", "async", "exit"]
"""When a run commits its steps."""
Messages: TypeAlias = Any
"""One message or several, in any form that `add_messages` takes."""
RunnableLike: TypeAlias = Callable[..., Any] | Any
"""A function or a runnable that can be a node."""
CheckpointMetadata: TypeAlias = Mapping[str, Any]
"""The `metadata` of a state snapshot."""


class DeprecatedKwargs(TypedDict):
    """An empty set of keywords, which ported signatures may name."""


class HumanInterruptConfig(TypedDict):
    """What a person may do about a request, in the Agent Inbox's terms."""

    allow_ignore: bool
    allow_respond: bool
    allow_edit: bool
    allow_accept: bool


class ActionRequest(TypedDict):
    """The action that a `HumanInterrupt` asks about."""

    action: str
    args: dict[str, Any]


class HumanInterrupt(TypedDict):
    """A question in the shape that LangChain's Agent Inbox shows."""

    action_request: ActionRequest
    config: HumanInterruptConfig
    description: str | None


class HumanResponse(TypedDict):
    """The answer to a `HumanInterrupt`."""

    type: Literal["accept", "ignore", "response", "edit"]
    args: str | ActionRequest | None
