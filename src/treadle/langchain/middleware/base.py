"""The class that a ported agent's middleware derives from, and what its hooks are given."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Generic, Literal, NotRequired, Required, Self, TypeAlias

from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage
from typing_extensions import TypedDict, TypeVar

from treadle.errors import ConfigError
from treadle.graph import EphemeralValue
from treadle.langchain.hints import ContextT, StateT
from treadle.langchain.reducer import add_messages
from treadle.langchain.tool_node import ToolCallRequest

ResponseT = TypeVar("ResponseT", default=Any)
"""The type of an agent's structured response."""
JumpTo: TypeAlias = Literal["tools", "model", "end"]
"""Where a hook may send the agent, by returning `{"jump_to": ...}`."""


@dataclass(frozen=True)
class OmitFromSchema:
    """In a key's `Annotated`, it keeps the key out of the agent's input, its output or both."""

    input: bool = True
    output: bool = True


OmitFromInput = OmitFromSchema(output=False)
"""In a key's `Annotated`, it keeps the key out of the agent's input."""
OmitFromOutput = OmitFromSchema(input=False)
"""In a key's `Annotated`, it keeps the key out of the agent's output."""
PrivateStateAttr = OmitFromSchema()
"""In a key's `Annotated`, it keeps the key out of both the agent's input and its output."""


class AgentState(TypedDict, Generic[ResponseT]):
    """The default state of `create_agent`. Subclass it to add keys."""

    messages: Required[Annotated[list[AnyMessage], add_messages]]
    jump_to: NotRequired[Annotated[JumpTo | None, EphemeralValue, PrivateStateAttr]]
    structured_response: NotRequired[Annotated[ResponseT, OmitFromInput]]


class InputAgentState(TypedDict):
    """What an agent takes as input by default."""

    messages: Required[Annotated[list[AnyMessage | dict[str, Any]], add_messages]]


class OutputAgentState(TypedDict, Generic[ResponseT]):
    """What an agent returns by default."""

    messages: Required[Annotated[list[AnyMessage], add_messages]]
    structured_response: NotRequired[ResponseT]


@dataclass(init=False)
class ModelRequest(Generic[ContextT]):
    """One model call, as `wrap_model_call` gets it. The system message is not among the `messages`."""

    model: Any
    messages: list[AnyMessage]
    system_message: SystemMessage | None
    tool_choice: Any
    tools: list[Any]
    response_format: Any
    state: Any
    runtime: Any
    model_settings: dict[str, Any]

    def __init__(self, *, model: Any, messages: list[AnyMessage], **parts: Any) -> None:
        self.model, self.messages = model, messages
        self.system_message = self.tool_choice = self.response_format = self.runtime = None
        self.tools, self.state, self.model_settings = [], {"messages": []}, {}
        self._set({name: value for name, value in parts.items() if value is not None})

    @property
    def system_prompt(self) -> str | None:
        """The text of `system_message`, or None if there is none."""
        return None if self.system_message is None else self.system_message.text

    @system_prompt.setter
    def system_prompt(self, text: str | None) -> None:
        self.system_message = None if text is None else SystemMessage(text)

    def override(self, **changes: Any) -> Self:
        """A copy with some parts replaced."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self))
        changed._set(changes)
        return changed

    def _set(self, parts: dict[str, Any]) -> None:
        if parts.keys() >= {"system_prompt", "system_message"}:
            raise ConfigError("A request takes system_prompt or system_message, and was given both.")
        for name, value in parts.items():
            if name not in _PARTS:
                raise TypeError(f"A ModelRequest has no {name!r}. Its parts are {', '.join(_PARTS)}.")
            setattr(self, name, value)


_PARTS = (*(part.name for part in fields(ModelRequest)), "system_prompt")


@dataclass
class ModelResponse(Generic[ResponseT]):
    """What the handler of `wrap_model_call` gives."""

    result: list[BaseMessage]
    """The reply, and after it the results of any calls that gave the structured response."""
    structured_response: ResponseT | None = None


@dataclass
class ExtendedModelResponse(Generic[ResponseT]):
    """A response, and a Command whose update is applied after it."""

    model_response: ModelResponse[ResponseT]
    command: Any = None


ModelCallResult: TypeAlias = ModelResponse[ResponseT] | AIMessage | ExtendedModelResponse[ResponseT]
"""What `wrap_model_call` may return."""


class AgentMiddleware(Generic[StateT, ContextT, ResponseT]):
    """Override any of the hooks, in its plain form, its async form or both. Either form serves any run.

    The `before_` and `after_` hooks are nodes, and return an update. The `wrap_` hooks call their handler as
    often as they like. The first middleware in an agent's list is the outermost.
    """

    state_schema: Any = AgentState
    tools: Sequence[Any] = ()

    @property
    def name(self) -> str:
        """It begins the names of its nodes, and so must be unique in an agent."""
        return type(self).__name__

    def before_agent(self, state: StateT, runtime: Any) -> Any:
        """Once, as a turn begins."""

    def before_model(self, state: StateT, runtime: Any) -> Any:
        """Before each model call."""

    def after_model(self, state: StateT, runtime: Any) -> Any:
        """After each model call, before its tools run."""

    def after_agent(self, state: StateT, runtime: Any) -> Any:
        """Once, as a turn ends."""

    def wrap_model_call(self, request: ModelRequest[ContextT], handler: Callable[[Any], Any]) -> Any:
        """Around each model call. It returns what `handler(request)` gives, or a reply of its own."""
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        """Around each tool call. It returns what `handler(request)` gives, or a result of its own."""
        return handler(request)

    async def abefore_agent(self, state: StateT, runtime: Any) -> Any: ...

    async def abefore_model(self, state: StateT, runtime: Any) -> Any: ...

    async def aafter_model(self, state: StateT, runtime: Any) -> Any: ...

    async def aafter_agent(self, state: StateT, runtime: Any) -> Any: ...

    async def awrap_model_call(
        self, request: ModelRequest[ContextT], handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        return await handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        return await handler(request)
