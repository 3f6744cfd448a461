"""Writing a hook once, and having both of its forms.

Users derive classes from the ready-made middleware, and call `super().before_model(...)` or await
`super().abefore_model(...)`. So each hook must exist as a plain method and as an async one.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig

from treadle import flows
from treadle.flows import Await, Call, Flow
from treadle.langchain.model_calls import TAG_NOSTREAM
from treadle.langchain.providers import init_chat_model

Handler: TypeAlias = Callable[[Any], Call | Await]
"""It gives the effect that passes a request on: `response = yield handler(request)`."""


def node_forms(flow: Callable[..., Flow[Any]]) -> tuple[Any, Any]:
    """Both forms of a `before_` or `after_` hook that is written as a flow."""

    def blocking(self: Any, state: Any, runtime: Any) -> Any:
        return flows.run(flow(self, state, runtime))

    async def awaited(self: Any, state: Any, runtime: Any) -> Any:
        return await flows.arun(flow(self, state, runtime))

    return blocking, awaited


def wrap_forms(flow: Callable[..., Flow[Any]]) -> tuple[Any, Any]:
    """Both forms of a `wrap_` hook that is written as a flow, and takes a `Handler`."""

    def blocking(self: Any, request: Any, handler: Any) -> Any:
        return flows.run(flow(self, request, lambda changed: Call(handler, changed)))

    async def awaited(self: Any, request: Any, handler: Any) -> Any:
        return await flows.arun(flow(self, request, lambda changed: Await(handler, changed)))

    return blocking, awaited


def async_form(hook: str) -> Any:
    """The async form of a plain hook that never waits."""

    async def awaited(self: Any, state: Any, runtime: Any) -> Any:
        return getattr(self, hook)(state, runtime)

    return awaited


def as_model(given: Any, **options: Any) -> Any:
    return init_chat_model(given, **options) if isinstance(given, str) else given


def aside(purpose: str) -> RunnableConfig:
    """The config of a middleware's own model call, whose tokens are not the agent's reply."""
    return {"tags": [TAG_NOSTREAM], "metadata": {"lc_source": purpose}}


def names_of(tools: Any) -> frozenset[str] | None:
    """The names of some tools, given as tools or as names. None stands for every tool."""
    if tools is None:
        return None
    return frozenset(getattr(tool, "name", tool) for tool in ([tools] if isinstance(tools, str) else tools))
