"""How input meets a graph's present checkpoint: a new turn, an answer, or a Command's edit."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from treadle.engine.interface.control import ABSENT, START, Command, Overwrite, Send
from treadle.engine.interface.task import FlowNode
from treadle.engine.program.nodes import Program
from treadle.engine.program.outcomes import interpret, targets
from treadle.engine.program.state import WHOLE, Update, Values, owned
from treadle.engine.program.state.validation import is_same
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.carrying import carried_past
from treadle.engine.run.frame import Frame
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED, Job, writes_of
from treadle.engine.thread.places import NODE, is_latest
from treadle.errors import did_you_mean


def start_turn(frame: Frame, before: Checkpoint | None, salvaged: list[list[Update]], **marks: Any) -> None:
    """Add the checkpoint of `frame.input`. What `before` still had to do is dropped, but for the salvaged."""
    program, given, is_node = frame.program, frame.input, frame.place.role is NODE
    channels = program.channels
    jumps: Sequence[str | Send] = ()
    if isinstance(given, Command):
        jumps = targets(program, START, given.goto, {})
        given = given.update or {}
    update = read_input(program, given, is_node, starts_thread=before is None)
    values = channels.for_new_turn(before.values) if before else channels.initial(update if is_node else ())
    for updates in salvaged:
        values = channels.apply(values, [(START, updates)])
    checkpoint = Checkpoint(before.step + 1 if before else -1, "input", values, [Job(START, update)])
    checkpoint.preview = channels.apply_simply(values, update, checkpoint.grown) or channels.apply(
        values, [(START, frame.as_input(values, update))], checkpoint.grown
    )
    checkpoint.jumps = jumps
    if program.input.kind == "model":
        try:
            program.input.build(checkpoint.preview)
        except ValueError as error:
            error.add_note(f"The input does not fit {program.input.schema.__name__}; nothing was stored.")
            raise
    frame.store_checkpoint(checkpoint, before, outer=frame.outer.checkpoint if frame.outer else None, **marks)
    if frame.audience.listeners:
        frame.announce("checkpointed", checkpoint)


def read_input(program: Program, given: Any, is_node: bool, *, starts_thread: bool) -> Update:
    channels, known = program.channels, program.input.keys
    if WHOLE in channels.keys:
        return channels.as_update(given, START)
    given = channels.as_dict(given, START, starts_thread=starts_thread)
    update = {}
    for key, value in given.items():
        if key in known:
            update[key] = value
        elif not is_node:
            hint = did_you_mean(key, known)
            warnings.warn(
                f"Input key {key!r} is not in the input schema and is ignored. {hint}", stacklevel=2
            )
    return channels.as_update(update, START)


def salvage(frame: Frame) -> list[list[Update]]:
    """What the frame's jobs have done that must outlive them, such as finished tool calls. It may block."""
    kept = []
    for job in frame.checkpoint.jobs:
        node = frame.program.nodes.get(job.node)
        if (
            node is None
            or job.status is APPLIED
            or not (isinstance(node.action, FlowNode) and node.action.salvages)
        ):
            continue
        outcome = job.outcome
        if outcome is None:
            task = Attempt(frame, job)
            outcome = interpret(
                frame.program, node.name, node.action.salvage(task.given(), task), has_parent=True
            )
        kept.append(outcome.updates)
    return kept


def store_answers(frame: Frame, answers: dict[str, Any]) -> None:
    for job in frame.checkpoint.jobs if answers else ():
        if own := {each.id: answers[each.id] for each in job.open_questions if each.id in answers}:
            frame.report(frame.checkpoint, job, "answers", owned(own))


def amend(frame: Frame, command: Command[Any]) -> Callable[[], None]:
    """Apply an input Command's update and goto. In history, the result replaces the present checkpoint.

    Returns a function that takes the update back, unless a node was added or has finished since.
    """
    before, program = frame.checkpoint, frame.program
    outcome = interpret(program, START, Command(update=command.update, goto=command.goto), has_parent=False)
    writes = [(START, outcome.updates)]
    values = program.channels.apply(before.values, writes)
    program.channels.validate(values, writes)
    jobs = [carried_past(program, job, outcome.updates, before.values, values) for job in before.jobs]
    for target in outcome.jumps:
        job = Job(target.node, target.arg) if isinstance(target, Send) else Job(target)
        job.jumped = True
        if isinstance(target, Send) or not any(old.node == target and old.arg is ABSENT for old in jobs):
            jobs.append(job)
    jobs.sort(key=lambda job: (True, "") if job.is_sent else (False, job.node))
    after = before.replacement(jobs)
    after.values = values
    frame.store_checkpoint(after, before, replaces=before.seq)
    finished = [job for job in jobs if job.outcome]

    def undo() -> None:
        is_untouched = finished == [job for job in jobs if job.outcome or job not in before.jobs]
        if is_untouched and frame.checkpoint is after:
            frame.store_checkpoint(before.replacement(before.jobs), before, replaces=after.seq)

    return undo


def end_turn(frame: Frame, before: Checkpoint) -> None:
    """For the input `Command(goto=END)`: drop what was still to do, as new input would. It blocks."""
    assert frame.log is not None
    program, frame.checkpoint = frame.program, before
    values = before.values
    for updates in salvage(frame) if is_latest(frame.log, "", before.seq) else ():
        values = program.channels.apply(values, [(START, updates)])
    writes = [
        (START, interpret(program, START, Command(update=frame.input.update), has_parent=False).updates)
    ]
    after = Checkpoint(before.step + 1, "update", program.channels.apply(values, writes), [])
    program.channels.validate(after.values, writes)
    frame.store_checkpoint(after, before)
    frame.announce("step_ended", after, True)


def store_migrated(frame: Frame) -> None:
    """If the frame's checkpoint was migrated as it was loaded, store that before anything builds on it."""
    before = frame.checkpoint
    if not before.is_migrated:
        return
    after = before.replacement(before.jobs)
    after.values = before.present_values(frame.program)
    if frame.place.role is NODE:
        assert frame.outer is not None
        frame.handed = handed_anew(frame, before, after.values, frame.outer.checkpoint.values)
    for job in before.jobs:
        job.advance("applied")
    frame.store_checkpoint(after, before, extra={"handed": frame.handed}, replaces=before.seq, restated=True)


def handed_anew(frame: Frame, before: Checkpoint, values: Values, given: Values) -> list[Update]:
    """A subgraph's writes are in the old shape. Migrated values stand for them. `given` are the parent's."""
    keys = frame.program.channels.keys
    writes = [*frame.handed, *(update for _, updates in writes_of(before.jobs) for update in updates)]
    written = {key for update in writes for key in update}
    # A migration may have moved what it wrote to another key, which then differs from the parent's.
    own = [
        key
        for key in keys
        if key in values and (key in written or key not in given or not is_same(given[key], values[key]))
    ]
    return [{key: Overwrite(values[key]) for key in own}] if own else []
