"""What one caller may see of one thread.

State leaves the server in many shapes: snapshots, a task's input and result, the chunks of each stream mode,
and events. Each shape is taken apart here and nowhere else. For a caller without the grant `read`, only the
keys of the output schema stay, and the text of an exception gives way to an id to look up in the log.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle import ToolEndEvent, UsageEvent
from treadle.graph import (
    INTERRUPT,
    CustomEvent,
    DoneEvent,
    Event,
    InterruptEvent,
    NodeEndEvent,
    NodeStartEvent,
    StateSnapshot,
    TaskSnapshot,
)
from treadle.server.service import wire
from treadle.server.service.callers import Caller
from treadle.server.service.caught_errors import without_caught_errors
from treadle.server.service.errors import LACKS_CONTEXT
from treadle.server.service.outline import Outline

_MEANT_FOR_USERS = ("AnswerError", "BudgetExceededError", "GraphRecursionError")
_TELL_NOTHING_OF_STATE = (NodeStartEvent, InterruptEvent, CustomEvent, UsageEvent)


def shown_error(error: Mapping[str, str], run_id: str) -> dict[str, str]:
    """A run's error as an end user gets it. The log names the run, so the run's id is the error's."""
    if error["error"] in _MEANT_FOR_USERS or error["message"].startswith(LACKS_CONTEXT):
        return dict(error)
    return {"error": "RunError", "message": _failed("run", run_id)}


def _failed(what: str, error_id: str | None) -> str:
    return f"The {what} failed. The server's log says why" + (
        f", under the error id {error_id}." if error_id else "."
    )


@dataclass(frozen=True, slots=True)
class View:
    caller: Caller
    outline: Outline
    error_id: Callable[[StateSnapshot | None], str | None] = lambda state: None
    """Gives the id of the run that failed at a state, or of the run that is being streamed."""

    @property
    def is_whole(self) -> bool:
        return self.caller.may("read")

    def at(self, path: tuple[str, ...] | list[str]) -> "View":
        """The view of a subgraph."""
        return replace(self, outline=self.outline.at(path)) if path else self

    def values(self, values: Any) -> Any:
        """A state, or a node's input or update."""
        readable = self.outline.readable
        if self.is_whole or values is None:
            return values
        if readable is None:
            return without_caught_errors(values)
        if isinstance(values, list):  # A node that wrote a key twice has a list of updates.
            return [*map(self.values, values)]
        fields = wire.fields_of(values)
        if fields is None:
            return None
        return {
            key: without_caught_errors(fields[key]) for key in fields if key in readable or key == INTERRUPT
        }

    def error(self, error: Any, state: StateSnapshot | None = None) -> Any:
        return error if self.is_whole or error is None else _failed("step", self.error_id(state))

    def config(self, config: Any) -> Any:
        return config and {**config, "configurable": self.labels(config["configurable"])}

    def labels(self, labels: Any) -> Any:
        """Metadata or `configurable`, with the thread's id in place of its key."""
        key = labels.get("thread_id") if labels else None
        return {**labels, "thread_id": self.caller.id_of(key)} if isinstance(key, str) else labels

    def state(self, state: StateSnapshot) -> StateSnapshot:
        namespace = state.config["configurable"].get("checkpoint_ns")
        here = self.at(namespace.split("|") if namespace else ())
        return state._replace(
            values=here.values(state.values),
            config=self.config(state.config),
            parent_config=self.config(state.parent_config),
            metadata=self.labels(state.metadata),
            tasks=tuple(self.task(task, state) for task in state.tasks),
        )

    def task(self, task: TaskSnapshot, state: StateSnapshot) -> TaskSnapshot:
        """One of a state's tasks."""
        namespace = state.config["configurable"].get("checkpoint_ns")
        result = self.at(namespace.split("|") if namespace else ()).values(task.result)
        inner = self.state(task.state) if isinstance(task.state, StateSnapshot) else self.config(task.state)
        calls = tuple(map(self.config, task.calls))
        return task._replace(error=self.error(task.error, state), result=result, state=inner, calls=calls)

    def chunk(self, mode: str, data: Any) -> Any:
        """The data of a stream's chunk. That of an unknown mode is not shown."""
        match mode:
            case "custom":
                return data
            case "values":
                return self.values(data)
            case "updates":
                marks = (INTERRUPT, "__metadata__")
                return {
                    node: update if node in marks else self.values(update) for node, update in data.items()
                }
            case "messages":
                return data[0] if self.is_whole else without_caught_errors(data[0]), self.labels(data[1])
            case "tasks" | "checkpoints":
                return self._record(data)
            case "debug":
                return {**data, "payload": self._record(data["payload"])}
        return data if self.is_whole else None

    def _record(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """A task or a checkpoint, as streams describe them."""
        filters: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("values", "input", "result"), self.values),
            **dict.fromkeys(("config", "parent_config", "state"), self.config),
            "error": self.error,
            "metadata": self.labels,
            "tasks": lambda tasks: [*map(self._record, tasks)],
        }
        return {name: filters[name](value) if name in filters else value for name, value in record.items()}

    def event(self, event: Event) -> Event | None:
        """None if the caller may not hear of it."""
        if self.is_whole or isinstance(event, _TELL_NOTHING_OF_STATE):
            return event
        here = self.at(event.path[:-1])
        if isinstance(event, NodeEndEvent):
            return replace(event, update=here.values(event.update), error=self.error(event.error))
        if isinstance(event, DoneEvent):
            return replace(event, values=here.values(event.values))
        if not here.outline.shows_work_of(event.node):
            return None
        if isinstance(event, ToolEndEvent):
            return replace(event, result=without_caught_errors(event.result))
        return event
