"""Graphs that a function makes anew for each run, because it takes the run's config or opens connections."""

import atexit
from collections.abc import Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from inspect import isawaitable
from typing import Any, TypeAlias, cast

from treadle import flows
from treadle.errors import ConfigError
from treadle.flows import Await, Call, Flow
from treadle.graph import CompiledGraph, Config, Ending, Event, RunHandle, StateGraph, merge_configs

Factory: TypeAlias = Callable[[Config], object]
Closer: TypeAlias = Call | Await | None


def as_graph(found: object, target: str) -> CompiledGraph:
    if isinstance(found, StateGraph):
        return found.compile()
    if isinstance(found, CompiledGraph):
        return found
    kind = f"{type(found).__module__}.{type(found).__name__}".removeprefix("builtins.")
    hint = " Port it first, with: treadle port --write ." if kind.startswith("langgraph.") else ""
    raise ConfigError(f"{target} gives a {kind}, not a Treadle graph or StateGraph.{hint}")


def needs_opening(made: object) -> bool:
    return isawaitable(made) or isinstance(made, AbstractContextManager | AbstractAsyncContextManager)


def _opened(made: Any) -> Flow[tuple[object, Closer]]:
    """What a factory's result holds, and the effect that closes it."""
    if isawaitable(made):
        made = yield Call(lambda: made)
    if isinstance(made, AbstractAsyncContextManager):
        return (yield Await(made.__aenter__)), Await(made.__aexit__, None, None, None)
    if isinstance(made, AbstractContextManager):
        return (yield Call(made.__enter__)), Call(made.__exit__, None, None, None)
    return made, None


def _close(closer: Closer) -> Flow[None]:
    if closer is not None:
        with suppress(Exception):  # The graph's work is done and stored.
            yield closer


class RemadeGraph(CompiledGraph):
    """The graph that an empty config gives, which reads the threads. Each of a server's runs gets its own."""

    first: CompiledGraph
    factory: Factory
    target: str

    @classmethod
    def beginning_with(cls, first: object, factory: Factory, target: str) -> "RemadeGraph":
        made, closer = flows.run(_opened(first))
        atexit.register(flows.run, _close(closer))
        graph = cls.of(made := as_graph(made, target))
        graph.first, graph.factory, graph.target = made, factory, target
        return graph

    def equipped(self, made: CompiledGraph) -> CompiledGraph:
        """One of the factory's graphs, with this one's name and storage."""
        return made.with_settings(name=self.describe().name, checkpointer=self.checkpointer, store=self.store)

    def events(self, input: Any, config: Any = None, **options: Any) -> Generator[Event, None, None]:
        return self.equipped(self.first).events(input, config, **options)

    def prepare(self, input: Any, config: Any = None, **options: Any) -> RunHandle:
        return cast(RunHandle, _RemadeRun(self, input, config, options))


class _RemadeRun:
    def __init__(self, graph: RemadeGraph, given: Any, config: Any, options: dict[str, Any]) -> None:
        self._graph, self._config = graph, config
        self._given, self._options = given, options
        self._handle = self._prepare(graph.first)

    def _prepare(self, graph: CompiledGraph) -> RunHandle:
        return self._graph.equipped(graph).prepare(self._given, self._config, **self._options)

    def check(self) -> None:
        self._handle.check()

    def flow(self) -> Flow[Any]:
        graph = self._graph
        made, closer = yield from _opened((yield Call(graph.factory, merge_configs(self._config))))
        try:
            self._handle = self._prepare(as_graph(made, graph.target))
            result = yield from self._handle.flow()
        except GeneratorExit:
            raise
        except BaseException:
            yield from _close(closer)
            raise
        yield from _close(closer)
        return result

    @property
    def ending(self) -> Ending:
        return self._handle.ending
