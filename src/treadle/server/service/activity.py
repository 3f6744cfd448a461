"""The stream modes that tell what a run is doing, and that the engine does not have itself.

`tools` tells of tool calls, `lifecycle` of subgraphs, and `events` of everything, in the shape of LangChain's
`astream_events`. All are worked out from the engine's events and chunks, after a caller's view has had them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from uuid import NAMESPACE_OID, uuid5

from treadle import ToolEndEvent, ToolStartEvent
from treadle.graph import Chunk, CustomEvent, DoneEvent, Event, Observer, Span, current_task
from treadle.server.service import wire
from treadle.server.service.tables.runs import Run
from treadle.server.service.views import View

MODES = frozenset({"tools", "lifecycle", "events"})

Namespace: TypeAlias = tuple[str, ...]
Send: TypeAlias = Callable[[str, str, Namespace, Any], None]
"""Takes a mode, the name of its event, a namespace and the data."""


@dataclass(slots=True)
class _Task:
    """A node that is running."""

    id: str
    name: str
    namespace: Namespace
    parent_ids: list[str]
    subgraphs: list[Namespace] = field(default_factory=list)
    replies: dict[str, Any] = field(default_factory=dict)
    """The chunks so far of each reply that a model is writing for it."""


class Activity(Observer):
    def __init__(self, run: Run, view: View, send: Send) -> None:
        self._run = run
        self._view = view
        self._send = send
        self._modes = MODES.intersection(run.request.stream_mode)
        self.wants_tokens = "events" in self._modes
        self.stream_modes = ["tasks", "messages"] if self.wants_tokens else ["tasks"]
        self._tasks: dict[str | None, _Task] = {}
        self._callers: dict[Namespace, _Task | None] = {(): None}
        """The task that called each subgraph which is running."""
        self._call_ids: dict[str, str] = {}
        """The ids of tool calls, by the task and the key that name them in a subgraph's namespace."""
        self._event("on_chain_start", run.graph, run.run_id, [], {"input": view.values(run.request.input)})

    def watch(self, span: Span) -> AbstractContextManager[object]:
        if span.kind == "tool" and (task := current_task()):
            self._call_ids[f"{task.id}:{task.key}"] = span.input.id
        return nullcontext()

    def on_chunk(self, chunk: Chunk) -> None:
        view = self._view.at(chunk.namespace)
        data = view.chunk(chunk.mode, chunk.data)
        if chunk.mode == "tasks":
            (self._task_started if "input" in data else self._task_ended)(chunk.namespace, data)
        elif view.is_whole or view.outline.shows_work_of(data[1].get("langgraph_node")):
            self._token(*data)

    def on_event(self, event: Event) -> None:
        if not isinstance(event, ToolStartEvent | ToolEndEvent | CustomEvent | DoneEvent):
            return
        shown, task = self._view.event(event), self._tasks.get(event.task_id)
        parents = [*task.parent_ids, task.id] if task else [self._run.run_id]
        if isinstance(shown, DoneEvent):
            self._event("on_chain_end", self._run.graph, self._run.run_id, [], {"output": shown.values})
        elif isinstance(shown, CustomEvent):
            self._event("on_custom_event", shown.node, parents[-1], parents[:-1], shown.data, shown.node)
        elif isinstance(shown, ToolStartEvent | ToolEndEvent):
            self._tool(shown, task.namespace if task else shown.path[:-1], parents)

    def _task_started(self, namespace: Namespace, data: dict[str, Any]) -> None:
        if namespace not in self._callers:
            self._subgraph_started(namespace)
        caller = self._callers[namespace]
        parents = [*caller.parent_ids, caller.id] if caller else [self._run.run_id]
        task = self._tasks[data["id"]] = _Task(data["id"], data["name"], namespace, parents)
        self._event("on_chain_start", task.name, task.id, parents, {"input": data["input"]}, task.name)

    def _task_ended(self, namespace: Namespace, data: dict[str, Any]) -> None:
        if (task := self._tasks.pop(data["id"], None)) is None:
            return
        for message_id in list(task.replies):
            self._reply_ended(task, message_id)
        status = "failed" if data["error"] else "interrupted" if data["interrupts"] else "completed"
        for inner in task.subgraphs:
            del self._callers[inner]
            self._lifecycle(status, inner, {"error": data["error"]} if data["error"] else {})
        if status == "completed":
            self._event(
                "on_chain_end", task.name, task.id, task.parent_ids, {"output": data["result"]}, task.name
            )
            if not namespace:
                update = {"chunk": {task.name: data["result"]}}
                self._event("on_chain_stream", self._run.graph, self._run.run_id, [], update)

    def _subgraph_started(self, namespace: Namespace) -> None:
        node, task_id, *_ = (*namespace[-1].split(":"), None)
        # The namespace of a subgraph that keeps its state names a node, and no task.
        by_name = (task for task in [*self._tasks.values()] if task.name == node.partition("@")[0])
        caller = self._callers[namespace] = self._tasks.get(task_id) or next(by_name, None)
        if caller:
            caller.subgraphs.append(namespace)
        self._lifecycle("started", namespace, {})

    def _lifecycle(self, status: str, namespace: Namespace, more: dict[str, Any]) -> None:
        if "lifecycle" in self._modes:
            node, _, call = namespace[-1].partition(":")
            call_id = self._call_ids.get(call.partition("#")[0])
            data = {"event": status, "namespace": namespace, "graph_name": node, **more}
            data |= {"tool_call_id": call_id} if call_id else {}
            self._send("lifecycle", "lifecycle", namespace, data)

    def _tool(self, event: ToolStartEvent | ToolEndEvent, namespace: Namespace, parents: list[str]) -> None:
        call, kind = event.call, "on_tool_start"
        data: dict[str, Any] = {"input": call["args"]}
        if isinstance(event, ToolEndEvent):
            kind, data = "on_tool_end", {"output": event.result}
        self._event(kind, call.name, _uuid(parents[-1], call.id), parents, data, event.node)
        if isinstance(event, ToolEndEvent) and event.result.status == "error":
            kind, data = "on_tool_error", {"error": event.result.text}
        if "tools" in self._modes and (self._run.request.stream_subgraphs or not namespace):
            self._send(
                "tools", "tools", namespace, {"event": kind, "toolCallId": call.id, "name": call.name, **data}
            )

    def _token(self, message: Any, metadata: dict[str, Any]) -> None:
        task = self._tasks.get(str(metadata.get("langgraph_checkpoint_ns")).rpartition(":")[2])
        if task is None or not type(message).__name__.endswith("Chunk"):
            return
        if message.id not in task.replies:
            self._model_event("on_chat_model_start", task, message.id, {}, metadata)
        task.replies.setdefault(message.id, []).append(message)
        self._model_event("on_chat_model_stream", task, message.id, {"chunk": message}, metadata)
        if wire.ends_reply(wire.plain(message)):
            self._reply_ended(task, message.id)

    def _reply_ended(self, task: _Task, message_id: str) -> None:
        first, *rest = task.replies.pop(message_id)
        whole = {**wire.plain(sum(rest, first)), "type": "ai"}
        self._model_event("on_chat_model_end", task, message_id, {"output": whole}, {})

    def _model_event(
        self, kind: str, task: _Task, message_id: str, data: Any, labels: dict[str, Any]
    ) -> None:
        parents = [*task.parent_ids, task.id]
        self._event(kind, "ChatModel", _uuid(task.id, message_id), parents, data, task.name, labels)

    def _event(
        self,
        kind: str,
        name: str | None,
        id: str,
        parent_ids: list[str],
        data: Any,
        node: str | None = None,
        labels: dict[str, Any] | None = None,
    ) -> None:
        if "events" in self._modes:
            metadata = {
                "run_id": self._run.run_id,
                **({"langgraph_node": node} if node else {}),
                **(labels or {}),
            }
            event = {"event": kind, "name": name, "run_id": id, "parent_ids": parent_ids, "data": data}
            self._send(
                "events", "events", (), {**event, "tags": metadata.get("tags", []), "metadata": metadata}
            )


def _uuid(task_id: str, name: str | None) -> str:
    return str(uuid5(NAMESPACE_OID, ascii((task_id, name))))
