"""A checkpoint as users see it. Reading takes no lease, and blocks on the saver."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from treadle.engine.interface.config import Config
from treadle.engine.interface.control import ABSENT, START, Interrupt
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE, Values, isolated, shallow
from treadle.engine.run.context import task_id
from treadle.engine.thread.addresses import (
    callers,
    child_namespace,
    locate,
    namespace_of,
    node_path,
    program_at,
    reader_at,
    thread_id_of,
)
from treadle.engine.thread.checkpoint import Checkpoint, Job, writes_of
from treadle.errors import ConfigError
from treadle.storage.log.reader import Log
from treadle.storage.log.saver import Saver


class TaskSnapshot(NamedTuple):
    id: str
    name: str
    path: tuple[Any, ...]
    error: str | None = None
    interrupts: tuple[Interrupt, ...] = ()
    state: "Config | StateSnapshot | None" = None
    """For a subgraph: its config, or with `subgraphs=True` its snapshot."""
    result: Any = None


class StateSnapshot(NamedTuple):
    values: Any
    next: tuple[str, ...]
    config: Config
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: Config | None
    tasks: tuple[TaskSnapshot, ...]
    interrupts: tuple[Interrupt, ...]


def get_state(root: Program, saver: Saver, config: Config, subgraphs: bool) -> StateSnapshot:
    return _state(root, _open(saver, config), config, subgraphs)


def get_history(
    root: Program, saver: Saver, config: Config, before: Config, wanted: Mapping[str, Any]
) -> Iterator[StateSnapshot]:
    log = _open(saver, config)
    start = locate(log, config)
    if start is None:
        return
    namespace = namespace_of(start)
    reader = reader_at(log, root, namespace)
    if config["configurable"].get("checkpoint_id"):
        entries: Iterator[Any] = iter([start])
    else:
        bound = locate(log, before) if before["configurable"].get("checkpoint_id") else None
        entries = log.history(namespace, bound["seq"] if bound else None)
    for entry in entries:
        metadata = {"source": entry["source"], "step": entry["step"]}
        if all(wanted[key] == metadata[key] for key in metadata.keys() & wanted):
            snapshot = _snapshot(root, log, reader.checkpoint(entry), present=False, subgraphs=False)
            if all((snapshot.metadata or {}).get(key) == value for key, value in wanted.items()):
                yield snapshot


def _open(saver: Saver, config: Config) -> Log:
    thread_id = thread_id_of(config)
    thread = saver.get_thread(thread_id)
    return Log(saver, thread_id, thread.salt if thread else "")


def _state(root: Program, log: Log, config: Config, subgraphs: bool) -> StateSnapshot:
    entry = locate(log, config) if log.salt or config["configurable"].get("checkpoint_id") else None
    if entry is None:
        return StateSnapshot({}, (), {"configurable": dict(config["configurable"])}, None, None, None, (), ())
    checkpoint = reader_at(log, root, namespace_of(entry)).checkpoint(entry)
    present = not config["configurable"].get("checkpoint_id")
    return _snapshot(root, log, checkpoint, present=present, subgraphs=subgraphs)


def _snapshot(
    root: Program, log: Log, checkpoint: Checkpoint, *, present: bool, subgraphs: bool
) -> StateSnapshot:
    """The `present` state includes the writes of the jobs that have finished."""
    from datetime import UTC, datetime

    program = program_at(root, checkpoint.namespace)
    order = {name: place for place, name in enumerate(program.nodes if program else ())}
    jobs = sorted(checkpoint.jobs, key=lambda job: order.get(job.node, 0) if job.arg is ABSENT else -1)
    tasks = []
    for job in jobs:
        task = task_snapshot(program, log.thread_id, log.salt, checkpoint, job)
        if subgraphs and isinstance(task.state, dict):
            task = task._replace(state=_state(root, log, task.state, True))
        tasks.append(task)
    values = checkpoint.values
    if program is not None:
        values = program.channels.everything(present_values(program, checkpoint) if present else values)
    else:
        values = isolated(values)
    above = {namespace_of(e): e["seq"] for e in callers(log, log.entry(checkpoint.seq))}
    config, parent_config, metadata = describe(log, checkpoint, dict(reversed(above.items())))
    return StateSnapshot(
        values,
        tuple(job.node for job in jobs if not (job.applied or (present and job.outcome))),
        config,
        metadata,
        datetime.fromtimestamp(checkpoint.at / 1e6, UTC).isoformat(timespec="microseconds"),
        parent_config,
        tuple(tasks),
        tuple(q for job in jobs for q in (job.open_questions if present else _asked(job))),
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
    program: Program | None, thread_id: str, salt: str, checkpoint: Checkpoint, job: Job
) -> TaskSnapshot:
    own_id = task_id(salt, job.origin, job.index)
    node = program.nodes.get(job.node) if program else None
    state: Config | None = None
    subgraph = node.subgraph if node else None
    if subgraph is not None or job.called:
        # Of several calls, the last that has not finished is the one to look into.
        calls = [call for call in job.called if call not in job.recorded] or job.called or [""]
        namespace = child_namespace(checkpoint.namespace, job.planned_as, own_id, calls[-1])
        if program and not job.called and subgraph is not None and subgraph.checkpointer is True:
            namespace = "|".join([*node_path(checkpoint.namespace), program.first_name_of(job.node)])
        state = {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace}}
    result = None
    if job.node == START and job.error is None:
        result = isolated(job.arg.get(WHOLE, job.arg))
    elif job.outcome is not None:
        result = shown_update(program, job)
        result = {} if result is None else result
    error = job.error if job.error is None or isinstance(job.error, str) else repr(job.error)
    return TaskSnapshot(own_id, job.node, job.path, error, _asked(job), state, result)


def _asked(job: Job) -> tuple[Interrupt, ...]:
    return job.open_questions if job.outcome is None else job.interrupts


def present_values(program: Program, checkpoint: Checkpoint) -> Values:
    """The state with the writes of the step's finished jobs. If they clash, the barrier will say so."""
    with suppress(Exception):
        return program.channels.apply(checkpoint.values, writes_of(checkpoint.jobs), trial=True)
    return checkpoint.values


def shown_update(program: Program | None, job: Job) -> Any:
    """A finished job's writes as one dict, or as a list of them if a node wrote a key twice."""
    assert job.outcome is not None
    pairs = [pair for update in job.outcome.updates for pair in shallow(update).items()]
    merged = dict(pairs)
    if len(merged) < len(pairs):
        node = program.nodes.get(job.node) if program else None
        if program is None or node is None or node.subgraph is None:
            return [{key: value} for key, value in pairs]
        for key in merged.keys() & program.channels.reducers:
            with suppress(Exception):  # Not every reducer can add one write to another.
                merged[key] = reduce(program.channels.reducers[key], [v for k, v in pairs if k == key])
    return merged.get(WHOLE, merged or None)


def require_saver(program: Program, method: str) -> Saver:
    if not isinstance(program.checkpointer, Saver):
        raise ConfigError(f"{method} needs a checkpointer. Use compile(checkpointer=InMemorySaver()).")
    return program.checkpointer
