"""Where other libraries' objects come in: a model, a tool or a node that Treadle did not make.

The core names no such library. An adapter registers itself for the package that defines the objects' classes.
With an entry point of that name in the group `treadle.adapters`, it is imported when one is first met.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["node", "model", "tool", "embeddings"]
"""What an object is wanted as."""
Adapter: TypeAlias = Callable[[Any, Kind], Any]
"""A function that gives what Treadle should use in place of another library's object."""

_NEVER_FOREIGN = {"builtins", "abc", "functools", "typing", "treadle"}
_adapters: dict[str, Adapter] = {}


def register_adapter(package: str, adapter: Adapter) -> None:
    """`adapter(value, kind)` gives what Treadle should use for an object of this package, or the object."""
    _adapters[package] = adapter


def adapted(value: Any, kind: Kind) -> Any:
    """What an adapter makes of a value that is wanted as this kind, or else the value itself."""
    for cls in type(value).__mro__:
        package = str(cls.__module__).partition(".")[0]
        if package in _NEVER_FOREIGN:
            continue
        if package not in _adapters and package in _entry_points():
            _entry_points()[package].load()
        if package in _adapters:
            return _adapters[package](value, kind)
    return value


@cache
def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group="treadle.adapters")}
