"""What a back end must provide to hold a store's items: rows of text under a path and a key.

Checking, encoding, filters, embeddings, views and the async methods are all `BaseStore`'s.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from time import time
from typing import NamedTuple


class StoredItem(NamedTuple):
    """An item as a back end sees it. Times are Unix seconds."""

    path: str
    """The namespace as text, such as "/users/ada/". Only the namespaces below it start with it."""
    key: str
    value: str
    """JSON."""
    created_at: float
    updated_at: float
    ttl: float | None = None
    """The seconds that it lives after it was last written or refreshed, or None for ever."""
    expires_at: float | None = None
    score: float | None = None
    """Set by `select`, and never stored."""
    dims: int | None = None
    vectors: bytes | None = None
    """Its embeddings, of `dims` numbers each."""
    words: str = ""
    """What a query may match, in lower case, with a space between words."""

    @property
    def has_expired(self) -> bool:
        """Whether its `expires_at` has passed."""
        return self.expires_at is not None and self.expires_at <= time()


class StoreBackend(ABC):
    """A home for items. Its methods may block, are called from any thread, and fail with StorageError.

    An item that has expired is absent, for every method.
    """

    @abstractmethod
    def put(self, item: StoredItem) -> None:
        """Add the item, or replace the one with its path and key but keep that one's `created_at`."""

    @abstractmethod
    def get(self, path: str, key: str) -> StoredItem | None:
        """The item, or None if it is missing or has expired."""

    @abstractmethod
    def delete(self, path: str, key: str) -> None:
        """Remove the item, if it is there."""

    @abstractmethod
    def scan(self, prefix: str) -> Iterable[StoredItem]:
        """The items whose path starts with `prefix`, in any order."""

    @abstractmethod
    def refresh(self, items: Sequence[StoredItem]) -> None:
        """Have these items expire their `ttl` from now. Some may have been replaced or deleted meanwhile."""

    def select(
        self,
        prefix: str,
        *,
        words: Sequence[str],
        containing: Sequence[str],
        vectors: bool,
        limit: int | None,
    ) -> list[StoredItem]:
        """The first `limit` items of `scan`, newest first. Override this to use a database's indexes.

        Given `words`, only items with any of them count, the best first, each with a `score` above zero.
        An item whose `value` lacks one of `containing` is left out. Only `vectors` needs the vectors.
        """
        found = [item for item in self.scan(prefix) if all(text in item.value for text in containing)]
        if wanted := set(words):
            scores = (len(wanted.intersection(item.words.split())) / len(wanted) for item in found)
            found = [item._replace(score=score) for item, score in zip(found, scores, strict=True) if score]
        return sorted(found, key=lambda item: (item.score or 0, item.updated_at), reverse=True)[:limit]

    def paths(self, prefix: str) -> Iterable[str]:
        """The paths in use that start with `prefix`."""
        return {item.path for item in self.scan(prefix)}

    def sweep(self) -> int:
        """Free the space of expired items, and count them. A back end that does so by itself gives 0."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Give up connections."""
