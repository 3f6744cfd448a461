"""Finding the task that the calling code belongs to.

A context variable holds it, but a thread that a node starts does not inherit that. So the node's config
carries the task too, inside its `checkpoint_ns`: a string survives every way of copying a config.
A forked process inherits both, and must see neither, or it would act as a second runner of the thread.
"""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import treadle
from treadle.engine.interface.config import Config, TaskAddress
from treadle.engine.interface.task import Runtime, StreamWriter, Task
from treadle.errors import ConfigError
from treadle.flows import Flow

T = TypeVar("T")

running_task: ContextVar[Task | None] = ContextVar("treadle_task", default=None)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: running_task.set(None))


def current_task(config: Mapping[str, Any] | None = None) -> Task | None:
    """The task that is running here, or else the one that a node's config carries."""
    task = running_task.get()
    if task is None and isinstance(config, (dict, Mapping)):
        address = (config.get("configurable") or {}).get("checkpoint_ns")
        if isinstance(address, TaskAddress) and address.process == os.getpid():
            task = address.task
    return task


def require_task(what: str) -> Task:
    """The running task, or an error that says that `what` needs one."""
    task = running_task.get()
    if task is None:
        raise ConfigError(f"{what} works only while a graph runs. Call it from a node or a tool.")
    return task


def as_task(task: Task | None, work: Flow[T]) -> Flow[T]:
    """Do some work with this as the running task, as in `as_task(current_task(config), work)`."""
    token = running_task.set(task)
    try:
        return (yield from work)
    finally:
        try:  # noqa: SIM105
            running_task.reset(token)
        except ValueError:  # An abandoned run is collected in another context.
            pass


def get_config() -> Config:
    """The config of the node that is running."""
    return require_task("get_config()").user_config()


def get_store() -> "treadle.BaseStore | Any":
    """The store that the running graph was compiled with, or None."""
    return require_task("get_store()").runtime.store


def get_stream_writer() -> StreamWriter:
    """A function that sends a value to the `custom` stream. Outside a graph it does nothing."""
    task = running_task.get()
    return task.runtime.stream_writer if task else lambda data: None


def get_runtime(context_schema: type[T] | None = None) -> Runtime[T]:
    """The Runtime of the node that is running. The argument only informs type checkers."""
    return require_task("get_runtime()").runtime
