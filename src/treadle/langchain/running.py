"""What ported code asks of the run that it is in. Outside one it expects a RuntimeError, and catches that."""

from typing import Any, TypeVar
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from treadle import graph
from treadle.errors import ConfigError
from treadle.graph import Interrupt, Pause, Runtime, Task, current_task
from treadle.langchain.callbacks import config_for
from treadle.langchain.side_writes import CONFIG_KEY_RUNTIME

T = TypeVar("T")


class NoRunError(ConfigError, RuntimeError):
    """Something that works only while a graph runs was called outside one."""


def _task(what: str) -> Task:
    if (task := current_task(var_child_runnable_config.get())) is None:
        raise NoRunError(f"{what} works only while a graph runs. Call it from a node or a tool.")
    return task


def _runtime(what: str) -> Runtime[Any]:
    """A library may put one in the config, for work that it does after the run."""
    given = (var_child_runnable_config.get() or {}).get("configurable", {}).get(CONFIG_KEY_RUNTIME)
    return given if given is not None and current_task() is None else _task(what).runtime


def get_config() -> RunnableConfig:
    """The config of the node, tool or chain that is running."""
    around = var_child_runnable_config.get()
    return around if around is not None and current_task() is None else config_for(_task("get_config()"))


def get_store() -> Any:
    """The store that the running graph was compiled with, or None."""
    return _runtime("get_store()").store


def get_runtime(context_schema: type[T] | None = None) -> Runtime[T]:
    """The Runtime of the node that is running. The argument only informs type checkers."""
    return _runtime("get_runtime()")


def interrupt(value: Any = None, response_schema: Any = None, *, key: str | None = None) -> Any:
    """Treadle's `interrupt`. With no checkpointer the run ends with a question that stays open."""
    if not _task("interrupt()").can_pause:
        raise Pause([Interrupt(value, uuid4().hex)])
    return graph.interrupt(value, response_schema, key=key)
