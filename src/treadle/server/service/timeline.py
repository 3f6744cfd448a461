"""A thread's supersteps as the inspector lists them: what each changed, took and cost."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from treadle.graph import START, StateSnapshot, Step, TaskSnapshot
from treadle.messages import AIMessage
from treadle.models.notes import MODEL
from treadle.models.prices import price_of
from treadle.server.service import wire
from treadle.server.service.views import View


def row(step: Step, namespace: str, view: View) -> dict[str, Any]:
    state, metadata = step.state, step.state.metadata or {}
    noted = [note[2] for note in step.notes if note[0] == MODEL and isinstance(note[2], AIMessage)]
    replies = noted or _new_replies(step)
    stuck = [task for task in state.tasks if task.result is None and (task.error or task.interrupts)]
    return {
        "checkpoint_id": _id(state.config),
        "parent_id": _id(state.parent_config),
        "step": metadata["step"],
        "source": metadata["source"],
        "created_at": state.created_at,
        "next": state.next,
        "duration_ms": _duration(step),
        "model": next((reply.model for reply in reversed(replies) if reply.model), metadata.get("model")),
        "ran": _ran(step, namespace, view),
        "pending": [{**_task(view.task(task, state)), "interrupts": task.interrupts} for task in stuck],
        "usage": _usage(replies),
    }


def _id(config: Mapping[str, Any] | None) -> str | None:
    return config["configurable"]["checkpoint_id"] if config else None


def _task(task: TaskSnapshot) -> dict[str, Any]:
    namespace = task.state["configurable"]["checkpoint_ns"] if isinstance(task.state, dict) else None
    return {"node": task.name, "task_id": task.id, "error": task.error, "checkpoint_ns": namespace}


def _ran(step: Step, namespace: str, view: View) -> list[dict[str, Any]]:
    if (step.state.metadata or {})["source"] == "update":
        before = view.state(step.parent).values if step.parent else {}
        change = _difference(before, view.state(step.state).values)
        node = step.ran[0] if step.ran else START
        return [{"node": node, "task_id": None, "update": change, "error": None, "checkpoint_ns": None}]
    tasks = [view.task(task, step.parent or step.state) for task in step.tasks]
    # A subgraph's input is its parent's whole state, and no change of its own.
    return [
        {**_task(task), "update": None if namespace and task.name == START else task.result} for task in tasks
    ]


def _duration(step: Step) -> float | None:
    """After a pause, a failure or an edit, the time between two checkpoints is mostly a person's."""
    if step.parent is None or step.was_stopped:
        return None
    before, after = step.parent.metadata or {}, step.state.metadata or {}
    if (
        after["source"] != "loop"
        or before["source"] == "update"
        or before.get("run_id") != after.get("run_id")
    ):
        return None
    return round((_moment(step.state) - _moment(step.parent)).total_seconds() * 1000, 1)


def _moment(state: StateSnapshot) -> datetime:
    return datetime.fromisoformat(state.created_at or "")


def _replies_in(value: Any, depth: int = 3) -> Iterator[AIMessage]:
    """The replies in a state, an update or a list of updates."""
    if isinstance(value, AIMessage):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _replies_in(item, depth - 1)


def _new_replies(step: Step) -> list[AIMessage]:
    """For nodes that call a provider by themselves, and so leave no notes."""
    written = [reply for task in step.tasks if task.name != START for reply in _replies_in(task.result)]
    old = (
        {reply.id for reply in _replies_in(step.parent.values)} - {None} if written and step.parent else set()
    )
    return [reply for reply in written if reply.id not in old]


def _usage(replies: list[AIMessage]) -> dict[str, Any] | None:
    counted = [(reply.model, reply.usage) for reply in replies if reply.usage]
    if not counted:
        return None
    prices = [price_of(model, usage) for model, usage in counted]
    return {
        "input_tokens": sum(usage.input_tokens for _, usage in counted),
        "output_tokens": sum(usage.output_tokens for _, usage in counted),
        "cost_usd": None if None in prices else sum(filter(None, prices)),
    }


def _difference(before: Any, after: Any) -> Any:
    """The keys that an edit changed. Of a list, only the new items."""
    if not isinstance(after, dict) or not isinstance(before, dict):
        return after
    changed = {}
    for key, value in after.items():
        old = before.get(key)
        if isinstance(value, list) and isinstance(old, list):
            known = set(map(wire.dumps, old))
            if (added := [item for item in value if wire.dumps(item) not in known]) or len(value) != len(old):
                changed[key] = added
        elif key not in before or wire.dumps(value) != wire.dumps(old):
            changed[key] = value
    return changed
