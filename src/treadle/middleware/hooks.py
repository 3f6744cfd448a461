"""Hooks around a model call and around a tool call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, TypeAlias

from treadle import flows
from treadle.errors import ConfigError
from treadle.flows import Await, Call, Flow
from treadle.graph import Runtime
from treadle.messages import AIMessage, SystemMessage, ToolCall, to_messages
from treadle.messages.repair import repair_history
from treadle.models import ChatModel, ModelRequest
from treadle.models.base import Interceptor
from treadle.models.events import TokenSink
from treadle.models.registry import resolve_model
from treadle.tools.runtime import ToolRuntime
from treadle.tools.tool import Tool

Hook: TypeAlias = Callable[[Any, Any], Any]

_PORTED_FIELDS = {"system_message": "system_prompt", "model_settings": "settings"}
_ABSENT_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCallRequest(ModelRequest):
    """What a model hook gets: the request, the model that it is for, and the agent's state."""

    model: ChatModel | str
    state: Any
    runtime: Runtime[Any]

    @property
    def system_message(self) -> SystemMessage | None:
        first = next(iter(self.messages), None)
        return first if isinstance(first, SystemMessage) else None

    @property
    def model_settings(self) -> Mapping[str, Any]:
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
    tool: Tool | None
    runtime: ToolRuntime

    @property
    def name(self) -> str:
        return self.tool_call.name

    @property
    def args(self) -> dict[str, Any]:
        return self.tool_call.args

    @property
    def state(self) -> Any:
        return self.runtime.state

    def replace(self, *, args: Mapping[str, Any]) -> "ToolCallRequest":
        """A copy with other arguments."""
        return replace(self, tool_call=ToolCall(self.name, args, self.tool_call.id))

    def override(self, *, tool_call: ToolCall | Mapping[str, Any]) -> "ToolCallRequest":
        """`replace`, as LangChain spells it."""
        if tool_call["name"] != self.name:
            raise ConfigError(f"A hook may change the arguments for {self.name!r}, but not which tool runs.")
        return self.replace(args=tool_call["args"])


@dataclass(frozen=True)
class _Single:
    wrap_model_call: Hook | None = None
    wrap_tool_call: Hook | None = None


def wrap_model_call(hook: Hook) -> object:
    """Make middleware of a function `(request, handler) -> AIMessage`, sync or async."""
    return _Single(wrap_model_call=hook)


def wrap_tool_call(hook: Hook) -> object:
    """Make middleware of a function `(request, handler) -> result`, sync or async."""
    return _Single(wrap_tool_call=hook)


def hooks_of(middleware: Iterable[object], name: str) -> tuple[Hook, ...]:
    """The hooks of one kind, outermost first."""
    if not isinstance(middleware, list | tuple):
        raise ConfigError("middleware must be a list, as in middleware=[my_hook].")
    for each in middleware:
        for absent in filter(partial(_hook, each), _ABSENT_HOOKS):
            raise ConfigError(
                f"{type(each).__name__}.{absent} would never run: the only hooks are wrap_model_call and "
                "wrap_tool_call. Move its work into one of them, or into a node of a larger graph."
            )
        if isinstance(each, type) or not (_hook(each, "wrap_model_call") or _hook(each, "wrap_tool_call")):
            raise ConfigError(
                f"{each!r:.80} is not middleware. Decorate a function with @wrap_model_call or "
                "@wrap_tool_call, or give an object that has methods with those names."
            )
    return tuple(hook for each in middleware if (hook := _hook(each, name)))


def _hook(middleware: object, name: str) -> Hook | None:
    return getattr(middleware, name, None) or getattr(middleware, f"a{name}", None)


def through(hooks: Sequence[Hook], request: Any, innermost: Callable[[Any], Flow[Any]]) -> Flow[Any]:
    """Pass a request down the hooks. A sync hook gets a blocking handler, an async one an awaitable."""
    if not hooks:
        return (yield from innermost(request))
    effect, drive = (Await, flows.arun) if flows.is_async(hooks[0]) else (Call, flows.run)
    result = yield effect(hooks[0], request, lambda passed: drive(through(hooks[1:], passed, innermost)))
    if result is None:
        raise ConfigError(
            f"The hook {getattr(hooks[0], '__qualname__', hooks[0])} returned None. "
            "Return what handler(request) gives, or an answer of your own."
        )
    return result


class HookedModel(ChatModel):
    """A model behind hooks. Budgets, tracing and replay see the calls that the hooks let through."""

    def __init__(self, model: ChatModel, hooks: Sequence[Hook], state: Any, runtime: Runtime[Any]) -> None:
        self.name = model.name
        self._hooks = hooks
        self._extras: dict[str, Any] = {"model": model, "state": state, "runtime": runtime}

    def _intercepted(
        self, request: ModelRequest, tokens: TokenSink | None, chain: tuple[Interceptor, ...]
    ) -> Flow[AIMessage]:
        from treadle.models.schema import to_tool_spec

        streamed: list[str] = []

        def send(asked: ModelCallRequest) -> Flow[AIMessage]:
            model, first = resolve_model(asked.model), self._extras["model"]
            # Settings that are bound to one model may mean nothing to another.
            chosen = {k: v for k, v in asked.settings.items() if (k, v) not in first._bound.settings.items()}
            plain = ModelRequest(**_request_fields(asked)).replace(
                messages=tuple(repair_history(to_messages(list(asked.messages)))),
                tools=tuple(map(to_tool_spec, asked.tools)),
                settings=asked.settings if model is first else {**model._bound.settings, **chosen},
            )
            reply = yield from model._intercepted(plain, tokens, chain)
            streamed.append(reply.text)
            return reply

        reply = yield from through(
            self._hooks, ModelCallRequest(**_request_fields(request), **self._extras), send
        )
        if not isinstance(reply, str | AIMessage):
            raise ConfigError(f"A model hook returns an AIMessage or text, not {reply!r:.80}.")
        reply = AIMessage(reply) if isinstance(reply, str) else reply
        if tokens is not None and streamed[-1:] != [reply.text]:
            tokens.restart()  # What was streamed is not what the hooks settled on.
            reply = reply.replace(id=None)
        return reply


def _request_fields(request: ModelRequest) -> dict[str, Any]:
    return {each.name: getattr(request, each.name) for each in fields(ModelRequest)}
