"""The StateGraph of ported code. What it compiles is a Treadle graph, and a LangChain runnable too."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, suppress
from copy import copy
from dataclasses import fields, is_dataclass
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Annotated, Any, Self, cast, get_type_hints

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config

from treadle import flows, graph
from treadle.graph import RECURSION_LIMIT, current_task, merge_configs
from treadle.langchain.callbacks import UNNAMED, HeldEnding, LangChainContext
from treadle.langchain.reducer import add_messages
from treadle.langchain.runnables import RunnableCallable, invoking
from treadle.langchain.side_writes import without_internals
from treadle.storage.stores import BaseStore

_ID = re.compile(r"(?!.*(?:key|secret|token))\w+_id", re.IGNORECASE)
_CONTEXT = LangChainContext()
_NOT_A_CLIENTS = {"model", "owner", "thread_id", "checkpoint_id", "checkpoint_ns"}
"""Keys of `configurable` that the server checks or sets, so that a context may not supply them."""


class CompiledGraph(graph.CompiledGraph, Runnable[Any, Any]):  # type: ignore[misc]
    """It can stand in a `|` chain, and has `astream_events`, `with_retry` and the rest."""

    stream_mode: Any = None
    """What `stream` yields if a call does not say."""

    @property
    def name(self) -> str:
        return self.describe().name or UNNAMED

    @name.setter
    def name(self, name: str) -> None:
        vars(graph.CompiledGraph)["name"].__set__(self, name)

    @property
    def InputType(self) -> Any:
        """The input's schema, under the name that LangChain's runnables use."""
        return self.describe().input_schema

    @property
    def OutputType(self) -> Any:
        """The output's schema, under the name that LangChain's runnables use."""
        return self.describe().output_schema

    @property
    def interrupt_before_nodes(self) -> list[str]:
        """The nodes before which it pauses."""
        return sorted(self.describe().interrupt_before)

    @property
    def interrupt_after_nodes(self) -> list[str]:
        """The nodes after which it pauses."""
        return sorted(self.describe().interrupt_after)

    @property
    def output_channels(self) -> list[str]:
        """The keys of its output."""
        return [*self.describe().output_keys]

    @property
    def stream_channels_list(self) -> list[str]:
        """Every key of its state."""
        return [*self.describe().keys]

    def validate(self) -> Self:
        """It was checked when it was compiled."""
        return self

    def copy(self, update: Mapping[str, Any] | None = None) -> Self:
        """The same graph with other attributes, such as `checkpointer`."""
        other = copy(self)
        for name, value in (update or {}).items():
            setattr(other, name, value)
        return other

    def with_settings(self, **changes: Any) -> Self:
        """A store that the server or the chat supplies answers a query as ported code expects."""
        if isinstance(store := changes.get("store"), BaseStore) and not store.gives_unmatched:
            changes["store"] = copy(store)
            changes["store"].gives_unmatched = True
        return super().with_settings(**changes)

    as_tool = Runnable.as_tool  # type: ignore[assignment]

    @property
    def nodes(self) -> dict[str, Any]:
        """Each node as a runnable, for a test to invoke by itself."""
        return {
            name: RunnableCallable(each) if callable(each) else each for name, each in super().nodes.items()
        }

    def prepare(self, input: Any, config: Any = None, **options: Any) -> graph.RunHandle:
        config, options["context"] = self._as_served(config, options.get("context"))
        return super().prepare(input, config, **options)

    def events(self, input: Any, config: Any = None, **options: Any) -> Generator[graph.Event, None, None]:
        config, options["context"] = self._as_served(config, options.get("context"))
        return super().events(input, config, **options)

    def _as_served(self, config: Any, context: Any) -> tuple[Any, Any]:
        """The config and the context of a run that the server, the chat or a replay starts.

        Apps that were written for LangGraph's server count on always having a context, and on a client's
        settings being both there and in `configurable`.
        """
        schema = self.describe().context_schema
        names = _field_names(schema)
        given = {} if context is None or context is graph.ABSENT else context
        if not names or current_task() is not None or not isinstance(given, dict):
            return config, context
        configurable = merge_configs(self.config, config)["configurable"]
        shared = {key: value for key, value in given.items() if key in names - _NOT_A_CLIENTS}
        settings = {key: configurable[key] for key in names & configurable.keys()} | given
        with suppress(TypeError, ValueError):  # It has a field with no default, which nobody gave.
            context = schema(**settings)
        return merge_configs({"configurable": shared}, config), context

    def invoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        return super().invoke(input, _in_context(config), **_options(input, options))

    async def ainvoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        return await super().ainvoke(input, _in_context(config), **_options(input, options))

    def stream(self, input: Any, config: Any = None, **options: Any) -> Generator[Any, None, None]:
        options.setdefault("stream_mode", self.stream_mode)
        return super().stream(input, _in_context(config), **_options(input, options))

    def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncGenerator[Any, None]:
        config, options = _in_context(config), _options(input, options)
        options.setdefault("stream_mode", self.stream_mode)
        if not (isinstance(config, Mapping) and config.get("callbacks")):
            return super().astream(input, config, **options)
        held = HeldEnding()
        options["middleware"] = [*options.get("middleware", ()), held]
        return _then_ending(super().astream(input, config, **options), held)

    def astream_events(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:  # type: ignore[override]
        """LangChain's events for the graph, its nodes, and the models, tools and chains that they call."""
        # Where there is no limit, LangChain would put in its own of 25.
        config = merge_configs(
            {"recursion_limit": self.config.get("recursion_limit", RECURSION_LIMIT)}, _in_context(config)
        )
        return cast(
            AsyncIterator[Any], Runnable.astream_events(self, input, cast(RunnableConfig, config), **options)
        )


