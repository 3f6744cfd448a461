"""Giving LangChain what it expects around a node: a config in its context, and a place in its tree of runs.

LangChain's models, tools and chains read their config from a context variable, and tell the config's callback
handlers of each run and its parent. Here a graph is such a run, and each of its nodes a run inside it. If no
handler listens, no run is made.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast
from uuid import UUID

from langchain_core.callbacks import (
    AsyncCallbackManager,
    AsyncCallbackManagerForChainRun,
    BaseCallbackManager,
    CallbackManager,
    CallbackManagerForChainRun,
)
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from treadle.flows import Either, Flow, call
from treadle.graph import (
    RECURSION_LIMIT,
    GraphCall,
    ParentCommand,
    Pause,
    Task,
    Wrapper,
    current_task,
    isolated,
)
from treadle.langchain.model_calls import forget_calls, handlers_for, is_own_handler
from treadle.langchain.side_writes import SideWrites

T = TypeVar("T")
Run: TypeAlias = CallbackManagerForChainRun | AsyncCallbackManagerForChainRun

UNNAMED = "LangGraph"
"""What callbacks call a graph that has no name. Ported code picks the outermost run out of events by it."""

_OF_ONE_RUN = ("run_id", "run_name")
_NO_RUN = UUID(int=0)
"""The parent of what a node calls when nobody listens. `dispatch_custom_event` fails without one."""


class HeldEnding(Wrapper):
    """As a run's middleware, it takes over the telling of the graph's end, for whoever reads the stream."""

    end: Flow[None] | None = None

    def bind(self, call: GraphCall) -> Wrapper:
        call.scratch[HeldEnding] = self
        return self


class LangChainContext(Wrapper):
    """Every ported graph has one."""

    takes_subgraph_output = True  # Ported reducers, handoff tools and readers of streams count on it.

    def wrap_graph(self, call: GraphCall, work: Flow[None]) -> Flow[None]:
        config, outer = cast(Mapping[str, Any], call.config), call.caller or current_task()
        inherited = cast(Mapping[str, Any], outer.config if outer else {})
        # What belongs to one run is handed down to subgraphs with the rest of the config.
        own = {k: config[k] for k in ("callbacks", *_OF_ONE_RUN) if config.get(k) is not inherited.get(k)}
        manager = _manager(own.get("callbacks"), call)
        if manager is None:
            return work
        name = own.get("run_name") or call.graph.name or UNNAMED
        return _graph_run(call, manager, name, own.get("run_id"), work)

    def wrap_task(self, task: Task, work: Flow[T]) -> Flow[T]:
        if task.key:
            return _with_side_writes(task, config_for(task), work)
        run = task.graph_call.scratch.get(LangChainContext)
        if run is None:
            return _as_node(task, None, work, _with_side_writes)
        return _node_run(task, CallbackManager.configure(run.get_child()), work)

    def wrap_router(self, task: Task, work: Flow[T]) -> Flow[T]:
        run = task.graph_call.scratch.get(LangChainContext)
        return _as_node(task, run and run.get_child(), work, _only_reading)


def config_for(task: Task) -> RunnableConfig:
    """The config for what a task calls: LangChain's present one, with this task's place in the graph."""
    own, around = cast(dict[str, Any], task.user_config()), var_child_runnable_config.get() or {}
    configurable = {**own["configurable"], **around.get("configurable", {})}
    configurable["checkpoint_ns"] = own["configurable"].get("checkpoint_ns")
    metadata = {**around.get("metadata", {}), **own.get("metadata", {})}
    metadata.pop("checkpoint_ns", None)
    config = {**own, **around, "configurable": configurable, "metadata": metadata}
    return cast(RunnableConfig, {key: value for key, value in config.items() if key not in _OF_ONE_RUN})


def with_config(config: RunnableConfig, work: Flow[T]) -> Flow[T]:
    token = var_child_runnable_config.set(config)
    try:
        return (yield from work)
    finally:
        with suppress(ValueError):  # An abandoned run is collected in another context.
            var_child_runnable_config.reset(token)


def _with_side_writes(task: Task, config: RunnableConfig, work: Flow[T]) -> Flow[T]:
    writes = SideWrites(task)
    return with_config(writes.added_to(config), writes.applied(work))


def _only_reading(task: Task, config: RunnableConfig, work: Flow[T]) -> Flow[T]:
    return with_config(SideWrites(task).added_to(config), work)


def _manager(given: Any, call: GraphCall) -> CallbackManager | None:
    """The manager for a graph's own run, or None if it would have no handler."""
    around = (var_child_runnable_config.get() or {}).get("callbacks")
    config = call.config
    # It also adds the handlers that the environment asks for, such as LangSmith's.
    manager = CallbackManager.configure(given if isinstance(given, BaseCallbackManager) else around)
    for more in (cast(Any, call.graph.config.get("callbacks")), given):
        for handler in getattr(more, "inheritable_handlers", more) or ():
            manager.add_handler(handler)
    for handler in [*filter(is_own_handler, manager.handlers)]:
        manager.remove_handler(handler)
    if not manager.handlers:
        return None
    if manager.parent_run_id == _NO_RUN:
        manager.parent_run_id = None
    manager.add_tags(list(config.get("tags", ())))
    thread_id = config["configurable"].get("thread_id")
    manager.add_metadata({**config.get("metadata", {}), **({"thread_id": thread_id} if thread_id else {})})
    return manager


