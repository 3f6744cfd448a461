"""What the operator offers: graphs with their storage, and models."""

from collections.abc import Iterable, Mapping
from os import PathLike
from time import time
from typing import Any, TypeAlias

from treadle.errors import ConfigError, did_you_mean
from treadle.graph import CompiledGraph, GraphInfo, Wrapper
from treadle.models import ChatModel
from treadle.server.service.confinement import store_of
from treadle.server.service.errors import NotFoundError
from treadle.server.service.log import logger
from treadle.server.service.outline import Outline, outline_of
from treadle.server.service.tables.sql import SHARED_POOL_SIZE
from treadle.storage.saver import Saver
from treadle.storage.savers import InMemorySaver, SqliteSaver, open_saver
from treadle.storage.savers.postgres import QuietSaver
from treadle.storage.sql.database import is_postgres
from treadle.storage.stores import InMemoryStore, PostgresStore, SqliteStore, open_store

Graphs: TypeAlias = CompiledGraph | Iterable[CompiledGraph] | Mapping[str, CompiledGraph]
Models: TypeAlias = Iterable[str] | Mapping[str, ChatModel | str]


class Catalog:
    """`shared` is for a fleet. `any_model` is for its workers, whose servers have checked the choice."""

    def __init__(
        self,
        graphs: Graphs,
        db: str | PathLike[str],
        models: Models = (),
        default_model: str | None = None,
        *,
        shared: bool = False,
        any_model: bool = False,
    ) -> None:
        if shared and not is_postgres(db):
            raise ConfigError(
                "Servers and workers share their queue through PostgreSQL. Give --db a postgresql:// URL."
            )
        named = _by_name(graphs)
        self.shared, self._any_model = shared, any_model
        self.default_model = default_model
        self.models: dict[str, ChatModel | str] = {default_model: default_model} if default_model else {}
        if isinstance(models, str):
            models = [models]
        self.models |= models if isinstance(models, Mapping) else {name: name for name in models}
        self._saver = QuietSaver(str(db), pool_size=SHARED_POOL_SIZE) if shared else open_saver(db)
        self._store = PostgresStore(str(db), pool_size=SHARED_POOL_SIZE) if shared else open_store(db)
        self.graphs = {name: self._equipped(name, graph) for name, graph in named.items()}
        self.savers = list(dict.fromkeys([self._saver, *map(self.saver, self.graphs)]))
        self.loaded_at = time()
        self._infos = {name: graph.describe() for name, graph in self.graphs.items()}
        self._outlines = {name: outline_of(info) for name, info in self._infos.items()}

    def _equipped(self, name: str, graph: CompiledGraph) -> CompiledGraph:
        if self.shared:
            graph = self._off_this_machine(name, graph)
        return graph.with_storage(
            None if isinstance(graph.checkpointer, Saver) else self._saver,
            self._store if graph.store is None else None,
            name=graph.describe().name or name,
        )

    def _off_this_machine(self, name: str, graph: CompiledGraph) -> CompiledGraph:
        """The graph with the shared database in place of any storage that other machines could not see."""
        notice = "Graph %r uses the shared database here, in place of its %s."
        if isinstance(graph.checkpointer, InMemorySaver | SqliteSaver):
            logger.warning(notice, name, type(graph.checkpointer).__name__)
            graph = graph.with_storage(self._saver)
        if isinstance(graph.store, InMemoryStore | SqliteStore):
            logger.warning(notice, name, type(graph.store).__name__)
            graph = graph.with_storage(store=graph.store.with_backend(self._store.backend))
        return graph

    def graph(self, name: str) -> CompiledGraph:
        if name not in self.graphs:
            raise NotFoundError(f"There is no graph {name!r:.80}. {did_you_mean(name[:80], self.graphs)}")
        return self.graphs[name]

    def info(self, name: str) -> GraphInfo:
        self.graph(name)
        return self._infos[name]

    def outline(self, name: str) -> Outline:
        self.graph(name)
        return self._outlines[name]

    def middleware(self, name: str) -> list[Wrapper]:
        return [each for each in self.info(name).middleware if isinstance(each, Wrapper)]

    def graph_for(self, name: str, owner: str) -> CompiledGraph:
        """The graph, with a store that holds only this owner's memories."""
        graph = self.graph(name)
        return graph.with_storage(store=store_of(owner, graph.store)) if owner else graph

    def saver(self, name: str | None) -> Saver:
        """The graph's saver, or the server's own if no such graph is served."""
        own = self.graphs[name].checkpointer if name in self.graphs else None
        return own if isinstance(own, Saver) else self._saver

    def writer_of(self, savers: Iterable[Saver], own_name: str | None) -> str | None:
        """The name of the served graph that wrote a thread, given the one that its savers noted.

        Several savers hold a thread when a graph's own is on the server's database.
        """
        names = [name for saver in savers if (name := self._served_as(saver, own_name))]
        exact = (name for name in names if name in self.graphs and own_name in (name, self.graphs[name].name))
        return next(exact, names[0] if names else None)

    def _served_as(self, saver: Saver, own_name: str | None) -> str | None:
        here = {name: graph for name, graph in self.graphs.items() if graph.checkpointer is saver}
        if own_name in here:
            return own_name
        if name := next((name for name, graph in here.items() if graph.name == own_name), None):
            return name
        if saver is not self._saver or (own_name is None and len(here) == 1):
            return next(iter(here))
        return None if own_name in self.graphs else own_name

    def model(self, choice: Any) -> Any:
        """What a client's choice of one model, or of one for each agent, stands for."""
        if isinstance(choice, dict):
            return {agent: self._allowed(name) for agent, name in choice.items()}
        return self._allowed(choice)

    def _allowed(self, name: Any) -> ChatModel | str:
        if isinstance(name, str) and name in self.models:
            return self.models[name]
        if isinstance(name, str) and self._any_model:
            return name
        shown = f"The model {name!r:.80}" if isinstance(name, str) else "A model that is not a name"
        advice = (
            did_you_mean("", self.models) if self.models else "The operator allows some with --allow-model."
        )
        raise ConfigError(f"{shown} is not allowed on this server. {advice}")

    def close(self) -> None:
        """Close the storage that was opened here. A graph's own is left to its owner."""
        self._saver.close()
        self._store.close()


def _by_name(graphs: Graphs) -> dict[str, CompiledGraph]:
    pairs: Iterable[tuple[str | None, Any]]
    if isinstance(graphs, Mapping):
        pairs = graphs.items()
    else:
        pairs = [(None, graph) for graph in (graphs if isinstance(graphs, Iterable) else [graphs])]
    named: dict[str, CompiledGraph] = {}
    for given, graph in pairs:
        if not isinstance(graph, CompiledGraph):
            raise ConfigError(
                f"Only a compiled graph can be served, not a {type(graph).__name__}. Call compile()."
            )
        name = graph.name if given is None else given
        if name in named:
            raise ConfigError(f"Two graphs are called {name!r}. Give each a name of its own.")
        if not name or "/" in name:
            raise ConfigError(f"{name!r} cannot name a served graph, as the name is one part of a URL.")
        named[name] = graph
    if not named:
        raise ConfigError("Give at least one graph to serve.")
    return named
