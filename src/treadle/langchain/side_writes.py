"""What libraries that are built on LangGraph look for in the config of a running node.

They take the runtime from there, and read and write the state from deep inside a node or a tool, where they
cannot return an update. LangGraph's own `get_store` reads it too, so such tools work even if not ported.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from treadle.flows import IO, Flow
from treadle.graph import Command, Runtime, Task, isolated

CONFIG_KEY_RUNTIME = "__pregel_runtime"
"""The key of `configurable` under which a ported node finds its runtime."""
CONFIG_KEY_READ = "__pregel_read"
"""The key of `configurable` under which a ported node finds a function that reads the state."""
CONFIG_KEY_SEND = "__pregel_send"
"""The key of `configurable` under which a ported node finds a function that writes to the state."""
INTERNAL_KEYS = frozenset({CONFIG_KEY_RUNTIME, CONFIG_KEY_READ, CONFIG_KEY_SEND})

_KEPT = "side-writes"


@dataclass(frozen=True)
class _Runtime(Runtime[Any]):
    server_info: Any = None

    def merge(self, inner: Any) -> Any:
        """The runtime of a graph that was not ported, when a node calls one."""
        return inner.override(context=inner.context or self.context, store=inner.store or self.store)


_RUNTIME_FIELDS = [field.name for field in fields(Runtime)]


class SideWrites:
    """The writes that one task makes apart from its result. They are applied just before that."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._writes: list[tuple[str, Any]] = []

    def added_to(self, config: Any) -> Any:
        runtime = self._task.runtime
        offered = {
            CONFIG_KEY_RUNTIME: _Runtime(*[getattr(runtime, name) for name in _RUNTIME_FIELDS]),
            CONFIG_KEY_READ: self.read,
            CONFIG_KEY_SEND: self.send,
        }
        return {**config, "configurable": {**config["configurable"], **offered}}

    def send(self, writes: Iterable[tuple[str, Any]]) -> None:
        self._writes += [(key, isolated(value)) for key, value in writes]

    def read(self, select: str | Iterable[str], fresh: bool = False) -> Any:
        """One key's value, or a dict of several. With `fresh`, this task's writes so far count."""
        values = self._task.preview(Command(update=self._writes)) if fresh else self._task.values
        if isinstance(select, str):
            return isolated(values.get(select))
        return isolated({key: values[key] for key in select if key in values})

    def applied(self, work: Flow[Any]) -> Flow[Any]:
        result, task = (yield from work), self._task
        if task.key:  # A recorded call does not run again after a pause, so its writes are kept with it.
            if self._writes:
                yield IO(task.keep, _KEPT, self._writes)
            return result
        writes = [*_kept_in(task.progress.recorded), *self._writes]
        if not writes or not task.graph_call.graph.keys:
            return result
        return [Command(update=writes), *(result if isinstance(result, list | tuple) else [result])]


def _kept_in(recorded: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [write for key, writes in recorded.items() if key.endswith(f"/{_KEPT}") for write in writes]


def without_internals(config: Any) -> Any:
    """A config that came from `get_config`, less what belongs to the task that it was made for."""
    configurable = (config.get("configurable") or {}) if isinstance(config, Mapping) else {}
    if INTERNAL_KEYS.isdisjoint(configurable):
        return config
    return {**config, "configurable": {k: v for k, v in configurable.items() if k not in INTERNAL_KEYS}}