def _begin(manager: BaseCallbackManager, name: str, given: Any, run_id: UUID | None = None) -> Either:
    """Async handlers belong on the event loop, so each driver has a manager of its own kind."""

    def begin(kind: Any) -> Any:
        return kind(**vars(manager.copy())).on_chain_start(None, given, run_id, name=name)

    return Either(partial(begin, CallbackManager), partial(begin, AsyncCallbackManager))


def _failing_the_run(run: Run, work: Flow[T]) -> Flow[T]:
    try:
        return (yield from work)
    except GeneratorExit:
        raise
    except ParentCommand as jump:
        yield call(run.on_chain_end, jump.commands[0] if len(jump.commands) == 1 else jump.commands)
        raise
    except BaseException as error:
        yield call(run.on_chain_error, error)
        raise


def _graph_run(
    graph: GraphCall, manager: CallbackManager, name: str, run_id: Any, work: Flow[None]
) -> Flow[None]:
    run = graph.scratch[LangChainContext] = yield _begin(manager, name, graph.input, run_id)
    pause = yield from _failing_the_run(run, work if graph.caller else _until_pause(work))
    values, info = graph.values, graph.graph
    output = {key: values[key] for key in info.output_keys if key in values}
    end = _end(run.on_chain_end, isolated(output if info.keys else next(iter(values.values()), None)))
    if held := graph.scratch.get(HeldEnding):
        held.end = end
    else:
        yield from end
    if pause is not None:
        raise pause


def _until_pause(work: Flow[None]) -> Flow[Pause | None]:
    """To its caller, an outermost graph that pauses has ended."""
    try:
        yield from work
    except Pause as pause:
        return pause
    return None


def _end(on_chain_end: Callable[[Any], Any], output: Any) -> Flow[None]:
    yield call(on_chain_end, output)


def _node_run(task: Task, manager: BaseCallbackManager, work: Flow[T]) -> Flow[T]:
    manager.add_tags([f"graph:step:{task.step}"], inherit=False)
    manager.add_metadata(task.metadata)
    run = yield _begin(manager, task.node_name, task.input)
    result = yield from _failing_the_run(
        run, _as_node(task, run.get_child(), _traced(run, work), _with_side_writes)
    )
    output = _output_of(task, result)
    for handler in run.handlers:
        if hasattr(handler, "tap_output_iter"):  # `astream_events` makes an `on_chain_stream` of it.
            [*handler.tap_output_iter(run.run_id, iter([output]))]
    yield call(run.on_chain_end, output)
    return result


def _output_of(task: Task, result: Any) -> Any:
    """A node that is a graph gives the engine its writes, and handlers expect its state."""
    node = task.graph_call.graph.nodes[task.node_name]
    if node.action is not None or not node.subgraphs:
        return result
    with suppress(Exception):  # The step will say why the writes are refused.
        values = task.preview(result)
        return isolated({key: values[key] for key in node.subgraphs[0].output_keys if key in values})
    return None


def _traced(run: Run, work: Flow[T]) -> Flow[T]:
    """Functions marked with LangSmith's `@traceable` look for their parent in a context of their own."""
    from langchain_core.tracers import LangChainTracer
    from langsmith import tracing_context

    tracer = next((each for each in run.handlers if isinstance(each, LangChainTracer)), None)
    if tracer is None or (parent := tracer.run_map.get(str(run.run_id))) is None:
        return (yield from work)
    with tracing_context(parent=parent):
        return (yield from work)


def _as_node(
    task: Task,
    manager: BaseCallbackManager | None,
    work: Flow[T],
    configured: Callable[[Task, RunnableConfig, Flow[T]], Flow[T]],
) -> Flow[T]:
    manager = manager or CallbackManager([], parent_run_id=_NO_RUN)
    for handler in handlers_for(task):
        manager.add_handler(handler)
    run_config = task.config
    task.extra_config = {
        **task.extra_config,
        **{key: None for key in _OF_ONE_RUN if key in run_config},
        "callbacks": manager,
        "recursion_limit": run_config.get("recursion_limit", RECURSION_LIMIT),  # LangChain's own is 25.
    }
    try:
        return (yield from configured(task, cast(RunnableConfig, task.user_config()), work))
    except BaseException:
        forget_calls(lambda each: each is task or each.ended)
        raise
