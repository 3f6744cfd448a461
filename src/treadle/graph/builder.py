"""StateGraph: describe nodes and edges, then compile them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, Never, Self, TypeAlias, TypedDict, Unpack, overload

import treadle
from treadle.adapters import adapted
from treadle.engine.interface.control import END, START
from treadle.engine.interface.observer import Observer
from treadle.engine.interface.task import FlowNode, Wrapper
from treadle.engine.program.nodes import MOST_NESTING, Node, Program, Router
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy, as_policies
from treadle.engine.program.state import Channels
from treadle.engine.run.retries import seconds_of
from treadle.engine.run.subgraph_node import SubgraphNode
from treadle.engine.run.subgraphs import too_deep
from treadle.errors import GraphDefinitionError
from treadle.graph import functions
from treadle.graph.compiled import CompiledGraph
from treadle.graph.generics import Action, ContextT, InputT, OutputT, StateT, T, Takes
from treadle.graph.schemas import add_schema, classes_in, compiled_channels, names_keys, validate_by
from treadle.graph.wiring import check_gates, check_migrations, check_renamed, wire
from treadle.storage.saver import Saver

PathMap: TypeAlias = Mapping[Any, str] | Sequence[str] | None


class NodeOptions(TypedDict, total=False):
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None
    cache_policy: CachePolicy | None
    timeout: float | timedelta | None
    error_handler: Takes[Never] | None
    defer: bool
    destinations: Mapping[str, str] | Sequence[str] | None
    metadata: Mapping[str, Any] | None
    subgraphs: Sequence[CompiledGraph]


class StateGraph(Generic[StateT, ContextT, InputT, OutputT]):
    """A graph whose nodes share a typed state. Every method but `compile` returns the builder."""

    compiled_class: type[CompiledGraph[Any, Any, Any, Any]] = CompiledGraph
    """What `compile` makes, for subclasses."""
    ignores_unknown_names = False
    """A subclass sets it to get a warning, and no error, for a write or a route to an unknown name."""

    if TYPE_CHECKING:

        @overload
        def __init__(
            self,
            state_schema: type[StateT],
            context_schema: type[ContextT] | None = None,
            *,
            input_schema: type[InputT] | None = None,
            output_schema: type[OutputT] | None = None,
        ) -> None: ...
        @overload
        def __init__(
            self: "StateGraph[Any, Any, Any, Any]",
            state_schema: object,
            context_schema: object = None,
            *,
            input_schema: object = None,
            output_schema: object = None,
        ) -> None: ...

    def __init__(
        self,
        state_schema: Any,
        context_schema: Any = None,
        *,
        input_schema: Any = None,
        output_schema: Any = None,
    ) -> None:
        self._channels = Channels(ignores_unknown=self.ignores_unknown_names)
        self._state = add_schema(self._channels, state_schema)
        self._input = add_schema(self._channels, input_schema) if input_schema else self._state
        validate_by(self._channels, self._state, self._input)
        self._output = add_schema(self._channels, output_schema) if output_schema else self._state
        self._context_schema = context_schema
        self._nodes = {START: Node(START, None, self._state)}
        self._actions: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._edges: list[tuple[tuple[str, ...], str]] = []
        self._routers: list[tuple[str, Router]] = []

    if not TYPE_CHECKING:

        def __class_getitem__(cls, types):
            """Before Python 3.13, `Generic` would insist on all four types."""
            return cls

    @property
    def nodes(self) -> dict[str, Any]:
        """What each name was added with."""
        return dict(self._actions)

    @property
    def edges(self) -> set[tuple[str, str]]:
        """The plain edges so far, as (source, target)."""
        return {(source, target) for sources, target in self._edges for source in sources}

    if TYPE_CHECKING:

        @overload
        def add_node(
            self,
            node: str | Action[dict[str, Any]],
            action: Action[dict[str, Any]] | None = None,
            **options: Unpack[NodeOptions],
        ) -> Self: ...
        @overload
        def add_node(
            self,
            node: str | Action[StateT],
            action: Action[StateT] | None = None,
            **options: Unpack[NodeOptions],
        ) -> Self: ...
        @overload
        def add_node(
            self,
            node: str | Action[InputT],
            action: Action[InputT] | None = None,
            **options: Unpack[NodeOptions],
        ) -> Self: ...
        @overload
        def add_node(
            self,
            node: str | Action[T],
            action: Action[T] | None = None,
            *,
            input_schema: type[T] | None,
            **options: Unpack[NodeOptions],
        ) -> Self: ...

    def add_node(
        self,
        node: Any,
        action: Any = None,
        *,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        timeout: float | timedelta | None = None,
        error_handler: Callable[..., Any] | None = None,
        defer: bool = False,
        destinations: Mapping[str, str] | Sequence[str] | None = None,
        input_schema: Any = None,
        metadata: Mapping[str, Any] | None = None,
        subgraphs: Sequence[CompiledGraph] = (),
    ) -> Self:
        """Add a node, as `add_node(name, action)` or as `add_node(action)` under the action's own name."""
        if not isinstance(node, str):
            action = node
        name = self._new_name(_plain(node) if isinstance(node, str) else _name_of(node))
        added = Node(name, None, self._state, retry=as_policies(retry_policy), cache=cache_policy)
        added.timeout, added.defer, added.metadata = (
            seconds_of(f"node {name!r}", timeout),
            defer,
            dict(metadata or {}),
        )
        added.calls = tuple(_program_of(graph, name) for graph in subgraphs)
        runnable = action if isinstance(action, CompiledGraph | FlowNode) else adapted(action, "node")
        if isinstance(runnable, CompiledGraph):
            added.action, added.graph = SubgraphNode(runnable._program), runnable._program
        elif isinstance(runnable, FlowNode):
            added.action = runnable
            added.delegates = {label: _program_of(graph, name) for label, graph in runnable.graphs.items()}
        else:
            added.action = functions.read_function(runnable, f"Node {name!r}")
            input_schema = input_schema or self._annotated_schema(runnable)
            destinations = destinations or functions.jumps_of(runnable)
        if any(graph.depth >= MOST_NESTING for graph in added.subgraphs):
            raise too_deep(name)
        # A type without keys, such as `str`, only tells type checkers what the node's Sends carry.
        if input_schema is not None and (self._state.kind == "whole" or names_keys(input_schema)):
            added.view = add_schema(self._channels, input_schema)
        added.destinations = (
            dict(destinations) if isinstance(destinations, Mapping) else dict.fromkeys(destinations or ())
        )
        if error_handler is not None:
            _add_handler(added, error_handler)
        self._nodes[name], self._actions[name] = added, action
        return self

    def set_node_defaults(
        self,
        *,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Callable[..., Any] | None = None,
        timeout: float | timedelta | None = None,
    ) -> Self:
        """Policies for every node that has none of its own, whenever it is added."""
        given = {
            "retry": as_policies(retry_policy),
            "cache": cache_policy,
            "timeout": seconds_of("every node", timeout),
            "handler": error_handler,
        }
        self._defaults |= {name: policy for name, policy in given.items() if policy}
        return self

    def add_sequence(self, nodes: Sequence[Action[Never] | tuple[str, Action[Never]]]) -> Self:
        """Add nodes, with an edge from each to the next."""
        if not nodes:
            raise GraphDefinitionError("add_sequence needs at least one node.")
        named: list[tuple[str, Any]] = [
            node if isinstance(node, tuple) else (_name_of(node), node) for node in nodes
        ]
        for place, (name, action) in enumerate(named):
            self.add_node(name, action)
            if place:
                self.add_edge(named[place - 1][0], name)
        return self

    def add_edge(
        self,
        start_key: str | Sequence[str],
        end_key: str | None = None,
        *,
        condition: Takes[Never] | None = None,
        path_map: PathMap = None,
    ) -> Self:
        """Go to `end_key` after a node, or after all of a list of nodes; or go where `condition` says."""
        if condition is not None and end_key is None and isinstance(start_key, str):
            return self.add_conditional_edges(start_key, condition, path_map)
        if condition is not None or not isinstance(end_key, str) or not start_key:
            raise GraphDefinitionError(
                f"The edge from {start_key!r} needs one node to go to, or one source and a condition=."
            )
        sources = tuple(map(_plain, [start_key] if isinstance(start_key, str) else start_key))
        if END in sources or end_key == START:
            raise GraphDefinitionError("No edge can leave END or lead to START.")
        self._edges.append((sources, _plain(end_key)))
        return self

    def add_conditional_edges(self, source: str, path: Takes[Never], path_map: PathMap = None) -> Self:
        """After `source`, go where `path` says: a name, END, a Send, a list of those, or a key of the map."""
        path = adapted(path, "node")
        function = functions.read_function(path, f"The router after {source!r}")
        schema = self._annotated_schema(path)
        view = add_schema(self._channels, schema) if schema else None
        mapped: dict[Hashable, str] | None = None
        if path_map is not None:
            pairs = (
                path_map.items() if isinstance(path_map, Mapping) else zip(path_map, path_map, strict=True)
            )
            mapped = {key: _plain(name) for key, name in pairs}
        router = Router(function, view, mapped, functions.routes_of(path), functions.is_inline(path))
        self._routers.append((_plain(source), router))
        return self

    def add_entry(self, key: str) -> Self:
        """Begin runs at this node. It is short for `add_edge(START, key)`."""
        return self.add_edge(START, key)

    set_entry_point = add_entry

    def set_finish_point(self, key: str) -> Self:
        """It is short for `add_edge(key, END)`."""
        return self.add_edge(key, END)

    def add_conditional_entry(self, source: str, path: Takes[Never], path_map: PathMap = None) -> Self:
        """Begin runs where `path` says. `source` must be START."""
        if source != START:
            raise GraphDefinitionError(f"A conditional entry begins at START, not {source!r}.")
        return self.add_conditional_edges(START, path, path_map)

    def set_conditional_entry_point(self, path: Takes[Never], path_map: PathMap = None) -> Self:
        """Begin runs where `path` says."""
        return self.add_conditional_edges(START, path, path_map)

    def compile(
        self,
        checkpointer: Saver | bool | None = None,
        *,
        store: "treadle.BaseStore | None" = None,
        cache: InMemoryCache | None = None,
        interrupt_before: Iterable[str] | None = None,
        interrupt_after: Iterable[str] | None = None,
        name: str | None = None,
        renamed: Mapping[str, str] | None = None,
        migrations: Sequence[Callable[[Any], Any]] = (),
        description: str | None = None,
        middleware: Sequence[Wrapper] = (),
        observers: Sequence[Observer] = (),
        debug: bool = False,
    ) -> CompiledGraph[StateT, ContextT, InputT, OutputT]:
        """Check the graph and make it runnable. Later changes to the builder do not reach it.

        `checkpointer` keeps its threads, `store` what they share, and `cache` the results of nodes that
        have a CachePolicy. `renamed` and `migrations` let it go on with threads that older code wrote.
        """
        nodes, joins = wire(
            {name: self._with_defaults(node) for name, node in self._nodes.items()},
            self._edges,
            self._routers,
        )
        views = [self._input, self._output, *(node.view for node in nodes.values())]
        program = Program(
            name=name,
            nodes=nodes,
            joins=joins,
            deferred=frozenset(name for name, node in nodes.items() if node.defer),
            channels=compiled_channels(self._channels, self._actions),
            state=self._state,
            input=self._input,
            output=self._output,
            context_schema=self._context_schema,
            classes=classes_in({id(view.schema): view.schema for view in views}.values()),
            checkpointer=checkpointer,
            store=store,
            cache=cache,
            interrupt_before=check_gates(nodes, "interrupt_before", interrupt_before),
            interrupt_after=check_gates(nodes, "interrupt_after", interrupt_after),
            renamed=check_renamed(nodes, renamed or {}),
            config={},
            builder=self,
            migrations=check_migrations(migrations),
            debug=debug,
            description=description,
            middleware=tuple(middleware),
            observers=tuple(observers),
        )
        return self.compiled_class(program)

    def _with_defaults(self, node: Node) -> Node:
        lacking = {name: policy for name, policy in self._defaults.items() if not getattr(node, name)}
        if node.action is None or not lacking:
            return node
        handler = lacking.pop("handler", None)
        node = replace(node, **lacking)
        if handler is not None:
            _add_handler(node, handler)
        return node

    def _new_name(self, name: str) -> str:
        if name in self._nodes or name == END:
            raise GraphDefinitionError(f"The node name {name!r} is already taken. Choose another.")
        if not name or any(mark in name for mark in "|:@") or name[0] in "#!~":
            raise GraphDefinitionError(
                f"The node name {name!r} is empty, has one of |:@, or starts with one of #!~. Choose another."
            )
        return name

    def _annotated_schema(self, fn: Any) -> Any:
        return None if self._state.kind == "whole" else functions.state_schema_of(fn)


def _add_handler(node: Node, handler: Callable[..., Any]) -> None:
    node.handler = Node(node.name, functions.read_handler(handler, node.name), node.view)
    node.destinations = dict.fromkeys(functions.jumps_of(handler)) | node.destinations


def _program_of(graph: object, node: str) -> Program:
    if not isinstance(graph, CompiledGraph):
        raise GraphDefinitionError(
            f"The subgraphs of node {node!r} must be compiled graphs, not {graph!r:.60}."
        )
    return graph._program


def _plain(name: Any) -> str:
    return str(name.value) if isinstance(name, Enum) else name


def _name_of(action: Any) -> str:
    if isinstance(action, CompiledGraph) and action._program.name is None:
        raise GraphDefinitionError(
            "This subgraph has no name. Use add_node(name, graph) or compile(name=...)."
        )
    name = action.name if isinstance(action, CompiledGraph | FlowNode) and hasattr(action, "name") else None
    return str(name or getattr(action, "__name__", type(action).__name__))
