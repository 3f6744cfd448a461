"""update_state: a made-up outcome of some node, sent the way that every outcome goes."""

from contextlib import suppress
from typing import Any

from treadle.engine.interface.control import ABSENT, END, START, Send
from treadle.engine.interface.current import running_task
from treadle.engine.program.state import isolated
from treadle.engine.run.context import Frame, Task
from treadle.engine.run.forks import fork
from treadle.engine.run.holding import load
from treadle.engine.run.outcomes import conclude, interpret
from treadle.engine.thread import journal
from treadle.engine.thread.addresses import handed_so_far, is_latest, program_at, reader_at, waiting_callers
from treadle.engine.thread.checkpoint import Checkpoint, Job, Outcome, plan, writes_of
from treadle.errors import ConfigError, InvalidUpdateError, did_you_mean
from treadle.flows import Flow

COPY = "__copy__"


def edit(frame: Frame, written: Any, as_node: str | None) -> Flow[None]:
    """Add a checkpoint after the one that the frame's config names, and leave the frame on it."""
    log, root = frame.log, frame.program
    assert log is not None
    before = yield from load(frame)
    if before is None and frame.config["configurable"].get("checkpoint_ns"):
        raise ConfigError(f"Thread {log.thread_id!r} has no such subgraph. Take its config from get_state.")
    is_present = before is not None and (yield from log.saver._perform(is_latest, log, before))
    if before is not None and before.namespace:
        program = program_at(root, before.namespace)
        if program is None:
            raise ConfigError(f"Cannot tell which graph runs at {before.namespace!r}. Add it as a node.")
        frame.program, frame.namespace, frame.up = program, before.namespace, before.caller
    if as_node == COPY and before is not None:
        if before.namespace:
            reader = reader_at(log, root, before.namespace)
            frame.handed = yield from log.saver._perform(lambda: handed_so_far(reader, log.entry(before.seq)))
        fork(frame, before)
    else:
        yield from _apply(frame, before, isolated(written), as_node, is_present)
    if before is not None and before.namespace:
        waiting = yield from log.saver._perform(lambda: waiting_callers(log, root, log.entry(before.seq)))
        # The graphs above hold copies of this one's questions, and the edit may have removed some.
        gone = {q.id for q in before.open_questions} - {q.id for q in frame.checkpoint.open_questions}
        for checkpoint, job in waiting or () if gone and is_present else ():
            left = [question for question in job.open_questions if question.id not in gone]
            journal.write_progress(log, checkpoint, job, "paused", left, "a question")


def _apply(
    frame: Frame, stored: Checkpoint | None, written: Any, as_node: str | None, is_present: bool
) -> Flow[None]:
    program, channels = frame.program, frame.program.channels
    before = frame.checkpoint = stored or Checkpoint(-1, "input", channels.initial(), [])
    if as_node is not None and as_node != END and as_node not in program.nodes:
        raise InvalidUpdateError(f"as_node={as_node!r} is not a node. {did_you_mean(as_node, program.nodes)}")
    # The jobs of the present checkpoint keep their progress. An older checkpoint's are a fork's: new.
    old_jobs = before.jobs if is_present else [job.afresh() for job in before.jobs if not job.applied]
    finished = [job for job in old_jobs if job.outcome is not None]
    unfinished = [job for job in old_jobs if job.outcome is None]
    stays_in_step = (bool(finished) and as_node in (None, *before.ran)) or (
        as_node is None and len(before.ran) > 1 and any(job.paused for job in unfinished)
    )
    writer = START if stays_in_step or as_node == END else as_node or _last_to_run(frame, before)
    outcome = interpret(program, writer, written, has_parent=False)
    writes = [*writes_of(finished), (writer, outcome.updates)]
    values = channels.apply(before.values, writes[:-1])
    after = before.copy("update", [])
    if stays_in_step:
        after.values, after.jobs = channels.apply(values, writes[-1:]), old_jobs
        channels.validate(after.values, writes)
        for job in finished:
            job.applied = True
    else:
        after.joins, after.deferred = {}, frozenset()
        made_up = Job(writer)
        task = Task(frame, made_up, program.nodes[writer])
        token = running_task.set(task)
        try:
            made_up.outcome = (
                Outcome([]) if as_node == END else (yield from conclude(task, outcome, values, alone=True))
            )
        finally:
            running_task.reset(token)
        after.values = values if made_up.preview is None else made_up.preview
        plan(program, before, [*finished, made_up, *([] if as_node else _jumps_again(unfinished))], after)
        after.jobs = [_carried(frame, job, unfinished) for job in after.jobs]
    keys = {key: None for _, updates in writes for update in updates for key in update}
    handed = [update for _, updates in writes for update in updates] if frame.namespace else None
    frame.store_checkpoint(
        after, stored, keys if stored else after.values, extra={"handed": handed} if handed else None
    )


def _last_to_run(frame: Frame, checkpoint: Checkpoint) -> str:
    if len(checkpoint.ran) > 1 or not frame.program.nodes.keys() >= set(checkpoint.ran):
        raise InvalidUpdateError(
            f"This update is ambiguous: the last step ran {' and '.join(map(repr, checkpoint.ran))}. "
            "Say which node it should count as, with as_node=."
        )
    return checkpoint.ran[0] if checkpoint.ran else START


def _jumps_again(unfinished: list[Job]) -> list[Job]:
    """Routers choose anew after an edit. What a Command chose cannot be worked out again, so it stands."""
    chooser = Job(START)
    jumps = [job.node if job.arg is ABSENT else Send(job.node, job.arg) for job in unfinished if job.jumped]
    chooser.outcome = Outcome([], (), jumps)
    return [chooser] if jumps else []


def _carried(frame: Frame, job: Job, unfinished: list[Job]) -> Job:
    """The old job in place of a new one that is just like it, if the old one has got anywhere."""
    for old in unfinished:
        has_begun = old.has_begun or frame.program.nodes[job.node].subgraph is not None
        with suppress(ValueError):  # Arguments such as arrays cannot be compared.
            if old.node == job.node and has_begun and old.arg == job.arg:
                unfinished.remove(old)
                return old
    return job
