"""The branches of a thread's tree of checkpoints, and what the model calls on one of them used."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from treadle.graph import CheckpointInfo, ThreadTree
from treadle.messages import AIMessage, BaseMessage
from treadle.models.notes import MODEL
from treadle.models.prices import price_of

EDITS = ("update", "fork")


class Branches:
    def __init__(self, tree: ThreadTree) -> None:
        self._notes = tree.notes
        self.by_id = tree.checkpoints
        self._listed = [each for each in tree.checkpoints.values() if not each.is_replaced]
        self._children = defaultdict[str | None, list[CheckpointInfo]](list)
        for each in self._listed:
            self._children[each.parent_id].append(each)
        self.tips = [each.id for each in self._listed if not each.namespace and self._ends_a_branch(each)]
        """The last checkpoint of each branch, oldest first. The thread goes on from the last."""

    def _ends_a_branch(self, checkpoint: CheckpointInfo) -> bool:
        return all(map(self._forks, self._children[checkpoint.id])) and not self._is_forked_edit(checkpoint)

    def _forks(self, checkpoint: CheckpointInfo) -> bool:
        """Whether it leaves the branch that it was made from as it is."""
        return checkpoint.source == "fork" or self._is_forked_edit(checkpoint)

    def _is_forked_edit(self, checkpoint: CheckpointInfo) -> bool:
        """An edit that only forks follow belongs to them."""
        sources = {child.source for child in self._children[checkpoint.id]}
        return checkpoint.source == "update" and not checkpoint.is_steered and sources == {"fork"}

    def lineage(self, checkpoint_id: str | None) -> Iterator[CheckpointInfo]:
        """A checkpoint and those that led to it, newest first."""
        while checkpoint := self.by_id.get(checkpoint_id or ""):
            yield checkpoint
            checkpoint_id = checkpoint.parent_id

    def tip_after(self, checkpoint_id: str) -> str | None:
        """That of the newest branch which has this checkpoint."""
        having = (tip for tip in reversed(self.tips) if checkpoint_id in (c.id for c in self.lineage(tip)))
        return next(having, None)

    def of_call(self, namespace: str, task_id: str) -> Iterator[CheckpointInfo]:
        """The checkpoints of a task's call of a subgraph, newest first. With no task, of the last call.

        A subgraph that keeps its state has the calls of all turns in one namespace. And an edit is stored
        with the call that it was made in, even if it has begun a branch elsewhere.
        """
        made = [each for each in self._listed if each.namespace == namespace]
        made = [each for each in made if each.caller_id == (task_id or made[-1].caller_id)]
        if made and not self._is_under_way(made[-1].caller_id):
            made = [each for each in made if each.source not in EDITS] or made[:1]
        for checkpoint in self.lineage(made[-1].id if made else None):
            yield checkpoint
            parent = self.by_id.get(checkpoint.parent_id or "")
            if checkpoint.source == "input" and (parent is None or parent.caller_id != checkpoint.caller_id):
                return

    def _is_under_way(self, task_id: str | None) -> bool:
        planner = next((each for each in reversed(self._listed) if task_id in each.task_ids), None)
        if planner is None or self._children[planner.id]:
            return False
        return self._is_under_way(planner.caller_id) if planner.namespace else planner.id == self.tips[-1]

    def has_a_row(self, checkpoint: CheckpointInfo) -> bool:
        """An input shows in the step after it, and the fork of an edit shows as that edit."""
        parent = self.by_id.get(checkpoint.parent_id or "")
        is_of_an_edit = checkpoint.source == "fork" and parent is not None and self._is_forked_edit(parent)
        return checkpoint.source != "input" and not is_of_an_edit

    def noted_replies(self, task_ids: Iterable[str]) -> list[AIMessage]:
        notes = (note for task_id in dict.fromkeys(task_ids) for note in self._notes.get(task_id, ()))
        return [note[2] for note in notes if note[0] == MODEL and isinstance(note[2], AIMessage)]

    def tasks_on(self, tip: str) -> Iterator[str]:
        """The ids of a branch's tasks, without those that ran for another after the two had parted."""
        after: CheckpointInfo | None = None
        for checkpoint in self.lineage(tip):
            ran_elsewhere = any(child.source == "loop" for child in self._children[checkpoint.id])
            if after is None or after.source == "loop" or not (ran_elsewhere or self._forks(after)):
                yield from checkpoint.task_ids
            after = checkpoint


def usage_of(noted: list[AIMessage], stored: Iterable[BaseMessage]) -> dict[str, Any] | None:
    """Each reply counts once. A subagent's is only noted, and one from a node's own client only stored."""
    counted = [(reply.model, reply.usage) for reply in (*noted, *_unnoted(noted, stored)) if reply.usage]
    if not counted:
        return None
    prices = [(price_of(*each), times) for each, times in Counter(counted).items()]
    is_priced = all(price is not None for price, _ in prices)
    return {
        "input_tokens": sum(usage.input_tokens for _, usage in counted),
        "output_tokens": sum(usage.output_tokens for _, usage in counted),
        "cost_usd": sum((price or 0) * times for price, times in prices) if is_priced else None,
    }


def _unnoted(noted: list[AIMessage], stored: Iterable[BaseMessage]) -> Iterator[AIMessage]:
    """A node may store a reply under another id, and then its text and usage tell which it is."""
    replies = [message for message in stored if isinstance(message, AIMessage) and message.usage]
    common = {reply.id for reply in noted if reply.id} & {reply.id for reply in replies}
    unmatched = Counter((reply.text, reply.usage) for reply in noted if reply.id not in common)
    for reply in replies:
        if reply.id not in common:
            unmatched[reply.text, reply.usage] -= 1
            if unmatched[reply.text, reply.usage] < 0:
                yield reply
