"""The service's records in the shapes that LangGraph's clients expect."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.graph import StateSnapshot, TaskSnapshot
from treadle.server.service import Cron, Run, Thread
from treadle.server.service.wire import timestamp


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
        "interrupts": snapshot.interrupts,
    }


def _task(task: TaskSnapshot) -> dict[str, Any]:
    inner = task.state
    if isinstance(inner, StateSnapshot):
        return {**task._asdict(), "checkpoint": checkpoint(inner.config), "state": state(inner)}
    return {**task._asdict(), "checkpoint": checkpoint(inner), "state": None}


def thread(given: Thread) -> dict[str, Any]:
    present = given.state
    questions = {
        task.id: waiting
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
        "assistant_id": given.graph,
        "created_at": timestamp(given.created_at),
        "updated_at": timestamp(given.updated_at),
        "status": given.status,
        "metadata": given.request.metadata,
        "multitask_strategy": given.request.multitask_strategy,
        "cancel_reason": given.cancel_reason,
        "error": given.ending.get("error"),
        "kwargs": {"stream_mode": given.request.stream_mode},
    }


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
