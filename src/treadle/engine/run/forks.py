"""Going on from a named checkpoint. A fork plans new jobs, so it inherits no result and no answer."""

from treadle.engine.run.frame import Frame
from treadle.engine.run.inputs import handed_anew
from treadle.engine.run.interrupts import is_answer
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED, Job
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.places import Place, Role, callers, is_latest
from treadle.errors import ConfigError
from treadle.storage.log.entries import Caller, CheckpointEntry, task_id
from treadle.storage.log.reader import Log


def settle_on(frame: Frame, named: Checkpoint, *, as_named: bool) -> None:
    """Put a root frame where a run must go on from, given the checkpoint that it loaded. It blocks."""
    log, answering = frame.log, is_answer(frame.input)
    assert log is not None
    replays = as_named and not answering and bool(frame.config["configurable"].get("checkpoint_id"))
    # Running from the latest edit is going on, and not a replay.
    if replays and named.source in ("update", "fork") and is_latest(log, named.namespace, named.seq):
        replays = False
    if named.namespace:
        _settle_above(frame, log, named, replays=replays, answering=answering)
    elif replays:
        fork(frame, named)
    elif answering and not named.open_questions and (latest := _paused_since(log, named)):
        frame.checkpoint = Loader(log, frame.program).load(latest)
    else:
        frame.checkpoint = named


def _settle_above(frame: Frame, log: Log, named: Checkpoint, *, replays: bool, answering: bool) -> None:
    entry = log.checkpoint(named.seq)
    waiting = waiting_callers(frame, log, entry)
    if waiting and not replays and is_latest(log, named.namespace, named.seq):
        frame.checkpoint = waiting[-1][0]
        return
    root, *below = [entry, *callers(log, entry)][::-1]
    if root.namespace:
        raise ConfigError(
            f"The step that called subgraph {named.namespace!r} was pruned, so it cannot be replayed."
        )
    old = Loader(log, frame.program).load(root)
    if answering:
        frame.checkpoint = old
        return
    # Fork every graph from the root down. Each new job then finds its subgraph waiting where it was.
    fork(frame, old)
    above, new_ids = frame, {}
    for entry in below:
        assert entry.caller is not None
        origin, index, call = entry.caller
        place = [job.id for job in old.jobs if job.status is not APPLIED].index((origin, index))
        new_ids[task_id(log.salt, (origin, index))] = task_id(log.salt, (above.checkpoint.seq, place))
        namespace = entry.namespace
        for old_id, new_id in new_ids.items():
            namespace = namespace.replace(old_id, new_id)
        loader = Loader.at(log, frame.program, entry)
        old = loader.load(entry)
        above = frame_at(frame, loader, entry, namespace, Caller(above.checkpoint.seq, place, call))
        load_handed(above, frame, loader, old)
        fork(above, old)


def frame_at(
    root: Frame, loader: Loader, entry: CheckpointEntry, namespace: str, caller: Caller | None
) -> Frame:
    """A frame through which to write to a subgraph that is not running."""
    place = Place(Role.CALLED if "graph" in entry.body else Role.NODE, namespace, caller)
    frame = Frame(root.run, loader.program or root.program, root.config, root.setup, place)
    frame.log = root.log
    if loader.program is None:  # What is copied stays the work of the graph that wrote it.
        frame.keep_marks_of(entry)
    return frame


def load_handed(frame: Frame, root: Frame, loader: Loader, checkpoint: Checkpoint) -> None:
    """Give the frame of a subgraph that is not running its writes so far, in today's shape."""
    log = loader.log
    entry = log.checkpoint(checkpoint.seq)
    frame.handed = loader.handed(entry)
    if checkpoint.is_migrated and frame.place.role is Role.NODE:
        caller = next(iter(callers(log, entry)), None)
        given = Loader.at(log, root.program, caller).load(caller).values if caller else {}
        frame.handed = handed_anew(frame, checkpoint, checkpoint.values, given)


def waiting_callers(root: Frame, log: Log, entry: CheckpointEntry) -> list[tuple[Checkpoint, Job]] | None:
    """The latest checkpoint and job of each graph above a subgraph's, or None if one has moved on."""
    found = []
    for caller in callers(log, entry):
        newest = log.latest(caller.namespace) or caller
        latest = Loader.at(log, root.program, newest).load(newest)
        job = next((job for job in latest.waiting if entry.caller and job.id == entry.caller[:2]), None)
        if job is None:
            return None
        found.append((latest, job))
        entry = caller
    return found


def _paused_since(log: Log, named: Checkpoint) -> CheckpointEntry | None:
    """The latest checkpoint, if a run from this one has led there and has used no answer on its way."""
    latest = entry = log.latest()
    while entry is not None and entry.seq >= named.seq:
        if any(moved.move == "answers" for moved in log.task_entries(entry.seq)):
            return None
        if entry.seq == named.seq or (entry.source == "fork" and entry.parent == named.seq):
            return latest
        entry = log.get(entry.parent) if entry.source == "loop" else None
    return None


def fork(frame: Frame, old: Checkpoint) -> None:
    if frame.place.role is Role.ROOT:
        frame.run.begins_turn = True
    new = old.next("fork", [job.afresh() for job in old.jobs if job.status is not APPLIED])
    frame.store_checkpoint(new, old, extra={"handed": frame.handed})
