"""What a caller may know of the served graphs and models."""

from collections.abc import Iterator
from typing import Any, Literal

from treadle.graph import GraphInfo
from treadle.graph.json_schemas import json_schema
from treadle.server.service.callers import Caller
from treadle.server.service.catalog import Catalog
from treadle.server.service.errors import InvalidRequestError
from treadle.storage.codec.classes import is_pydantic


class GraphAccess:
    """`session.graphs`: what the caller may know of the served graphs and models.

    A method that takes a graph's name raises NotFoundError if no such graph is served.
    """

    def __init__(self, catalog: Catalog, caller: Caller) -> None:
        self._catalog = catalog
        self._caller = caller

    @property
    def names(self) -> list[str]:
        """The names under which the graphs are served."""
        return list(self._catalog.graphs)

    @property
    def models(self) -> list[str]:
        """The names that a run may choose in `configurable.model`."""
        return list(self._catalog.models)

    @property
    def default_model(self) -> str | None:
        """The model of a run that chooses none, if the server was given one."""
        return self._catalog.default_model

    @property
    def loaded_at(self) -> float:
        """When the server loaded its graphs, in Unix seconds."""
        return self._catalog.loaded_at

    def check(self, name: str) -> None:
        """Raise NotFoundError unless a graph is served under this name."""
        self._catalog.graph(name)

    def description(self, name: str) -> str | None:
        """The `description` that it was compiled with."""
        return self._info(name).description

    def keys(self, name: str, part: Literal["input", "output"]) -> list[str]:
        """The keys of its input or its output. A state that is one bare value has none."""
        return list(getattr(self._info(name), f"{part}_keys"))

    def has_reducer(self, name: str, key: str) -> bool:
        """Whether a write to this key goes through a reducer, and does not replace the value."""
        return key in self._info(name).reducers

    def message_keys(self, name: str) -> frozenset[str]:
        """The keys of its state that hold messages."""
        return self._catalog.outline(name).message_keys

    def validates(self, name: str) -> bool:
        """Whether it checks and converts its input, as a pydantic model does."""
        return is_pydantic(self._info(name).input_schema)

    def chats(self, name: str) -> bool:
        """Whether the graph's input has `messages`."""
        return "messages" in self._info(name).input_keys

    def check_chats(self, name: str) -> None:
        """Raise InvalidRequestError unless the graph's input has `messages`."""
        if not self.chats(name):
            raise InvalidRequestError(
                f"Graph {name!r} takes no `messages`, so it cannot chat. Start a run with its own input."
            )

    def schema(self, name: str, part: str) -> dict[str, Any] | None:
        """The JSON Schema of its "input", "output", "state" or "context".

        End users get the output's for the state.
        """
        return self._schema(self._info(name), part)

    def subgraphs(self, name: str, *, recurse: bool = False) -> dict[str, dict[str, Any]]:
        """The schemas of the graphs that its nodes are or call, by their paths of nodes, joined by `|`."""
        return {
            path: {part: self._schema(info, part) for part in ("input", "output", "state", "context")}
            for path, info in _subgraphs(self._info(name), recurse)
        }

    def _schema(self, info: GraphInfo, part: str) -> dict[str, Any] | None:
        if part == "state" and not self._caller.may("read"):
            part = "output"
        return json_schema(getattr(info, f"{part}_schema"))

    def drawing(self, name: str, xray: bool | int = False) -> dict[str, Any]:
        """Its nodes and edges. `xray` opens subgraphs: all of them, or so many levels."""
        return self._catalog.graph(name).get_graph(xray=xray).to_json()

    def _info(self, name: str) -> GraphInfo:
        return self._catalog.info(name)


def _subgraphs(graph: GraphInfo, recurse: bool) -> Iterator[tuple[str, GraphInfo]]:
    for name, node in graph.nodes.items():
        for place, inner in enumerate(node.subgraphs):
            path = name if len(node.subgraphs) == 1 else f"{name}@{inner.name or place}"
            yield path, inner
            if recurse:
                yield from ((f"{path}|{below}", info) for below, info in _subgraphs(inner, recurse))
