"""The Middleware class, and the other spellings that become one."""

import re
from collections.abc import Awaitable, Callable, Sequence
from difflib import get_close_matches
from typing import Any, TypeAlias

from treadle.errors import ConfigError
from treadle.flows.methods import Method, overriding
from treadle.graph import GraphCall, Runtime, Task, Wrapper
from treadle.messages import ToolMessage
from treadle.middleware.hooks import NAMES, Hooks
from treadle.middleware.requests import ModelCallRequest, ToolCallRequest, TurnRequest
from treadle.tools import ToolLike
from treadle.tools.convert import listed

Handler: TypeAlias = Callable[[Any], Any]
AsyncHandler: TypeAlias = Callable[[Any], Awaitable[Any]]

_PLAIN_OBJECT_HOOKS = ("wrap_model_call", "wrap_tool_call")
_LANGCHAIN_HOOKS = {"before_agent": "before_turn", "after_agent": "after_turn"}
_OTHER_NAMES = {
    **_LANGCHAIN_HOOKS,
    **{f"{when}_{what}_call": f"{when}_{what}" for when in ("before", "after") for what in ("model", "tool")},
}
_LIKE_A_HOOK = re.compile(r"a?(before|after|wrap)_")


class Middleware(Wrapper):
    """Tools, state and hooks that an agent takes on as one piece. Override only what you need.

    A hook may be plain or async. Write both `name` and `aname`, and each driver uses the one that suits it.
    Or write it once as a flow, a generator that says `yield from handler(request)`, which suits both.
    """

    tools: Sequence[ToolLike] = ()
    """Added to the agent's own."""
    unlisted_tools: Sequence[ToolLike] = ()
    """They run when they are called, as the agent's own do, but no request lists them."""
    state_schema: Any = None
    """A TypedDict whose keys are added to the agent's state."""
    prompt_keys: Sequence[str] = ()
    """The state keys whose text it gives the model as system text. A server's end users cannot write them."""
    instructions: str = ""
    """Added to the system prompt."""
    innermost: bool = False
    """Puts `wrap_model_call` and the `wrap_every_` hooks inside all others, to see what is really sent."""
    nested = True

    def longest_reminder(self, task: Task) -> str:
        """The most text that `wrap_model_call` may add to this task's request. The window leaves it room."""
        return ""

    def before_turn(self, state: Any, runtime: Runtime[Any]) -> Any:
        """Once, on new input. Like the next three it is a node, and gives None, an update or a Command."""

    def before_model(self, state: Any, runtime: Runtime[Any]) -> Any:
        """Before each of the agent's model calls."""

    def after_model(self, state: Any, runtime: Runtime[Any]) -> Any:
        """After each reply is in the state, and before its calls run."""

    def after_turn(self, state: Any, runtime: Runtime[Any]) -> Any:
        """When the agent is about to end its turn."""

    def before_tool(self, request: ToolCallRequest) -> Any:
        """Gives None or an update to let the call go on, or a result to answer in the tool's place."""

    def after_tool(self, request: ToolCallRequest, result: ToolMessage) -> Any:
        """Gives None, an update, or a result to take the place of the tool's."""

    def wrap_turn(self, request: TurnRequest, handler: Handler) -> Any:
        """Around each run of the graph, from its input or an answer to its end or a pause."""
        return handler(request)

    def wrap_model_call(self, request: ModelCallRequest, handler: Handler) -> Any:
        """Around each of the agent's own model calls. Gives a reply, or a list of one and Commands."""
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        """Around each of the agent's own tool calls, before its check and approval."""
        return handler(request)

    def wrap_every_model_call(self, request: ModelCallRequest, handler: Handler) -> Any:
        """Around each call that any model really gets beneath the graph, at any depth."""
        return handler(request)

    def wrap_every_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        """Around each run of any tool beneath the graph, at any depth, after its check and approval."""
        return handler(request)

    async def abefore_turn(self, state: Any, runtime: Runtime[Any]) -> Any: ...

    async def abefore_model(self, state: Any, runtime: Runtime[Any]) -> Any: ...

    async def aafter_model(self, state: Any, runtime: Runtime[Any]) -> Any: ...

    async def aafter_turn(self, state: Any, runtime: Runtime[Any]) -> Any: ...

    async def abefore_tool(self, request: ToolCallRequest) -> Any: ...

    async def aafter_tool(self, request: ToolCallRequest, result: ToolMessage) -> Any: ...

    async def awrap_turn(self, request: TurnRequest, handler: AsyncHandler) -> Any:
        return await handler(request)

    async def awrap_model_call(self, request: ModelCallRequest, handler: AsyncHandler) -> Any:
        return await handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncHandler) -> Any:
        return await handler(request)

    async def awrap_every_model_call(self, request: ModelCallRequest, handler: AsyncHandler) -> Any:
        return await handler(request)

    async def awrap_every_tool_call(self, request: ToolCallRequest, handler: AsyncHandler) -> Any:
        return await handler(request)

    def hooks(self) -> Hooks:
        """What it overrides and declares. An adapter for another library's middleware may build its own."""
        _refuse_misnamed_hooks(type(self))
        written = {name: Method.of(self._own(name), self._own(f"a{name}")) for name in NAMES}
        return Hooks(
            type(self).__name__,
            {name: method for name, method in written.items() if method is not None},
            tuple(listed(self.tools)),
            self.state_schema,
            self.instructions,
            self.innermost,
            tuple(listed(self.unlisted_tools)),
        )

    def _own(self, name: str) -> Callable[..., Any] | None:
        return overriding(getattr(self, name), getattr(Middleware, name))

    def bind(self, call: GraphCall) -> Wrapper:
        return self.hooks().given_to(call)


