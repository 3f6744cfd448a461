"""Where each name of LangGraph's and LangChain's is found after the port, and what to do about the others."""

import ast
from functools import cache
from pathlib import Path

ADAPTER = "treadle.langchain"

_HOMES = {
    "langgraph": ADAPTER,
    "langgraph.prebuilt.chat_agent_executor": f"{ADAPTER}.react",
    "langgraph_supervisor": f"{ADAPTER}.supervisor",
    "langgraph_swarm": f"{ADAPTER}.swarm",
    "langchain.agents": f"{ADAPTER}.agents",
    "langchain.agents.middleware": f"{ADAPTER}.middleware",
    "langchain_anthropic.middleware": f"{ADAPTER}.middleware",
    "langchain.chat_models": ADAPTER,
    "langchain.embeddings": ADAPTER,
    "langchain.tools.tool_node": ADAPTER,
    "langchain.messages": "langchain_core.messages",
    "langchain.rate_limiters": "langchain_core.rate_limiters",
    "langchain.tools": "langchain_core.tools",
}
"""The new home of a module and of those under it. The `langchain` package cannot be installed without
LangGraph, so what it only passes on from `langchain_core` is taken from there."""

_MOVED_ALONE = {
    "BaseChatModel": "langchain_core.language_models",
    "Embeddings": "langchain_core.embeddings",
    "RunnableConfig": "langchain_core.runnables",
    "ensure_config": "langchain_core.runnables",
    "AnyMessage": "langchain_core.messages",
    "InjectedToolCallId": "langchain_core.tools",
    "InjectedState": ADAPTER,
    "InjectedStore": ADAPTER,
    "ToolRuntime": ADAPTER,
}

_MODULES = {
    "langgraph": "cache channels checkpoint config constants errors func graph managed prebuilt pregel "
    "runtime store types typing",
    "langgraph.cache": "base memory",
    "langgraph.checkpoint": "base memory postgres sqlite",
    "langgraph.checkpoint.postgres": "aio",
    "langgraph.checkpoint.sqlite": "aio",
    "langgraph.graph": "message state ui",
    "langgraph.prebuilt": "chat_agent_executor interrupt tool_node",
    "langgraph.store": "base memory postgres sqlite",
    "langchain": "agents chat_models embeddings messages rate_limiters tools",
    "langchain.agents": "middleware structured_output",
}

_OWN_SAVER = "Use SqliteSaver or PostgresSaver, or write a saver as docs/extending.md shows."
_UNPORTED_MIDDLEWARE = "Keep the langchain package for it: see docs/langchain.md."
_ADVICE = {
    "langgraph.checkpoint.serde": "Treadle has a format of its own. Drop it, and use register_type for your "
    "own classes.",
    "langgraph.checkpoint": _OWN_SAVER,
    "langgraph.store": "Use SqliteStore or PostgresStore, or write a store as docs/extending.md shows.",
    "langgraph.cache": "Use InMemoryCache.",
    "langgraph.channels": "Give the key a reducer instead, as in Annotated[list, operator.add].",
    "langgraph.pregel": "Build the graph with StateGraph or @entrypoint.",
    "langgraph.prebuilt.ValidationNode": "Use ToolNode, which tells the model of arguments that do not fit.",
    "langgraph": "Treadle has nothing of that name. See docs/from-langgraph.md for what takes its place.",
    "langchain.agents.middleware": _UNPORTED_MIDDLEWARE,
    "langchain_anthropic.middleware": _UNPORTED_MIDDLEWARE,
    "langchain_openai.middleware": _UNPORTED_MIDDLEWARE,
    "langchain": "It needs the langchain package, which installs LangGraph. Keep that package, or import the "
    "name from langchain_core.",
}

BUILT_ON_LANGGRAPH = (
    "copilotkit",
    "deepagents",
    "langgraph_bigtool",
    "langgraph_codeact",
    "langgraph_reflection",
    "langgraph_supervisor",
    "langgraph_swarm",
    "langmem",
    "trustcall",
)
"""Packages that build LangGraph graphs, or call into a running one."""


def is_ported(module: str) -> bool:
    """Whether a ported program should no longer import this module."""
    package, *inner = module.split(".")
    is_middleware = package in ("langchain_anthropic", "langchain_openai") and inner[:1] == ["middleware"]
    return is_middleware or package in ("langgraph", "langchain", *BUILT_ON_LANGGRAPH)


def is_module(dotted: str) -> bool:
    package, _, name = dotted.rpartition(".")
    return name in _MODULES.get(package, "").split() if package else is_ported(name)


def home_of_module(module: str) -> str | None:
    return _nearest(module, _HOMES)


def home_of(module: str, name: str) -> str | None:
    """The module to import a name from instead, or None if there is none."""
    home = home_of_module(module)
    if home is None:
        return None
    if name in _MOVED_ALONE:
        return _MOVED_ALONE[name]
    return home if not home.startswith(ADAPTER) or name in exports(home) else None


def advice(dotted: str) -> str:
    """What to do about a name or a module that has no new home."""
    package = dotted.partition(".")[0]
    return _nearest(dotted, _ADVICE) or (
        f"{package} is built on LangGraph. Copy its source into your project and port that too, or do "
        "without it."
    )


@cache
def exports(module: str) -> frozenset[str]:
    """The `__all__` of one of the adapter's modules, read as text, since LangChain may not be installed."""
    place = Path(__file__).parent.parent.joinpath(*module.split(".")[1:])
    path = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
    for statement in ast.parse(path.read_bytes()).body if path.is_file() else ():
        match statement:
            case ast.Assign(targets=[ast.Name(id="__all__")], value=names):
                return frozenset(ast.literal_eval(names))
    return frozenset()


def _nearest(dotted: str, table: dict[str, str]) -> str | None:
    while dotted and dotted not in table:
        dotted = dotted.rpartition(".")[0]
    return table.get(dotted)
