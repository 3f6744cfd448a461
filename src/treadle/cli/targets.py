"""From a TARGET on the command line to a graph."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.cli.factories import RemadeGraph, as_graph, needs_opening
from treadle.cli.project import FILE_NAME, find_project
from treadle.errors import ConfigError, did_you_mean
from treadle.graph import CompiledGraph, Config, StateGraph, merge_configs
from treadle.signatures import signature
from treadle.storage.stores import open_store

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
    if project := find_project():
        project.enter()
    named = project_targets()
    name, found = _find(named.get(target, target), model)
    name = target if target in named else name
    if isinstance(found, CompiledGraph | StateGraph) or not callable(found):
        if tools:
            raise _takes_no_tools(target)
        return name, as_graph(found, target)
    return name, _made_by(found, target, tools)


def load_targets(targets: Sequence[str] | None, db: str) -> dict[str, CompiledGraph]:
    """The graphs to serve: by default the project's. Those with no store get the one that it describes."""
    project, graphs = find_project(), {}
    if not (targets := targets or list(project_targets())):
        raise ConfigError(f"Name a TARGET, or run this in a folder whose {FILE_NAME} has graphs. {_FORMS}")
    for warning in project.warnings if project else ():
        print(f"warning: {warning}", file=sys.stderr)
    for name, graph in map(load_target, targets):
        if name in graphs:
            raise ConfigError(f"Two targets are called {name!r}. Give one attribute another name.")
        graphs[name] = graph
    if options := store_options():
        store = open_store(db, **options)
        return {name: graph.with_storage(store=graph.store or store) for name, graph in graphs.items()}
    return graphs


def project_targets() -> dict[str, str]:
    """The graphs that this folder's `langgraph.json` names."""
    return project.targets if (project := find_project()) else {}


def store_options() -> dict[str, Any]:
    """The `index` and `ttl` that this folder's `langgraph.json` gives the store."""
    project = find_project()
    options = project.store.model_dump(exclude_none=True) if project and project.store else {}
    if isinstance(embed := options.get("index", {}).get("embed"), str):
        options["index"]["embed"] = _embedder(embed)
    return options


def _embedder(name: str) -> object:
    """`file.py:attribute`, `package.module:attribute` or `provider:model`."""
    if "." in name.partition(":")[0]:
        return _find(name, None)[1]
    from treadle.langchain import init_embeddings

    return init_embeddings(name)


def _find(target: str, model: str | None) -> tuple[str, object]:
    place, colon, attribute = target.rpartition(":")
    if not colon and target.endswith(".py"):
        raise ConfigError(f"Say which graph in {target} to use: {target}:attribute.")
    if not colon:
        names = ready_made().NAMES
        if target not in names:
            hint = did_you_mean(target, [*project_targets(), *names])
            raise ConfigError(f"There is no agent called {target!r}. {hint} {_FORMS}")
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
    if name := _name_in_project(path):
        return import_module(name)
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


def _name_in_project(path: Path) -> str | None:
    """The name under which the project's own code imports a file, so that it is loaded once."""
    project = find_project()
    for root in project.roots if project else ():
        parts = path.with_suffix("").relative_to(root).parts if path.is_relative_to(root) else ()
        name = ".".join(parts).removesuffix(".__init__")
        if parts and all(map(str.isidentifier, parts)) and not (root / "__init__.py").exists():
            with suppress(ValueError):  # A loaded module of that name has no spec, as `__main__` may not.
                top = find_spec(parts[0])
                places = [top.origin, *(top.submodule_search_locations or ())] if top else []
                if any(place and path.is_relative_to(Path(place).resolve()) for place in places):
                    return name
    return None


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _made_by(factory: Callable[..., object], target: str, tools: Sequence[Any]) -> CompiledGraph:
    takes = signature(factory)
    wanted = takes.parameters.get("tools")
    if tools and wanted is None:
        raise _takes_no_tools(target)
    arguments = {"tools": list(tools)} if wanted and (tools or wanted.default is wanted.empty) else {}
    for_config = [name for name, each in takes.parameters.items() if _is_for_config(each)][:1]
    try:
        takes.bind(**arguments, **dict.fromkeys(for_config))
    except TypeError as error:
        raise ConfigError(f"{target} is a function that Treadle cannot call for a graph: {error}.") from None

    def make(config: Config) -> object:
        return factory(**arguments, **dict.fromkeys(for_config, config))

    first = make(merge_configs())
    if for_config or needs_opening(first):
        return RemadeGraph.beginning_with(first, make, target)
    return as_graph(first, target)


def _is_for_config(parameter: Parameter) -> bool:
    is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    return "RunnableConfig" in str(parameter.annotation) or (parameter.name == "config" and is_required)


def _takes_no_tools(target: str) -> ConfigError:
    return ConfigError(
        f"{target} cannot be given more tools. Name a function that takes `tools` and returns the graph."
    )
