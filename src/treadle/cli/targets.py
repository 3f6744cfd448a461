"""From a TARGET on the command line to a graph."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import ConfigError, did_you_mean
from treadle.graph import CompiledGraph, StateGraph
from treadle.signatures import signature

_FORMS = "A TARGET is a ready-made agent's name, module:attribute or file.py:attribute."


def ready_made() -> Any:
    """The package of ready-made agents. It is built on Treadle, so Treadle knows it only by name."""
    return import_module("treadle_agents")


def load_target(
    target: str, tools: Sequence[Any] = (), model: str | None = None
) -> tuple[str, CompiledGraph]:
    """The name and the graph of a TARGET: a graph, a builder, or a function that returns either.

    `tools` go to a function that has a parameter of that name, and `model` to a ready-made agent.
    """
    name, found = _find(target, model)
    if not isinstance(found, CompiledGraph | StateGraph) and callable(found):
        found = _call(target, found, tools)
    elif tools:
        raise _takes_no_tools(target)
    if isinstance(found, StateGraph):
        found = found.compile()
    if not isinstance(found, CompiledGraph):
        kind = f"{type(found).__module__}.{type(found).__name__}".removeprefix("builtins.")
        raise ConfigError(f"{target} gives a {kind}, not a Treadle graph or StateGraph.")
    return name, found


def load_targets(targets: Sequence[str]) -> dict[str, CompiledGraph]:
    graphs = {}
    for name, graph in map(load_target, targets):
        if name in graphs:
            raise ConfigError(f"Two targets are called {name!r}. Give one attribute another name.")
        graphs[name] = graph
    return graphs


def _find(target: str, model: str | None) -> tuple[str, object]:
    place, colon, attribute = target.rpartition(":")
    if not colon and target.endswith(".py"):
        raise ConfigError(f"Say which graph in {target} to use: {target}:attribute.")
    if not colon:
        names = ready_made().NAMES
        if target not in names:
            raise ConfigError(f"There is no agent called {target!r}. {did_you_mean(target, names)} {_FORMS}")
        return target, partial(getattr(ready_made(), f"create_{target}"), model)
    if not place or not attribute:
        raise ConfigError(f"{target!r} is incomplete. {_FORMS}")
    module = _import_file(Path(place).expanduser()) if place.endswith(".py") else _import_module(place)
    if not hasattr(module, attribute):
        graphs = [key for key, value in vars(module).items() if isinstance(value, CompiledGraph | StateGraph)]
        hint = did_you_mean(attribute, graphs) if graphs else "It defines no graph."
        raise ConfigError(f"{place} has no {attribute!r}. {hint}")
    return attribute, getattr(module, attribute)


def _import_module(name: str) -> ModuleType:
    _search_first(Path.cwd())
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"There is no module {name!r} here or installed. {_FORMS}") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    path = path.resolve()
    _search_first(path.parent)
    # Stored classes are known by their module, so a file keeps the name that `import` would give it.
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        error.add_note(f"While loading {path}.")
        raise
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _call(target: str, factory: Callable[..., object], tools: Sequence[Any]) -> object:
    takes = signature(factory)
    wanted = takes.parameters.get("tools")
    if tools and wanted is None:
        raise _takes_no_tools(target)
    arguments = {"tools": list(tools)} if wanted and (tools or wanted.default is wanted.empty) else {}
    try:
        takes.bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"{target} is a function that Treadle cannot call for a graph: {error}.") from None
    return factory(**arguments)


def _takes_no_tools(target: str) -> ConfigError:
    return ConfigError(
        f"{target} cannot be given more tools. Name a function that takes `tools` and returns the graph."
    )
