"""Running one scenario on Treadle and on the `langgraph` package, and comparing what it returns."""

import re
from dataclasses import fields, is_dataclass
from difflib import unified_diff
from importlib import import_module
from pprint import pformat

import treadle

_MODULES = (
    "graph",
    "types",
    "func",
    "errors",
    "managed",
    "channels",
    "runtime",
    "config",
    "checkpoint.memory",
)
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}")


class LangGraph:
    """LangGraph's public names in one place, as `treadle` has them."""

    def __getattr__(self, name):
        modules = (import_module(f"langgraph.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))


def plain(value):
    """The value without what must differ: ids, times and the classes of the two packages."""
    if isinstance(value, str):
        return _ID.sub("<id>", value)
    if isinstance(value, BaseException):
        return type(value).__name__, plain(value.args)
    if is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__, {
            field.name: plain(getattr(value, field.name)) for field in fields(value)
        }
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items() if key != "timestamp"}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return value


def on_both(scenario):
    """What `scenario(lib)` gives, once it is known to be the same for both."""
    ours, theirs = plain(scenario(treadle)), plain(scenario(LangGraph()))
    if ours != theirs:
        lines = (pformat(each, width=160).splitlines() for each in (theirs, ours))
        raise AssertionError("\n".join(unified_diff(*lines, "langgraph", "treadle", lineterm="")))
    return ours
