"""Hooks around a model call and around a tool call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

from treadle import flows
from treadle.agent.runtime import ToolRuntime
from treadle.agent.tools import Tool
from treadle.engine.context import Runtime
from treadle.errors import ConfigError
from treadle.flows import Await, Call, Flow
from treadle.messages import AIMessage, SystemMessage, ToolCall, to_messages
from treadle.messages.repair import repair_history
from treadle.models import ChatModel, ModelRequest
from treadle.models.base import Interceptor
from treadle.models.events import TokenSink
from treadle.models.registry import resolve_model

Hook: TypeAlias = Callable[[Any, Any], Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCallRequest(ModelRequest):
    """What a model hook gets: the request, the model that it is for, and the agent's state."""

    model: ChatModel | str
    state: Any
    runtime: Runtime[Any]

    @property
    def system_prompt(self) -> str | None:
        return self.messages[0].text if self.messages and self.messages[0].type == "system" else None

    def replace(self, **changes: Any) -> "ModelCallRequest":
        """A copy with other fields. `system_prompt=` changes the first message."""
        if "system_prompt" in changes:
            prompt, rest = changes.pop("system_prompt"), to_messages(changes.get("messages", self.messages))
            rest = rest[1:] if rest and rest[0].type == "system" else rest
            changes["messages"] = (SystemMessage(prompt), *rest) if prompt else tuple(rest)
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
