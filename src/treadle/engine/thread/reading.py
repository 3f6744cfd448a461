"""Reading a thread's state, history and steps. It takes no lease, and blocks on the saver."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from treadle.engine.interface.config import Config
from treadle.engine.program.nodes import Program
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.places import locate
from treadle.engine.thread.snapshots import StateSnapshot, TaskSnapshot, snapshot, task_snapshot
from treadle.storage.log.reader import DamagedThreadError, Log, steadily
from treadle.storage.saver import Saver

T = TypeVar("T")


class Step(NamedTuple):
    """A checkpoint, with the work that led to it."""

    state: StateSnapshot
    parent: StateSnapshot | None
    ran: tuple[str, ...]
    """The nodes that ran, or that an edit counted as."""
    tasks: tuple[TaskSnapshot, ...]
    """The parent's tasks that made this step. An input, an edit or a fork has none."""
    was_stopped: bool
    """A task paused or failed on the way, so the time since the parent is not all the graph's."""


def state_at(root: Program | None, config: Config, subgraphs: bool, log: Log) -> StateSnapshot:
    is_named = bool(config["configurable"].get("checkpoint_id"))
    entry = locate(log, config) if log.salt or is_named else None
    if entry is None:
        return StateSnapshot({}, (), {"configurable": dict(config["configurable"])}, None, None, None, (), ())
    loader = Loader.at(log, root, entry)
    state = snapshot(log, loader.program, loader.load(entry), present=not is_named)
    if loader.program is None and not is_named and (present := log.present(entry, log.progress(entry))):
        state = state._replace(values=loader.decode_update(present))
    if not subgraphs:
        return state
    opened = (
        task._replace(state=state_at(root, task.state, True, log)) if isinstance(task.state, dict) else task
        for task in state.tasks
    )
    return state._replace(tasks=tuple(opened))


def history_at(
    root: Program | None, config: Config, wanted: Mapping[str, Any], log: Log, before: int | None
) -> Iterator[tuple[int, StateSnapshot]]:
    start = locate(log, config)
    if start is None:
        return
    loader = Loader.at(log, root, start)
    for entry in (
        [start] if config["configurable"].get("checkpoint_id") else log.history(start.namespace, before)
    ):
        known = {"source": entry.source, "step": entry.body["step"]}
        if all(wanted[key] == known[key] for key in known.keys() & wanted):
            state = snapshot(log, loader.program, loader.load(entry), present=False)
            if all((state.metadata or {}).get(key) == value for key, value in wanted.items()):
                yield entry.seq, state


def steps_in(
    root: Program | None, checkpoint_ids: Sequence[str] | None, log: Log, before: int | None
) -> Iterator[tuple[int, Step]]:
    loaders: dict[str, Loader] = {}

    @lru_cache(maxsize=4)  # A checkpoint is mostly read as a parent just before it is read for itself.
    def read(seq: int) -> tuple[Checkpoint, StateSnapshot, Program | None]:
        entry = log.checkpoint(seq)
        if entry.namespace not in loaders:
            loaders[entry.namespace] = Loader.at(log, root, entry)
        loader = loaders[entry.namespace]
        checkpoint = loader.load(entry)
        return checkpoint, snapshot(log, loader.program, checkpoint, present=False), loader.program

    entries = log.history("") if checkpoint_ids is None else filter(None, map(log.find, checkpoint_ids))
    for seq in (entry.seq for entry in entries if before is None or entry.seq < before):
        checkpoint, state, program = read(seq)
        parent, earlier, _ = read(checkpoint.parent) if log.get(checkpoint.parent) else (None, None, None)
        tasks, stopped = list[TaskSnapshot](), False
        if parent and checkpoint.source == "loop":
            ran = (job for job in parent.jobs if job.status is not APPLIED)
            tasks = [task_snapshot(log, program, parent, job) for job in ran]
            stopped = any(entry.move in ("paused", "error") for entry in log.task_entries(parent.seq))
        yield seq, Step(state, earlier, tuple(checkpoint.ran), tuple(tasks), stopped)


def recorded_at(root: Program | None, config: Config, log: Log) -> list[Any]:
    entry = locate(log, config)
    jobs = Loader.at(log, root, entry).jobs(entry) if entry else ()
    records = (record for job in jobs if job.outcome is None for record in job.recorded.items())
    return [value for key, value in records if "/" not in key]


Listing = Callable[[Log, int | None], Iterator[tuple[int, T]]]


def listed(saver: Saver, thread_id: str, listing: Listing[T], before: str | None) -> Iterator[T]:
    """A listing's items, newest first. If a prune cuts in, it goes on from where it was in what is left."""

    def begin(bound: int | None, log: Log) -> tuple[Iterator[tuple[int, T]], tuple[int, T] | None]:
        if bound is None and before:
            named = locate(log, {"configurable": {"checkpoint_id": before}})
            bound = named.seq if named else None
        items = listing(log, bound)
        return items, next(items, None)

    items, item = steadily(saver, thread_id, partial(begin, None))
    while item is not None:
        seq, value = item
        yield value
        try:
            item = next(items, None)
        except DamagedThreadError:
            items, item = steadily(saver, thread_id, partial(begin, seq))
