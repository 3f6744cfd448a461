"""Names that ported code uses only to annotate, or to build plain dicts."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict, TypeVar

from treadle.storage.savers import Saver

StateT = TypeVar("StateT", default=Any)
InputT = TypeVar("InputT", default=Any)
OutputT = TypeVar("OutputT", default=Any)
ContextT = TypeVar("ContextT", default=Any)

All: TypeAlias = Literal["*"]
Checkpointer: TypeAlias = Saver | bool | None
Durability: TypeAlias = Literal["sync", "async", "exit"]
Messages: TypeAlias = Any
RunnableLike: TypeAlias = Callable[..., Any] | Any
CheckpointMetadata: TypeAlias = Mapping[str, Any]


class DeprecatedKwargs(TypedDict):
    pass


class HumanInterruptConfig(TypedDict):
    """What a person may do about a request, in the Agent Inbox's terms."""

    allow_ignore: bool
    allow_respond: bool
    allow_edit: bool
    allow_accept: bool


class ActionRequest(TypedDict):
    action: str
    args: dict[str, Any]


class HumanInterrupt(TypedDict):
    action_request: ActionRequest
    config: HumanInterruptConfig
    description: str | None


class HumanResponse(TypedDict):
    type: Literal["accept", "ignore", "response", "edit"]
    args: str | ActionRequest | None
