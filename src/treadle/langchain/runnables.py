"""LangChain's runnables as nodes, and the helpers that libraries built on LangGraph use with them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from treadle import flows
from treadle.errors import ConfigError
from treadle.flows import Either, Flow
from treadle.graph import FlowNode, Runtime, Task, as_task, current_task, read_function
from treadle.langchain.callbacks import config_for, with_config

T = TypeVar("T")


class RunnableNode(FlowNode):
    """A chain, a model, a tool or any other runnable, as a node."""

    def __init__(self, runnable: Runnable[Any, Any]) -> None:
        self.runnable = runnable
        self.name = runnable.get_name()

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        return invoking(self.runnable, state, config_for(task))


def invoking(runnable: Runnable[Any, T], given: Any, config: RunnableConfig | None = None) -> Flow[T]:
    """`invoke` or `ainvoke`, whichever suits the driver."""
    if _is_only_async(runnable):
        return (yield flows.Await(runnable.ainvoke, given, config))  # type: ignore[no-any-return]
    result: T = yield Either(
        partial(runnable.invoke, given, config), partial(runnable.ainvoke, given, config)
    )
    return result


def _is_only_async(runnable: object) -> bool:
    """Such as a tool or a RunnableLambda that was made of an async function."""
    parts = getattr(runnable, "__dict__", {})
    return bool(parts.get("coroutine") or parts.get("afunc")) and not parts.get("func")


class FlowRunnable(FlowNode, Runnable[Any, Any]):
    """A node, written as a flow, that is a runnable too. Its task is None outside a graph."""

    def flow(self, state: Any, task: Task | None) -> Flow[Any]:
        raise NotImplementedError

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run it on one input, and return its output."""
        return flows.run(self._invoke(input, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await flows.arun(self._invoke(input, config))

    def _invoke(self, given: Any, config: RunnableConfig | None) -> Flow[Any]:
        task = current_task(config)
        return as_task(task, with_config(ensure_config(config), self.flow(given, task)))


class RunnableCallable(FlowRunnable):
    """A node's function, or its sync and async forms, as a runnable."""

    def __init__(
        self,
        func: Callable[..., Any] | None,
        afunc: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        trace: bool = True,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are passed to the function. It makes no run of its own, so `trace` has no effect."""
        forms = [partial(each, **kwargs) if kwargs else each for each in (func, afunc) if each is not None]
        if not forms:
            raise ConfigError("RunnableCallable needs a function, an async function or both.")
        self.func, self.afunc, self.tags = func, afunc, tags
        self.name = name or getattr(func or afunc, "__name__", None)
        self._forms = [read_function(form, f"The function of {self.name!r}") for form in forms]

    def flow(self, state: Any, task: Task | None) -> Flow[Any]:
        config = config_for(task) if task else ensure_config()
        runtime = task.runtime if task else Runtime()
        offered = {
            "config": config,
            "runtime": runtime,
            "store": runtime.store,
            "writer": runtime.stream_writer,
        }
        calls = [partial(form.fn, state, **{k: offered.get(k) for k in form.wants}) for form in self._forms]
        result = yield Either(*calls) if len(calls) == 2 else self._forms[0].effect(calls[0])
        return (yield from invoking(result, state, config)) if isinstance(result, Runnable) else result


def patch_configurable(config: Mapping[str, Any] | None, patch: Mapping[str, Any]) -> Any:
    """A copy of a config with more keys in its `configurable`."""
    return {**(config or {}), "configurable": {**(config or {}).get("configurable", {}), **patch}}
