"""What a tool can ask for by the type of a parameter. The model never sees such parameters."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from treadle.engine.interface.config import Config, merge
from treadle.engine.interface.control import ABSENT
from treadle.engine.run.context import Task
from treadle.errors import GraphDefinitionError, did_you_mean
from treadle.graph import StreamWriter
from treadle.messages import ToolCall

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    C = TypeVar("C", default=Any)
else:
    from typing import TypeVar

    C = TypeVar("C")


@dataclass(frozen=True, kw_only=True)
class ToolRuntime(Generic[C]):
    """What a run offers a tool. Type any parameter with it."""

    state: Any = None
    config: Config = field(default_factory=merge)
    store: Any = None
    context: C = None  # type: ignore[assignment]
    tool_call_id: str = ""
    idempotency_key: str = ""
    """The same when a crash makes this call run again, and different for every other call."""
    stream_writer: StreamWriter = lambda data: None

    injected_into_tools: ClassVar[bool] = True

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


def runtime_for(call: ToolCall, state: Any, task: Task | None, config: Config) -> ToolRuntime:
    if task is None:
        return ToolRuntime(config=config, tool_call_id=call.id, idempotency_key=digest(call.id))
    return ToolRuntime(
        state=task.node.view.build(task.checkpoint.values) if state is ABSENT else state,
        config=task.user_config(),
        store=task.frame.store,
        context=task.frame.context,
        tool_call_id=call.id,
        idempotency_key=digest(task.id, task.key, call.id, call.name, call.arguments),
        stream_writer=task.write,
    )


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
    return blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=16).hexdigest()
