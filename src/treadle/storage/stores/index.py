"""Which parts of a value are searched, and their embeddings."""

import json
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import dist, hypot, isfinite
from typing import Any, Protocol, TypeAlias, TypedDict

from treadle.adapters import adapted
from treadle.errors import ConfigError, did_you_mean
from treadle.flows import Either, Flow, call
from treadle.storage.codec.trees import Tree, encode
from treadle.storage.stores.filters import fields_of

Fields: TypeAlias = Sequence[str] | bool | None
Vector: TypeAlias = tuple[float, ...]

_STEP = r"\.?(?:\[(-?\d+|\*)\]|\{([^{}]+)\}|([^.\[\]{}]+))"


class Embeddings(Protocol):
    """LangChain's shape. `embed_query`, `aembed_documents` and `aembed_query` are used if it has them."""

    def embed_documents(self, texts: list[str], /) -> Any: ...


class IndexConfig(TypedDict, total=False):
    """What a store searches, and how."""

    fields: Sequence[str] | None
    """The paths to search in each value. By default, all of it."""
    embed: Embeddings | Callable[[list[str]], Any] | None
    """Gives a vector for each text, for semantic search."""
    dims: int | None


def check_options(name: str, options: Mapping[str, Any] | None, known: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"{name}= takes a dict with any of the keys {', '.join(known)}.")
    for key in options or ():
        if key not in known:
            raise ConfigError(f"{name}= has no option {key!r}. {did_you_mean(key, known)}")
    return options or {}


class Index:
    """A store's `index=` option."""

    def __init__(self, config: IndexConfig | None) -> None:
        options = check_options("index", config, ("embed", "dims", "fields"))
        self.is_configured = bool(options)
        self.embedder: Any = adapted(options.get("embed"), "embeddings")
        self._dims: int | None = options.get("dims")
        self._fields = _checked_paths(options.get("fields") or ["$"])
        if not (
            self.embedder is None or callable(self.embedder) or hasattr(self.embedder, "embed_documents")
        ):
            raise ConfigError(
                "index['embed'] must be a function from a list of texts to a list of vectors, "
                f"or an object with embed_documents, not a {type(self.embedder).__name__}."
            )

    def parts(self, value: Any, fields: Fields) -> list[Tree]:
        """The parts of a value to search, encoded."""
        if fields is False:
            return []
        paths = self._fields if fields is None or fields is True else _checked_paths(fields)
        return [encode(part) for path in paths for part in _select(value, path) if part is not None]

    def embed_parts(self, parts: list[Tree]) -> Flow[tuple[int | None, bytes | None]]:
        """The size of the parts' vectors, and the vectors packed end to end."""
        as_json = partial(json.dumps, sort_keys=True, ensure_ascii=False)
        texts = [part if isinstance(part, str) else as_json(part) for part in parts if part != ""]
        if self.embedder is None or not texts:
            return None, None
        vectors = self._unit_vectors((yield self._request("embed_documents", texts)), len(texts))
        return len(vectors[0]), b"".join(struct.pack(f"<{len(vector)}f", *vector) for vector in vectors)

    def embed_query(self, query: str) -> Flow[Vector]:
        if hasattr(self.embedder, "embed_query"):
            return self._unit_vectors([(yield self._request("embed_query", query))], 1)[0]
        return self._unit_vectors((yield self._request("embed_documents", [query])), 1)[0]

    def _request(self, method: str, argument: Any) -> Any:
        function = getattr(self.embedder, method, self.embedder)
        if twin := getattr(self.embedder, f"a{method}", None):
            return Either(partial(function, argument), partial(twin, argument))
        return call(function, argument)

    def _unit_vectors(self, reply: Any, count: int) -> list[Vector]:
        try:
            vectors = [tuple(map(float, vector)) for vector in reply]
        except (TypeError, ValueError):
            vectors = []
        if len(vectors) != count or not all(vector and isfinite(hypot(*vector)) for vector in vectors):
            raise ConfigError(
                "index['embed'] must return one list of finite numbers for each text it is given."
            )
        dims = self._dims or len(vectors[0])
        if wrong := [len(vector) for vector in vectors if len(vector) != dims]:
            raise ConfigError(f"index['embed'] returned {wrong[0]} numbers for a text, but dims is {dims}.")
        lengths = [hypot(*vector) or 1.0 for vector in vectors]
        return [tuple(x / length for x in vector) for vector, length in zip(vectors, lengths, strict=True)]


def similarity(query: Vector, packed: bytes) -> float:
    """The best cosine between the query and any packed vector."""
    # Between unit vectors the cosine follows from the distance, which is computed in C.
    return max(
        1 - dist(query, vector) ** 2 / 2 if any(query) and any(vector) else 0.0
        for vector in struct.iter_unpack(f"<{len(query)}f", packed)
    )


def texts_in(tree: Tree) -> Iterator[str]:
    """The strings and numbers in an encoded value, without its keys and type tags."""
    if isinstance(tree, dict):
        yield from texts_in(tree["v"] if "$" in tree else list(tree.values()))
    elif isinstance(tree, list):
        for item in tree:
            yield from texts_in(item)
    elif tree is not None and not isinstance(tree, bool):
        yield str(tree)


def _checked_paths(paths: Any) -> Sequence[str]:
    if isinstance(paths, list | tuple) and all(
        isinstance(path, str) and path and not re.sub(_STEP, "", path) for path in paths
    ):
        return paths
    raise ConfigError(
        f"The fields to index are a list of paths, such as ['title', 'notes[*].text'], not {paths!r}."
    )


def _select(value: Any, path: str) -> Iterator[Any]:
    step = re.match(_STEP, path)
    if step is None:
        yield value
        return
    position, choices, name = step.groups()
    items = value if isinstance(value, list | tuple) else ()
    if name == "$":
        found = [value]
    elif "*" in (position, name):
        found = [*items, *fields_of(value).values()]
    elif position:
        found = [items[int(position)]] if -len(items) <= int(position) < len(items) else []
    elif choices:
        found = [part for choice in choices.split(",") for part in _select(value, choice.strip())]
    else:
        found = [fields_of(value).get(name)]
    for part in found:
        yield from _select(part, path[step.end() :])
