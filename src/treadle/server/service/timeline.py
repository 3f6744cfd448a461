"""A thread's supersteps as the inspector lists them: what each changed, took and cost."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from treadle.graph import START, StateSnapshot, Step, TaskSnapshot, ThreadReader
from treadle.messages import AIMessage
from treadle.server.service import wire
from treadle.server.service.branches import EDITS, Branches, usage_of
from treadle.server.service.conversation import as_message, items_in
from treadle.server.service.views import View


def rows(
    reader: ThreadReader, view: View, branches: Branches, checkpoint_ids: Sequence[str]
) -> list[dict[str, Any]]:
    """The checkpoints are one branch's, newest first. Only the first can have tasks that are unfinished."""
    steps = enumerate(reader.steps(checkpoint_ids))
    return [_row(step, view, branches, is_last=not place) for place, step in steps]


def _row(step: Step, view: View, branches: Branches, is_last: bool) -> dict[str, Any]:
    state, metadata = step.state, step.state.metadata or {}
    noted, written = branches.noted_replies(task.id for task in step.tasks), _new_replies(step)
    models = (reply.model for reply in reversed(noted or written) if reply.model)
    ran = _ran(step, view)
    source = "update" if metadata["source"] == "fork" and ran else metadata["source"]
    is_steered = branches.by_id[_id(state.config) or ""].is_steered
    unfinished = [task for task in state.tasks if is_last and (task.result is None or task.error)]
    return {
        "checkpoint_id": _id(state.config),
        "parent_id": _id(state.parent_config),
        "step": metadata["step"],
        "source": "steer" if is_steered and metadata["source"] == "update" else source,
        "run_id": metadata.get("run_id"),
        "created_at": state.created_at,
        "next": state.next,
        "duration_ms": _duration(step),
        "model": next(models, metadata.get("model")),
        "ran": ran,
        "follows": list(dict.fromkeys(step.ran)),
        "pending": [
            {
                **_task(view.task(task, state)),
                "interrupts": task.interrupts,
                "usage": usage_of(branches.noted_replies([task.id]), ()),
            }
            for task in unfinished
        ],
        "usage": usage_of(noted, written),
    }


def _id(config: Mapping[str, Any] | None) -> str | None:
    return config["configurable"]["checkpoint_id"] if config else None


def _task(task: TaskSnapshot) -> dict[str, Any]:
    calls = [call["configurable"]["checkpoint_ns"] for call in task.calls]
    return {"node": task.name, "task_id": task.id, "error": task.error, "calls": calls}


def _ran(step: Step, view: View) -> list[dict[str, Any]]:
    source = (step.state.metadata or {})["source"]
    if source in EDITS:
        before = view.state(step.parent).values if step.parent else {}
        after = view.state(step.state).values
        if source == "fork" and wire.dumps(before) == wire.dumps(after):
            return []
        node = step.ran[0] if step.ran else START
        change = _difference(before, after)
        return [{"node": node, "task_id": None, "update": change, "error": None, "calls": []}]
    tasks = [view.task(task, step.parent or step.state) for task in step.tasks]
    # A subgraph's input is its parent's whole state, and no change of its own.
    is_inner = step.state.config["configurable"].get("checkpoint_ns")
    return [
        {**_task(task), "update": None if is_inner and task.name == START else task.result} for task in tasks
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
    kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
    if isinstance(kind, str) and kind == "ai":
        if isinstance(reply := as_message(value), AIMessage):
            yield reply
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _replies_in(item, depth - 1)


def _new_replies(step: Step) -> list[AIMessage]:
    """For nodes that call a provider by themselves, and so leave no notes."""
    written = [reply for task in step.tasks if task.name != START for reply in _replies_in(task.result)]
    # A node may write a reply again, to change it or as part of a whole conversation.
    old = {_id_of(item) for item in items_in(step.parent.values)} - {None} if written and step.parent else ()
    return [reply for reply in written if reply.id not in old]


def _id_of(item: Any) -> Any:
    found = item.get("id") if isinstance(item, dict) else getattr(item, "id", None)
    return found if isinstance(found, str) else None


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
