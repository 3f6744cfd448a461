"""Treadle: LLM agents on a small, durable graph engine.

The public names are those in the `__all__` of the packages below. Each package loads at first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

_PACKAGES = (
    "errors",
    "graph",
    "messages",
    "storage.savers",
    "storage.stores",
    "models",
    "files",
    "tools",
    "middleware",
    "agents",
    "tracing",
    "mcp",
    "long_tasks",
)
# `from treadle import flows` asks for an attribute first, and must not load every package to look for it.
_SUBPACKAGES = {
    "adapters",
    "evals",
    "langchain",
    "port",
    "cli",
    "flows",
    "server",
    "testing",
} | {package.partition(".")[0] for package in _PACKAGES}

if TYPE_CHECKING:
    from treadle.agents import *  # noqa: F403
    from treadle.errors import *  # noqa: F403
    from treadle.files import *  # noqa: F403
    from treadle.graph import *  # noqa: F403
    from treadle.long_tasks import *  # noqa: F403
    from treadle.mcp import *  # noqa: F403
    from treadle.messages import *  # noqa: F403
    from treadle.middleware import *  # noqa: F403
    from treadle.models import *  # noqa: F403
    from treadle.storage.savers import *  # noqa: F403
    from treadle.storage.stores import *  # noqa: F403
    from treadle.tools import *  # noqa: F403
    from treadle.tracing import *  # noqa: F403
else:

    def __getattr__(name):
        packages = (_import_module(f"treadle.{package}") for package in _PACKAGES)
        if name == "__all__":
            return [public for package in packages for public in package.__all__]
        if not name.startswith("_") and name not in _SUBPACKAGES:
            for package in packages:
                if name in package.__all__:
                    globals()[name] = getattr(package, name)
                    return globals()[name]
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
