"""Every error that Treadle raises on its own account."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Self

__all__ = [
    "AnswerError",
    "ApprovalOutdatedError",
    "BudgetExceededError",
    "ConfigError",
    "GraphDefinitionError",
    "GraphRecursionError",
    "InvalidUpdateError",
    "MissingExtraError",
    "ModelError",
    "NodeTimeoutError",
    "RunDrainedError",
    "StorageError",
    "ThreadBusyError",
    "ThreadVersionError",
    "TreadleError",
]


class TreadleError(Exception):
    """The base of all Treadle's errors."""

    missing_node: str | None = None
    """The name of a node, if the trouble is that the graph lacks it. Other code may have it."""

    def for_lack_of(self, node: object) -> Self:
        """Note the missing node that caused this error, so that a server can pass the run to newer code."""
        self.missing_node = node if isinstance(node, str) else None
        return self


class GraphDefinitionError(TreadleError, ValueError):
    """The graph, as built, cannot do what was asked of it."""


class ConfigError(TreadleError, ValueError):
    """A call's config or arguments are wrong or incomplete."""


class InvalidUpdateError(TreadleError, ValueError):
    """An input, a write or a route does not fit the graph."""


class AnswerError(InvalidUpdateError):
    """An answer was refused: nothing waits for it, or it does not fit the question."""


class ApprovalOutdatedError(TreadleError):
    """A tool raises it, before it acts, if what its `preview` showed is no longer true. It then asks anew."""


class GraphRecursionError(TreadleError, RecursionError):
    """A run took more steps than its `recursion_limit`."""


class NodeTimeoutError(TreadleError, TimeoutError):
    """A node ran for longer than its `timeout`."""


class RunDrainedError(TreadleError):
    """A run stopped between steps because `RunControl.drain` asked it to. Input `None` continues it."""


class ThreadBusyError(TreadleError):
    """Another run holds the thread."""


class StorageError(TreadleError):
    """A value could not be stored, or a database could not be read or written."""


class ThreadVersionError(StorageError):
    """A thread has had more migrations than this graph knows."""


class ModelError(TreadleError):
    """A model call failed."""


class BudgetExceededError(TreadleError):
    """A run reached a limit of its `Budget`."""


class MissingExtraError(TreadleError, ImportError):
    """A feature needs an optional dependency that is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say in one line which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs Treadle's '{extra}' extra ({error.name} is not installed). "
            f"In Treadle's folder, run: pip install '.[{extra}]'"
        ) from None


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists the known ones."""
    from difflib import get_close_matches

    names = list(known)
    if nearest := get_close_matches(str(word), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(map(repr, names[:20]))}." if names else "There are none."
