"""Finding the hooks that a middleware has, and calling them.

A middleware derives from our `AgentMiddleware` or, if it comes from a package such as `langchain-anthropic`,
from LangChain's. That one is known by its name alone, since it may not be installed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle import flows, graph
from treadle.errors import ConfigError, InvalidUpdateError
from treadle.flows import Flow
from treadle.flows.methods import Method
from treadle.graph import FlowNode, Task
from treadle.langchain.command import as_tool_output
from treadle.langchain.middleware.decorators import JUMPS
from treadle.langchain.runnables import RunnableCallable

_BASES = {
    ("treadle.langchain.middleware.base", "AgentMiddleware"),
    ("langchain.agents.middleware.types", "AgentMiddleware"),
}


class Hook(NamedTuple):
    name: str
    """Such as "PIIMiddleware[email].before_model"."""
    method: Method

    @property
    def jumps(self) -> Sequence[str]:
        forms = self.method.blocking, self.method.awaited, self.method.flow
        return next(filter(None, (getattr(form, JUMPS, ()) for form in forms)), ())


def check_middleware(middleware: Sequence[Any]) -> None:
    names: set[str] = set()
    for each in middleware:
        if not any(map(_is_base, type(each).__mro__)):
            raise ConfigError(
                f"{each!r:.80} is not middleware. Give an instance of a subclass of AgentMiddleware, or "
                "decorate a function with @before_model, @wrap_model_call or the like."
            )
        if each.name in names:
            raise ConfigError(f"Two middleware are named {each.name!r}. Remove one, or override its `name`.")
        names.add(each.name)


def hooks_named(hook: str, middleware: Sequence[Any]) -> list[Hook]:
    methods = ((each, Method.of(_written(each, hook), _written(each, f"a{hook}"))) for each in middleware)
    return [Hook(f"{each.name}.{hook}", method) for each, method in methods if method is not None]


def _written(middleware: Any, form: str) -> Any:
    owner = next(cls for cls in type(middleware).__mro__ if form in vars(cls))
    return None if _is_base(owner) else getattr(middleware, form)


def _is_base(cls: type) -> bool:
    return (cls.__module__, cls.__name__) in _BASES


class HookNode(FlowNode):
    """A `before_` or `after_` hook."""

    def __init__(self, hook: Hook, jumps: Sequence[str]) -> None:
        self._hook, self._jumps = hook, jumps
        self._forms = RunnableCallable(hook.method.blocking, hook.method.awaited, name=hook.name)

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        result = as_tool_output((yield from self._forms.flow(state, task)))
        update = result.update if isinstance(result, graph.Command) else result
        jump = update.get("jump_to") if isinstance(update, dict) else None
        if jump and jump not in self._jumps:
            raise InvalidUpdateError(
                f"{self._hook.name} cannot jump to {jump!r}. The places are 'model', 'tools' (in an agent "
                "that has some) and 'end', and a hook declares its own with @hook_config(can_jump_to=[...])."
            )
        return result


def around(hook: Hook, request: Any, inner: Callable[[Any], Flow[Any]]) -> Flow[Any]:
    """Call a `wrap_` hook, with a handler of the hook's own form that runs the inner flow."""
    blocking = request, lambda changed: flows.run(inner(changed))
    awaited = request, lambda changed: flows.arun(inner(changed))
    return (yield hook.method.effect(blocking, awaited))


class ToolChain:
    """The `wrap_tool_call` hooks as one, in the two forms that a ToolNode takes."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = hooks

    def blocking(self, request: Any, execute: Any) -> Any:
        return flows.run(self._from(0, request, lambda changed: flows.Call(execute, changed)))

    async def awaited(self, request: Any, execute: Any) -> Any:
        return await flows.arun(self._from(0, request, lambda changed: flows.Await(execute, changed)))

    def _from(self, place: int, request: Any, execute: Callable[[Any], Any]) -> Flow[Any]:
        if place == len(self._hooks):
            return (yield execute(request))
        hook = self._hooks[place]
        result = yield from around(hook, request, lambda changed: self._from(place + 1, changed, execute))
        return as_tool_output(result)
