"""All that is known of one thread at one of its checkpoints, read at once so that its parts agree."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from treadle.graph import START, StateSnapshot, ThreadReader
from treadle.messages import BaseMessage
from treadle.server.service import timeline
from treadle.server.service.branches import Branches, usage_of
from treadle.server.service.conversation import Level, conversation_of, levels_of, messages_in
from treadle.server.service.errors import NotFoundError
from treadle.server.service.views import View


@dataclass(frozen=True, slots=True)
class Inspection:
    tips: list[str]
    """The last checkpoint of each branch. The thread goes on from the last of them."""
    tip: str | None
    """That of the branch which was asked for."""
    is_present: bool
    levels: list[Level]
    """The state that was asked for. If it is the present one, those of unfinished subgraphs follow."""
    messages: list[BaseMessage]
    rows: list[dict[str, Any]]
    """The branch's last steps, newest first."""
    steps: int
    """How many the branch has in all."""
    usage: dict[str, Any] | None
    """That of the whole branch."""

    @property
    def state(self) -> StateSnapshot:
        return self.levels[0].state

    @property
    def ran_in_this_turn(self) -> set[str]:
        step = (self.state.metadata or {}).get("step", 0)
        tasks = (task for row in self.rows if row["step"] <= step for task in row["ran"])
        return {task["node"] for task in takewhile(lambda task: task["node"] != START, tasks)}


def inspect(reader: ThreadReader, view: View, checkpoint_id: str, tip: str, limit: int) -> Inspection:
    """With no checkpoint it is the present. A `tip` that is not one any more gives way to the newest."""
    state = view.state(reader.state({"checkpoint_id": checkpoint_id}))
    shown_id, branches = state.config["configurable"].get("checkpoint_id"), Branches(reader.tree())
    if state.config["configurable"].get("checkpoint_ns"):
        raise NotFoundError(f"Checkpoint {checkpoint_id!r:.60} is a subgraph's, and not the thread's own.")
    if checkpoint_id and [checkpoint_id] == branches.tips[-1:]:
        return inspect(reader, view, "", "", limit)
    if checkpoint_id:
        is_on_it = tip in branches.tips and checkpoint_id in (each.id for each in branches.lineage(tip))
        tip = tip if is_on_it else branches.tip_after(checkpoint_id) or checkpoint_id
        levels, messages = [Level((), state)], messages_in(state.values)
        stored = messages_in(view.state(reader.state({"checkpoint_id": tip})).values)
    else:
        tip, levels = shown_id or "", list(levels_of(reader, view, Level((), state)))
        messages = stored = list(conversation_of(reader, view, levels))
    listed = [each.id for each in branches.lineage(tip) if branches.has_a_row(each)]
    return Inspection(
        tips=branches.tips,
        tip=tip or None,
        is_present=not checkpoint_id,
        levels=levels,
        messages=messages,
        rows=timeline.rows(reader, view, branches, listed[:limit]),
        steps=len(listed),
        usage=usage_of(branches.noted_replies(branches.tasks_on(tip)), stored),
    )
