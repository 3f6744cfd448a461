"""What a store holds, and how namespaces and keys are checked and written down."""

import builtins
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

from treadle.errors import ConfigError

Namespace: TypeAlias = tuple[str, ...]

MAX_ADDRESS_BYTES = 2000
"""For a namespace and key together, which must fit in one entry of a PostgreSQL index."""


@dataclass(frozen=True, slots=True)
class Item:
    """A value in a store, with its address and its times."""

    namespace: Namespace
    key: str
    value: Any
    created_at: datetime
    updated_at: datetime

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))

    def dict(self) -> builtins.dict[str, Any]:
        """The fields as a dict, with the times as ISO text."""
        return {
            "namespace": list(self.namespace),
            "key": self.key,
            "value": self.value,
            "created_at": self.created_at.isoformat(),
            "updated_at": self.updated_at.isoformat(),
        }


@dataclass(frozen=True, slots=True)
class SearchItem(Item):
    """An item that a search found."""

    score: float | None = None
    """How well the item fits the query; higher is better. None without a query."""

    __hash__ = Item.__hash__

    def dict(self) -> builtins.dict[str, Any]:
        return {**Item.dict(self), "score": self.score}


def checked(namespace: Sequence[str]) -> Namespace:
    if not isinstance(namespace, tuple | list):
        raise ConfigError(f"A namespace is a tuple of strings, such as ('users', 'ada'), not {namespace!r}.")
    for label in namespace:
        if not (isinstance(label, str) and label):
            raise ConfigError(f"Each label of a namespace must be a non-empty string: {namespace!r}.")
        check_text(label, "namespace label")
    return tuple(namespace)


def check_text(text: str, what: str) -> None:
    if not text.isprintable() and re.search("[\0\ud800-\udfff]", text):
        raise ConfigError(f"A {what} cannot hold NUL or a lone surrogate: {text[:80]!r}.")


def to_path(namespace: Namespace) -> str:
    """A namespace as text. Each label ends in a slash, so that its descendants, and only they, extend it."""
    return "".join(label.replace("%", "%25").replace("/", "%2F") + "/" for label in ("", *namespace))


def from_path(path: str) -> Namespace:
    return tuple(label.replace("%2F", "/").replace("%25", "%") for label in path.split("/")[1:-1])


def starts_with(namespace: Namespace, pattern: Namespace) -> bool:
    """Whether the namespace begins with the pattern, in which "*" stands for any one label."""
    pairs = zip(pattern, namespace, strict=False)
    return len(namespace) >= len(pattern) and all(wanted in ("*", label) for wanted, label in pairs)
