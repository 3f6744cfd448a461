"""A thread's supersteps as the inspector lists them: what each changed, took and cost."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice, pairwise, takewhile
from typing import Any

from treadle.engine.interface.control import START
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import Values
from treadle.engine.thread.addresses import locate, namespace_of, program_at, reader_at
from treadle.engine.thread.checkpoint import Checkpoint, Job
from treadle.engine.thread.snapshots import task_snapshot
from treadle.messages import AIMessage
from treadle.models.notes import MODEL
from treadle.models.prices import price_of
from treadle.server.service import wire
from treadle.storage.codec.trees import Decoder
from treadle.storage.log.reader import Entry, Log


class Timeline:
    """It blocks on the saver."""

    def __init__(self, log: Log, root: Program, namespace: str) -> None:
        self._log = log
        self._namespace = namespace
        self._program = program_at(root, namespace)
        reader = reader_at(log, root, namespace)
        # A checkpoint is mostly read as a parent just before it is read for itself.
        self._checkpoint = lru_cache(maxsize=4)(lambda seq: reader.checkpoint(log.entry(seq)))

    def page(self, limit: int, before: str | None) -> list[dict[str, Any]]:
        bound = locate(self._log, {"configurable": {"checkpoint_id": before}}) if before else None
        entries = self._log.history(self._namespace, bound["seq"] if bound else None)
        spans = islice(pairwise(chain((entry["seq"] for entry in entries), [0])), limit)
        return [self._step(self._checkpoint(seq), self._model_calls(since, seq)) for seq, since in spans]

    def _model_calls(self, since: int, until: int) -> list[AIMessage]:
        """The replies noted between two checkpoints, in this graph or below it, oldest first."""
        log, decoder = self._log, Decoder(lenient=True)
        entries = [*takewhile(lambda entry: entry["seq"] > since, log.scan(None, until))]
        noted = (log.data(entry)["notes"] for entry in reversed(entries) if self._has_own_notes(entry))
        calls = (note[2] for notes in noted for note in decoder.decode(notes) if note[0] == MODEL)
        return [reply for reply in calls if isinstance(reply, AIMessage)]

    def _has_own_notes(self, entry: Entry) -> bool:
        if "notes" not in entry.get("data", ()):
            return False
        planner = self._log.get(int(entry["scope"][1:]))
        inside = planner is not None and f"{namespace_of(planner)}|".startswith(f"{self._namespace}|")
        return inside or not self._namespace

    def _step(self, checkpoint: Checkpoint, replies: list[AIMessage]) -> dict[str, Any]:
        log = self._log
        parent = (
            self._checkpoint(checkpoint.parent) if checkpoint.parent and log.get(checkpoint.parent) else None
        )
        ran: list[dict[str, Any]] = []
        duration = None
        if parent is not None and checkpoint.source == "loop":
            ran = [self._ran(parent, job) for job in parent.jobs if not job.applied]
            replies = replies or _new_replies(parent)
            if self._went_straight_on(parent, checkpoint):
                duration = round((checkpoint.at - parent.at) / 1000, 1)
        elif checkpoint.source == "update":
            change = _difference(parent.values if parent else {}, checkpoint.values)
            node = checkpoint.ran[0] if checkpoint.ran else START
            ran = [{"node": node, "task_id": None, "update": change, "error": None, "checkpoint_ns": None}]
        stuck = [job for job in checkpoint.jobs if job.outcome is None and (job.error or job.interrupts)]
        return {
            "checkpoint_id": log.checkpoint_id(checkpoint.seq),
            "parent_id": log.checkpoint_id(checkpoint.parent) if checkpoint.parent else None,
            "step": checkpoint.step,
            "source": checkpoint.source,
            "created_at": wire.timestamp(checkpoint.at / 1e6),
            "next": [job.node for job in checkpoint.jobs if not job.applied],
            "duration_ms": duration,
            "model": next((r.model for r in reversed(replies) if r.model), checkpoint.metadata.get("model")),
            "ran": ran,
            "pending": [
                {**self._task(checkpoint, job)[0], "interrupts": job.open_questions} for job in stuck
            ],
            "usage": _usage(replies),
        }

    def _task(self, checkpoint: Checkpoint, job: Job) -> tuple[dict[str, Any], Any]:
        task = task_snapshot(self._program, self._log.thread_id, self._log.salt, checkpoint, job)
        namespace = task.state["configurable"]["checkpoint_ns"] if isinstance(task.state, dict) else None
        return {
            "node": task.name,
            "task_id": task.id,
            "error": task.error,
            "checkpoint_ns": namespace,
        }, task.result

    def _ran(self, parent: Checkpoint, job: Job) -> dict[str, Any]:
        task, update = self._task(parent, job)
        is_whole_state = job.node == START and self._namespace  # A subgraph's input.
        return {**task, "update": None if is_whole_state else update}

    def _went_straight_on(self, parent: Checkpoint, checkpoint: Checkpoint) -> bool:
        """After a pause or a failure, the time between two checkpoints is mostly a person's."""
        progress = self._log.task_entries(parent.seq)
        return (
            parent.source != "update"
            and parent.metadata.get("run_id") == checkpoint.metadata.get("run_id")
            and not any(entry.get("data", {}).keys() & {"paused", "error"} for entry in progress)
        )


def _replies_in(values: Values) -> Iterator[AIMessage]:
    for value in values.values():
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, AIMessage):
                yield item


def _new_replies(parent: Checkpoint) -> list[AIMessage]:
    """For nodes that call a provider by themselves, and so leave no notes."""
    updates = [u for job in parent.jobs if job.outcome and job.node != START for u in job.outcome.updates]
    written = [reply for update in updates for reply in _replies_in(update)]
    old = {reply.id for reply in _replies_in(parent.values)} - {None} if written else set()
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


def _difference(before: Values, after: Values) -> Values:
    """The keys that an edit changed. Of a list, only the new items."""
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
