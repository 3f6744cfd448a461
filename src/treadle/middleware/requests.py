"""What a hook is given: a turn, a model call or a tool call that is about to happen."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from treadle.errors import ConfigError
from treadle.graph import Config, GraphCall, Runtime, Task
from treadle.messages import SystemMessage, ToolCall, to_messages
from treadle.models import ChatModel, ModelRequest
from treadle.tools import BaseTool, ToolLike, ToolRuntime
from treadle.tools.convert import to_tool

_PORTED_FIELDS = {"system_message": "system_prompt", "model_settings": "settings"}
_REQUEST_FIELDS = [each.name for each in fields(ModelRequest)]


@dataclass(frozen=True, slots=True)
class TurnRequest:
    """What `wrap_turn` gets."""

    owner: GraphCall

    @property
    def input(self) -> Any:
        """New input, a `Command`, or None to go on."""
        return self.owner.input

    @property
    def config(self) -> Config:
        """The config that the graph was called with."""
        return self.owner.config

    @property
    def runtime(self) -> Runtime[Any]:
        """The run's context, store and stream writer."""
        return self.owner.runtime


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCallRequest(ModelRequest):
    """What a model hook gets: the request, the model that it is for, and the agent's state."""

    model: ChatModel | str
    state: Any
    task: Task = field(repr=False)
    """The task that makes the call."""
    owner: GraphCall = field(repr=False)
    """The call of the graph that this middleware was given to."""
    reserved_tokens: int = 0
    """How much of the window must be left free, for what hooks further in will add."""

    @classmethod
    def of(
        cls, request: ModelRequest, model: ChatModel, state: Any, task: Task, owner: GraphCall
    ) -> "ModelCallRequest":
        """A model's request, with what middleware needs to know about where it is made."""
        given = {name: getattr(request, name) for name in _REQUEST_FIELDS}
        return cls(**given, model=model, state=state, task=task, owner=owner)

    def plain(self) -> ModelRequest:
        """Only what a model gets."""
        return ModelRequest(**{name: getattr(self, name) for name in _REQUEST_FIELDS})

    @property
    def runtime(self) -> Runtime[Any]:
        """The run's context, store and stream writer."""
        return self.task.runtime

    @property
    def system_message(self) -> SystemMessage | None:
        """The first message if it is a system message, or else None."""
        first = next(iter(self.messages), None)
        return first if isinstance(first, SystemMessage) else None

    @property
    def model_settings(self) -> Mapping[str, Any]:
        """`settings`, under LangChain's name."""
        return self.settings

    def replace(self, **changes: Any) -> "ModelCallRequest":
        """A copy with other fields. The system prompt stays first until `system_prompt=` changes it."""
        changes = {_PORTED_FIELDS.get(key, key): value for key, value in changes.items()}
        if "messages" in changes or "system_prompt" in changes:
            own, given = self.system_message, to_messages(changes.get("messages", self.messages))
            rest = [message for message in given if message is not own]
            first = rest.pop(0) if len(rest) == len(given) and rest and rest[0].type == "system" else own
            prompt = changes.pop("system_prompt", first)
            system = (
                [prompt if isinstance(prompt, SystemMessage) else SystemMessage(prompt)] if prompt else []
            )
            changes["messages"] = system + rest
        return replace(self, **changes)

    override = replace


@dataclass(frozen=True, slots=True)
class ToolCallRequest:
    """What a tool hook gets. `tool` is None if the model made the name up."""

    tool_call: ToolCall
    tool: BaseTool | None
    runtime: ToolRuntime
    task: Task = field(repr=False)
    """The task that makes the call."""
    owner: GraphCall = field(repr=False)
    """The call of the graph that this middleware was given to."""
    is_inner: bool = False
    """Another tool made the call, so no model reads its result. Only an agent's own hooks are told."""

    @property
    def name(self) -> str:
        """The name of the tool that is called."""
        return self.tool_call.name

    @property
    def args(self) -> dict[str, Any]:
        """The call's arguments, read-only. To change them, use `replace`."""
        return self.tool_call.args

    @property
    def state(self) -> Any:
        """The state that the tool would see."""
        return self.runtime.state

    def replace(
        self, *, args: Mapping[str, Any] | None = None, tool: ToolLike | None = None
    ) -> "ToolCallRequest":
        """A copy with other arguments, or with the tool that is to answer the call."""
        call = self.tool_call if args is None else ToolCall(self.name, args, self.tool_call.id)
        return replace(self, tool_call=call, tool=self.tool if tool is None else to_tool(tool))

    def override(
        self, *, tool_call: ToolCall | Mapping[str, Any] | None = None, tool: ToolLike | None = None
    ) -> "ToolCallRequest":
        """`replace`, as LangChain spells it."""
        if tool_call is not None and tool_call["name"] != self.name:
            raise ConfigError(
                f"A hook may change the arguments for {self.name!r}, but not which tool it names."
            )
        return self.replace(args=None if tool_call is None else tool_call["args"], tool=tool)