def _refuse_misnamed_hooks(cls: type) -> None:
    """A guard whose name is misspelt would let everything through without a word."""
    for name, member in vars(cls).items():
        if hasattr(Middleware, name) or not callable(member) or not _LIKE_A_HOOK.match(name):
            continue
        plain = name if name.startswith(("before", "after", "wrap")) else name[1:]
        near = _OTHER_NAMES.get(plain) or next(iter(get_close_matches(plain, NAMES, 1, 0.9)), None)
        # A helper of that name is in use if the class has the hook as well.
        if near and (plain in _LANGCHAIN_HOOKS or getattr(cls, near) is getattr(Middleware, near)):
            raise ConfigError(f"{cls.__name__}.{name} would never run. Name it {near}.")


class _Assembled(Middleware):
    """Middleware made of loose functions."""

    def __init__(self, name: str, methods: dict[str, Method | None]) -> None:
        self._hooks = Hooks(name, {key: method for key, method in methods.items() if method is not None})

    def hooks(self) -> Hooks:
        return self._hooks


def wrap_model_call(hook: Callable[[ModelCallRequest, Any], Any]) -> Middleware:
    """Make middleware of a function `(request, handler) -> AIMessage`, sync or async."""
    return _Assembled("wrap_model_call", {"wrap_model_call": Method.of(hook)})


def wrap_tool_call(hook: Callable[[ToolCallRequest, Any], Any]) -> Middleware:
    """Make middleware of a function `(request, handler) -> result`, sync or async."""
    return _Assembled("wrap_tool_call", {"wrap_tool_call": Method.of(hook)})


def hooks_of(middleware: Sequence[object]) -> list[Hooks]:
    if not isinstance(middleware, list | tuple):
        raise ConfigError("middleware must be a list, as in middleware=[my_hook].")
    return [(each if isinstance(each, Middleware) else _from_object(each)).hooks() for each in middleware]


def _from_object(given: Any) -> Middleware:
    """An object of any class may have the two wrap hooks, and no others."""
    name, members = type(given).__name__, set() if isinstance(given, type) else set(dir(given))
    for hook in (*NAMES, *_LANGCHAIN_HOOKS):
        if hook not in _PLAIN_OBJECT_HOOKS and not members.isdisjoint((hook, f"a{hook}")):
            raise ConfigError(f"{name}.{hook} would never run. Make {name} a subclass of treadle.Middleware.")
    methods = {
        hook: Method.of(*(getattr(given, form) if form in members else None for form in (hook, f"a{hook}")))
        for hook in _PLAIN_OBJECT_HOOKS
    }
    if not any(methods.values()):
        raise ConfigError(
            f"{given!r:.80} is not middleware. Give an instance of a subclass of Middleware, or decorate a "
            "function with @wrap_model_call or @wrap_tool_call."
        )
    return _Assembled(name, methods)