def _field_names(schema: Any) -> set[str]:
    if is_dataclass(schema):
        return {each.name for each in fields(schema) if each.init}
    return set(getattr(schema, "model_fields", None) or getattr(schema, "__annotations__", ()))


async def _then_ending(chunks: AsyncGenerator[Any, None], held: HeldEnding) -> AsyncGenerator[Any, None]:
    """`astream_events` drops the chunks of a run that has ended, and the last come after the last step."""
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk
    finally:
        if held.end is not None:
            await flows.arun(held.end)


def _in_context(config: Any) -> Any:
    """A graph that is called inside a chain or a tool takes that one's config, as any runnable does."""
    if current_task() is not None:  # The engine hands a task's config down by itself.
        return without_internals(config)
    around = var_child_runnable_config.get() or {}
    merged = merge_configs({k: v for k, v in around.items() if k not in ("run_id", "run_name")}, config)
    merged = without_internals(merged)
    # Ported code finds threads by such values as `user_id`. Others may be secrets, and are not stored.
    ids = {
        key: value
        for key, value in merged["configurable"].items()
        if key not in _NOT_A_CLIENTS and type(value) in (str, int) and _ID.fullmatch(str(key))
    }
    return {**merged, "metadata": ids | merged.get("metadata", {})} if ids else merged


class _PassingGates(graph.Wrapper):
    answers_pass_gates = True


def _options(given: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Ported code may go on with a turn and not repeat its context, or answer where a gate has stopped it.

    Treadle's own graphs refuse both. So does the server the second, as a stale answer could pass a gate.
    """
    if isinstance(given, graph.Command) and given.resume is not graph.ABSENT:
        options = {**options, "middleware": [*options.get("middleware", ()), _PassingGates()]}
    goes_on = given is None or isinstance(given, graph.Command)
    if goes_on and options.get("context") is None and current_task() is None:
        return {**options, "context": graph.ABSENT}
    return options


def with_context(compiled: graph.CompiledGraph) -> CompiledGraph:
    """Any Treadle graph as a runnable, whose nodes LangChain's callbacks see."""
    middleware = cast(tuple[graph.Wrapper, ...], compiled.describe().middleware)
    if _CONTEXT not in middleware:
        compiled = compiled.with_settings(middleware=(_CONTEXT, *middleware))
    return compiled if isinstance(compiled, CompiledGraph) else CompiledGraph.of(compiled)


class StateGraph(graph.StateGraph):
    """It also takes the keywords that older releases of LangGraph had."""

    compiled_class = CompiledGraph
    ignores_unknown_names = True

    def __init__(self, state_schema: Any = None, context_schema: Any = None, **schemas: Any) -> None:
        context_schema = schemas.pop("config_schema", None) or context_schema
        schemas = _renamed(schemas, input="input_schema", output="output_schema")
        self.state_schema = state_schema or schemas.get("input_schema")
        self.input_schema = schemas.get("input_schema", self.state_schema)
        self.output_schema = schemas.get("output_schema", self.state_schema)
        self.schema, self.context_schema, self.compiled = self.state_schema, context_schema, False
        super().__init__(self.state_schema, context_schema, **schemas)

    @property
    def schemas(self) -> dict[Any, dict[str, Any]]:
        """The state's schema, with the type of each of its keys."""
        return {self.state_schema: get_type_hints(self.state_schema)}

    def add_node(self, node: Any, action: Any = None, **options: Any) -> Self:
        node, action = (RunnableLambda(each) if _yields(each) else each for each in (node, action))
        return super().add_node(node, action, **_renamed(options, input="input_schema", retry="retry_policy"))

    def add_conditional_edges(self, source: str, path: Any, path_map: Any = None) -> Self:
        return super().add_conditional_edges(
            source, _router(path) if isinstance(path, Runnable) else path, path_map
        )

    def compile(self, *args: Any, **options: Any) -> CompiledGraph:
        compiled = with_context(super().compile(*args, **options))
        self.compiled = True
        return compiled

    def validate(self, interrupt: Sequence[str] | None = None) -> Self:
        """Raise whatever `compile` would."""
        self.compile(interrupt_before=interrupt)
        return self


class MessageGraph(StateGraph):
    """A graph whose whole state is a list of messages."""

    def __init__(self) -> None:
        super().__init__(Annotated[list[Any], add_messages])


def _yields(action: object) -> bool:
    return isgeneratorfunction(action) or isasyncgenfunction(action)


class entrypoint(graph.entrypoint):
    """The function's graph is a runnable, and LangChain's callbacks see it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **_renamed(options, config_schema="context_schema", retry="retry_policy"))

    def __call__(self, fn: Callable[..., Any]) -> CompiledGraph:
        return with_context(super().__call__(fn))


def _renamed(options: dict[str, Any], **new_names: str) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in options.items() if value is not None}


def _router(runnable: Runnable[Any, Any]) -> Callable[[Any], Any]:
    return lambda state: flows.run(invoking(runnable, state))
