"""The service's records in the shapes that LangGraph's clients expect."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from treadle.graph import StateSnapshot, TaskSnapshot
from treadle.messages import BaseMessage
from treadle.server.protocols.langgraph import approvals
from treadle.server.service import Assistant, Cron, Run, Thread
from treadle.server.service.wire import fields_of, plain, timestamp


def checkpoint(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if config is None:
        return None
    return {"checkpoint_ns": "", "checkpoint_id": None, **config["configurable"]}


def state(snapshot: StateSnapshot) -> dict[str, Any]:
    return {
        "values": snapshot.values,
        "next": snapshot.next,
        "checkpoint": checkpoint(snapshot.config),
        "metadata": snapshot.metadata or {},
        "created_at": snapshot.created_at,
        "parent_checkpoint": checkpoint(snapshot.parent_config),
        "tasks": [_task(task) for task in snapshot.tasks],
        "interrupts": approvals.listed(snapshot.interrupts),
    }


def _task(task: TaskSnapshot) -> dict[str, Any]:
    inner, fields = task.state, {**task._asdict(), "interrupts": approvals.gathered(task.interrupts)}
    if isinstance(inner, StateSnapshot):
        return {**fields, "checkpoint": checkpoint(inner.config), "state": state(inner)}
    return {**fields, "checkpoint": checkpoint(inner), "state": None}


def thread(given: Thread) -> dict[str, Any]:
    present = given.state
    questions = {
        task.id: approvals.listed(waiting)
        for task in (present.tasks if present else ())
        if present and (waiting := [asked for asked in task.interrupts if asked in present.interrupts])
    }
    return {
        "thread_id": given.thread_id,
        "created_at": timestamp(given.created_at),
        "updated_at": timestamp(given.updated_at),
        "metadata": given.metadata,
        "status": given.status,
        "config": {},
        "values": present.values if present else None,
        "interrupts": questions,
    }


def run(given: Run) -> dict[str, Any]:
    return {
        "run_id": given.run_id,
        "thread_id": given.thread_id,
        "assistant_id": given.request.metadata.get("assistant_id", given.graph),
        "created_at": timestamp(given.created_at),
        "updated_at": timestamp(given.updated_at),
        "status": given.status,
        "metadata": given.request.metadata,
        "multitask_strategy": given.request.multitask_strategy,
        "cancel_reason": given.cancel_reason,
        "error": given.ending.get("error"),
        "kwargs": {"stream_mode": given.request.stream_mode},
    }


def assistant(given: Assistant) -> dict[str, Any]:
    return {
        "assistant_id": given.assistant_id,
        "version": given.version,
        "created_at": timestamp(given.created_at),
        "updated_at": timestamp(given.updated_at),
        **given.saved.model_dump(exclude={"config"}),
        "config": given.saved.config.model_dump(exclude_unset=True),
    }


def thread_path(thread_id: str) -> str:
    """Clients put their base URL before it, so it leaves out the prefix of a mount."""
    return f"/threads/{quote(thread_id, safe='')}"


def cron(given: Cron) -> dict[str, Any]:
    request = given.request
    return {
        "cron_id": given.cron_id,
        "assistant_id": request.assistant_id,
        "thread_id": given.thread_id,
        "user_id": given.owner or None,
        "created_at": timestamp(given.created_at),
        "updated_at": timestamp(given.updated_at),
        "next_run_date": given.next_time and timestamp(given.next_time.timestamp()),
        "end_time": request.end_time and request.end_time.isoformat(timespec="microseconds"),
        "payload": request.to_run().model_dump(mode="json", exclude_unset=True),
        **request.model_dump(include={"schedule", "timezone", "enabled", "metadata", "on_run_completed"}),
    }


def selected(data: dict[str, Any], names: Iterable[str] | None) -> dict[str, Any]:
    """The fields that a client asked for, or all. `values.key` names one key of the state."""
    if not names:
        return data
    chosen = {name: data[name] for name in names if name in data}
    keys = [name.removeprefix("values.") for name in names if name.startswith("values.")]
    if keys and isinstance(values := data.get("values"), dict):
        chosen.setdefault("values", {key: values[key] for key in keys if key in values})
    return chosen


def extracted(data: Any, path: str) -> Any:
    """What a path such as `values.messages[-1].content` leads to, or None."""
    for key, index in re.findall(r"([^.\[\]]+)|\[(-?\d{1,9})\]", path):
        if key:
            data = (fields_of(plain(data) if isinstance(data, BaseMessage) else data) or {}).get(key)
        elif isinstance(data, list | tuple) and -len(data) <= int(index) < len(data):
            data = data[int(index)]
        else:
            return None
    return data
