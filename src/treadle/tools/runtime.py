"""What a tool can ask for by the type of a parameter. The model never sees such parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol

from treadle import flows
from treadle.errors import ConfigError, GraphDefinitionError, did_you_mean
from treadle.flows import Flow
from treadle.graph import ABSENT, Config, StreamWriter, Task, merge_configs
from treadle.messages import ToolCall, ToolMessage
from treadle.models import ToolSpec
from treadle.storage.stores import BaseStore

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    C = TypeVar("C", default=Any)
else:
    from typing import TypeVar

    C = TypeVar("C")


class Toolbox(Protocol):
    """The tools of the node that a call runs in."""

    def specs(self) -> Mapping[str, ToolSpec]: ...

    def call(self, name: str, args: Mapping[str, Any]) -> Flow[ToolMessage]: ...


@dataclass(frozen=True, kw_only=True)
class ToolRuntime(Generic[C]):
    """What a run offers a tool. Type any parameter with it."""

    state: Any = None
    config: Config = field(default_factory=merge_configs)
    store: BaseStore | None = None
    context: C = None  # type: ignore[assignment]
    tool_call_id: str = ""
    idempotency_key: str = ""
    """The same when this call runs again, or is retried after a timeout. Other calls have other keys."""
    approved: Mapping[str, Any] | None = None
    """What the tool's `preview` gave for the question that was approved, if it has one and asked."""
    stream_writer: StreamWriter = lambda data: None
    toolbox: Toolbox | None = field(default=None, repr=False)

    injected_into_tools: ClassVar[bool] = True

    @staticmethod
    def of(task: Task, state: Any, call: ToolCall, key: str, toolbox: Toolbox | None = None) -> "ToolRuntime":
        """The runtime for one call of a tool in a running task."""
        runtime = task.runtime
        return ToolRuntime(
            state=state,
            config=task.user_config(),
            store=runtime.store,
            context=runtime.context,
            tool_call_id=call.id,
            idempotency_key=key or digest(task.id, task.key, call.id, call.name, call.arguments),
            stream_writer=runtime.stream_writer,
            toolbox=toolbox,
        )

    @property
    def tools(self) -> Mapping[str, ToolSpec]:
        """The tools that `call_tool` can reach, by name."""
        return self.toolbox.specs() if self.toolbox else {}

    def call_tool(self, name: str, args: Mapping[str, Any]) -> ToolMessage:
        """Call another of the agent's tools as the model would: through middleware and approval, and once."""
        return flows.run(self.call_tool_flow(name, args))

    async def acall_tool(self, name: str, args: Mapping[str, Any]) -> ToolMessage:
        return await flows.arun(self.call_tool_flow(name, args))

    def call_tool_flow(self, name: str, args: Mapping[str, Any]) -> Flow[ToolMessage]:
        """`call_tool` as a flow, for a tool or a hook that is written as a generator."""
        if self.toolbox is None:
            raise ConfigError("call_tool works only in a tool that an agent or a ToolNode has called.")
        return self.toolbox.call(name, args)

    if not TYPE_CHECKING:

        def __class_getitem__(cls, types):
            """Ported code also names the state's type, as in `ToolRuntime[Context, State]`."""
            return cls


@dataclass(frozen=True)
class InjectedState:
    """`Annotated[T, InjectedState]` gets the state, and `InjectedState("key")` one of its keys."""

    key: str | None = None
    injected_into_tools: ClassVar[bool] = True


class InjectedStore:
    """`Annotated[T, InjectedStore]` gets the store."""

    injected_into_tools = True


class InjectedToolCallId:
    """`Annotated[str, InjectedToolCallId]` gets the call's id."""

    injected_into_tools = True


def injected(wanted: Any, runtime: ToolRuntime) -> Any:
    """The value for a parameter that is marked with `wanted`, a class or an instance of one."""
    kind = wanted if isinstance(wanted, type) else type(wanted)
    if kind is InjectedState:
        return runtime.state if wanted.key is None else read_key(runtime.state, wanted.key)
    if kind is InjectedStore:
        return runtime.store
    if kind is InjectedToolCallId:
        return runtime.tool_call_id
    return runtime if issubclass(kind, ToolRuntime) else runtime.config


def read_key(state: Any, key: str) -> Any:
    value = state.get(key, ABSENT) if isinstance(state, dict) else getattr(state, key, ABSENT)
    if value is ABSENT:
        known = state if isinstance(state, dict) else getattr(state, "__dict__", ())
        raise GraphDefinitionError(f"The state has no key {key!r}. {did_you_mean(key, known)}")
    return value


def digest(*parts: str) -> str:
    return blake2b("\0".join(parts).encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()
