"""orjson, loaded at first use: a graph with no saver never needs it, and it brings several modules along."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["OPT_PASSTHROUGH_SUBCLASS", "Fragment", "JSONEncodeError", "dumps", "loads"]

if TYPE_CHECKING:
    from orjson import OPT_PASSTHROUGH_SUBCLASS, Fragment, JSONEncodeError, dumps, loads
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(name)
        globals().update({each: getattr(import_module("orjson"), each) for each in __all__})
        globals().pop("__getattr__", None)  # Python reads a module's names more slowly while it has this.
        return globals()[name]
