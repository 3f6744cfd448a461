"""A checkpoint as users see it."""

from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from treadle.engine.interface.config import Config
from treadle.engine.interface.control import ABSENT, START, Interrupt
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE, isolated, shallow
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED, FAILED, PAUSED, Job
from treadle.engine.thread.places import LASTING, callers, child_namespace
from treadle.storage.log.entries import node_path, task_id
from treadle.storage.log.reader import Log


class TaskSnapshot(NamedTuple):
    """A node that a checkpoint plans to run, with its result, error or questions so far."""

    id: str
    name: str
    path: tuple[Any, ...]
    error: str | None = None
    interrupts: tuple[Interrupt, ...] = ()
    state: "Config | StateSnapshot | None" = None
    """For a subgraph: its config, or with `subgraphs=True` its snapshot. Of several, the one that waits."""
    result: Any = None
    calls: tuple[Config, ...] = ()
    """The config of every subgraph that it has called, in order."""


class StateSnapshot(NamedTuple):
    """A thread at one checkpoint: its state as `values`, and the nodes that run `next`."""

    values: Any
    next: tuple[str, ...]
    config: Config
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: Config | None
    tasks: tuple[TaskSnapshot, ...]
    interrupts: tuple[Interrupt, ...]


def snapshot(log: Log, program: Program | None, checkpoint: Checkpoint, *, present: bool) -> StateSnapshot:
    """The `present` state includes the writes of the jobs that have finished."""
    from datetime import UTC, datetime

    order = {name: place for place, name in enumerate(program.nodes if program else ())}
    jobs = sorted(checkpoint.jobs, key=lambda job: order.get(job.node, 0) if job.arg is ABSENT else -1)
    if program is None:
        values = isolated(checkpoint.values)
    else:
        values = program.channels.everything(
            checkpoint.present_values(program) if present else checkpoint.values
        )
    above = {entry.namespace: entry.seq for entry in reversed(callers(log, log.checkpoint(checkpoint.seq)))}
    config, parent_config, metadata = describe(log, checkpoint, above)
    return StateSnapshot(
        values,
        tuple(job.node for job in jobs if not (job.status is APPLIED or (present and job.outcome))),
        config,
        metadata,
        datetime.fromtimestamp(checkpoint.at / 1e6, UTC).isoformat(timespec="microseconds"),
        parent_config,
        tuple(task_snapshot(log, program, checkpoint, job) for job in jobs),
        isolated(tuple(q for job in jobs for q in (job.open_questions if present else _asked(job)))),
    )


def describe(
    log: Log, checkpoint: Checkpoint, above: dict[str, int]
) -> tuple[Config, Config | None, dict[str, Any]]:
    """A checkpoint's config, its parent's, and its metadata, given the checkpoints of the graphs above it."""
    parents = {namespace: log.checkpoint_id(seq) for namespace, seq in above.items()}

    def config(seq: int) -> Config:
        own = {"checkpoint_ns": checkpoint.namespace, "checkpoint_id": log.checkpoint_id(seq)}
        mapped = (
            {"checkpoint_map": {**parents, checkpoint.namespace: own["checkpoint_id"]}} if parents else {}
        )
        return {"configurable": {"thread_id": log.thread_id, **own, **mapped}}

    metadata = {
        **checkpoint.metadata,
        "source": checkpoint.source,
        "step": checkpoint.step,
        "parents": parents,
    }
    return config(checkpoint.seq), config(checkpoint.parent) if checkpoint.parent else None, metadata


def task_snapshot(
    log: Log, program: Program | None, checkpoint: Checkpoint, job: Job, *, reads: bool = True
) -> TaskSnapshot:
    """Unless it `reads`, it does not block on the saver."""
    own_id = task_id(log.salt, job.id)

    def address(call: str) -> Config:
        namespace = child_namespace(checkpoint.namespace, job.planned_as, own_id, call)
        return {"configurable": {"thread_id": log.thread_id, "checkpoint_ns": namespace}}

    calls = _calls_of(log if reads else None, program, checkpoint, job)
    # Of several calls, the last that has not finished is the one to look into.
    waiting = [call for call in calls if call not in job.recorded] or calls
    result = None
    if job.node == START and job.error is None:
        result = isolated(job.arg.get(WHOLE, job.arg))
    elif job.outcome is not None:
        result = shown_update(program, job)
        result = {} if result is None and not (program and WHOLE in program.channels.keys) else result
    error = job.error if job.error is None or isinstance(job.error, str) else repr(job.error)
    state = address(waiting[-1]) if calls else None
    return TaskSnapshot(
        own_id, job.node, job.path, error, _asked(job), state, result, (*map(address, calls),)
    )


def _calls_of(log: Log | None, program: Program | None, checkpoint: Checkpoint, job: Job) -> list[str]:
    first_name = program.first_name_of(job.node) if program else job.planned_as
    lasting = LASTING + "|".join([*node_path(checkpoint.namespace), first_name])
    if program and job.node in program.nodes and (graph := program.nodes[job.node].graph):
        return [lasting if graph.checkpointer is True else ""]
    if log is None or job.called or job.status not in (PAUSED, FAILED):
        return list(dict.fromkeys(job.called))
    # No record tells of a graph that is a node, nor in format 1 of a node's first call. Look for them.
    for call in ("", lasting):
        entry = log.latest(
            child_namespace(checkpoint.namespace, job.planned_as, task_id(log.salt, job.id), call)
        )
        if entry is not None and entry.caller and entry.caller[:2] == job.id:
            return [call]
    return []


def _asked(job: Job) -> tuple[Interrupt, ...]:
    return job.open_questions if job.outcome is None else job.questions


def shown_update(program: Program | None, job: Job) -> Any:
    """A finished job's writes as one dict, or as a list of them if a node wrote a key twice."""
    assert job.outcome is not None
    updates = [job.outcome.shown] if job.outcome.shown else job.outcome.updates
    pairs = [pair for update in updates for pair in shallow(update).items()]
    merged = dict(pairs)
    if len(merged) < len(pairs):
        node = program.nodes.get(job.node) if program else None
        if program is None or node is None or node.graph is None:
            return [{key: value} for key, value in pairs]
        for key in merged.keys() & program.channels.reducers:
            with suppress(Exception):  # Not every reducer can add one write to another.
                merged[key] = reduce(program.channels.reducers[key], [v for k, v in pairs if k == key])
    return merged.get(WHOLE, merged or None)
