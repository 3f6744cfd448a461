"""Middleware made of one function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from langchain_core.messages import SystemMessage

from treadle import flows
from treadle.flows import Flow
from treadle.langchain.middleware.base import AgentMiddleware, AgentState, JumpTo, ModelRequest
from treadle.langchain.middleware.forms import Handler, wrap_forms

F = TypeVar("F", bound=Callable[..., Any])

JUMPS = "__can_jump_to__"
"""LangChain's own middleware has the same attribute on its hooks."""


def hook_config(*, can_jump_to: Sequence[JumpTo] | None = None) -> Callable[[F], F]:
    """Declare where a hook may send the agent, by returning `{"jump_to": ...}`."""

    def declared(hook: F) -> F:
        if can_jump_to is not None:
            setattr(hook, JUMPS, can_jump_to)
        return hook

    return declared


def _of_function(
    hook: str,
    func: Callable[..., Any] | None = None,
    *,
    state_schema: Any = None,
    tools: Sequence[Any] | None = None,
    can_jump_to: Sequence[JumpTo] | None = None,
    name: str | None = None,
) -> Any:
    if func is None:
        return partial(
            _of_function, hook, state_schema=state_schema, tools=tools, can_jump_to=can_jump_to, name=name
        )

    # A node's parameters are given by name, and the function may have named its own anything.
    # A `wrap_` hook's request and handler come by position, in the same two places.
    def blocking(self: Any, state: Any, runtime: Any) -> Any:
        return func(state, runtime)

    async def awaited(self: Any, state: Any, runtime: Any) -> Any:
        return await func(state, runtime)

    form, method = (f"a{hook}", awaited) if flows.is_async(func) else (hook, blocking)
    setattr(method, JUMPS, getattr(func, JUMPS, ()) if can_jump_to is None else can_jump_to)
    members = {form: method, "state_schema": state_schema or AgentState, "tools": tools or []}
    return _instance(name or getattr(func, "__name__", hook), members)


before_agent = partial(_of_function, "before_agent")
"""Makes middleware of a function `(state, runtime)`, which runs once as a turn begins."""
before_model = partial(_of_function, "before_model")
"""Makes middleware of a function `(state, runtime)`, which runs before each model call."""
after_model = partial(_of_function, "after_model")
"""Makes middleware of a function `(state, runtime)`, which runs after each model call."""
after_agent = partial(_of_function, "after_agent")
"""Makes middleware of a function `(state, runtime)`, which runs once as a turn ends."""
wrap_model_call = partial(_of_function, "wrap_model_call")
"""Makes middleware of a function `(request, handler)`, which runs around each model call."""
wrap_tool_call = partial(_of_function, "wrap_tool_call")
"""Makes middleware of a function `(request, handler)`, which runs around each tool call."""


def dynamic_prompt(func: Callable[[ModelRequest], Any] | None = None) -> Any:
    """Middleware of a function that gives each request's system prompt, as text or as a message."""
    if func is None:
        return dynamic_prompt

    def prompted(self: Any, request: ModelRequest, handler: Handler) -> Flow[Any]:
        prompt = yield flows.call(func, request)
        message = prompt if isinstance(prompt, SystemMessage) else SystemMessage(prompt)
        return (yield handler(request.override(system_message=message)))

    blocking, awaited = wrap_forms(prompted)
    name = getattr(func, "__name__", "dynamic_prompt")
    return _instance(name, {"wrap_model_call": blocking, "awrap_model_call": awaited})


def _instance(name: str, members: dict[str, Any]) -> Any:
    return type(name, (AgentMiddleware,), members)()
