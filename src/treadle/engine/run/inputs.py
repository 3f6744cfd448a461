"""How input meets a graph's present checkpoint: a new turn, an answer, or a Command's edit."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle.engine.interface.control import ABSENT, START, Command, Send
from treadle.engine.interface.task import FlowNode
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE, Update, isolated, lent
from treadle.engine.run.context import Frame, Task
from treadle.engine.run.outcomes import interpret
from treadle.engine.thread import journal
from treadle.engine.thread.checkpoint import Checkpoint, Job
from treadle.errors import did_you_mean


def start_turn(frame: Frame, given: Any, before: Checkpoint | None, salvaged: list[list[Update]]) -> None:
    """Add the input checkpoint. Whatever `before` still had to do is dropped, but for what was salvaged."""
    program, is_node = frame.program, frame.handed is not None
    channels = program.channels
    update = _read_input(program, given, is_node, starts_thread=before is None)
    values = before.values if before else channels.initial(update if is_node else ())
    written = dict.fromkeys(() if before else values)
    for updates in salvaged:
        values = channels.apply(values, [(START, updates)])
        written |= {key: None for kept in updates for key in kept}
    job = Job(START, update)
    job.preview = channels.apply(values, [(START, [update])])
    if program.input.kind == "model":
        try:
            program.input.build(job.preview)
        except ValueError as error:
            error.add_note(f"The input does not fit {program.input.schema.__name__}; nothing was stored.")
            raise
    checkpoint = Checkpoint(before.step + 1 if before else -1, "input", values, [job])
    frame.store_checkpoint(
        checkpoint, before, written, outer=frame.parent.checkpoint if frame.parent else None
    )
    frame.announce("checkpointed", checkpoint)


def _read_input(program: Program, given: Any, is_node: bool, *, starts_thread: bool) -> Update:
    channels, known = program.channels, program.input.keys
    if not is_node:
        given = isolated(given)
    if WHOLE in channels.keys:
        return channels.as_update(given, START)
    given = channels.as_dict(given, START, starts_thread=starts_thread)
    for key in () if is_node else given:
        if key not in known:
            hint = did_you_mean(key, known)
            warnings.warn(
                f"Input key {key!r} is not in the input schema and is ignored. {hint}", stacklevel=2
            )
    return channels.as_update({key: value for key, value in given.items() if key in known}, START)


def salvage(frame: Frame) -> list[list[Update]]:
    """What the frame's jobs have done that must outlive them, such as finished tool calls. It may block."""
    kept = []
    for job in frame.checkpoint.jobs:
        node = frame.program.nodes.get(job.node)
        if node is None or job.applied or not (isinstance(node.action, FlowNode) and node.action.salvages):
            continue
        outcome = job.outcome
        if outcome is None:
            state = node.view.build(frame.checkpoint.values) if job.arg is ABSENT else lent(job.arg)
            result = node.action.salvage(state, Task(frame, job, node))
            outcome = interpret(frame.program, node.name, result, has_parent=True)
        kept.append(outcome.updates)
    return kept


def store_answers(frame: Frame, answers: dict[str, Any]) -> None:
    assert frame.log is not None
    for job in frame.checkpoint.jobs:
        if own := {
            question.id: answers[question.id] for question in job.open_questions if question.id in answers
        }:
            journal.write_progress(frame.log, frame.checkpoint, job, "answers", own, "the answer")
            job.answers = {**job.answers, **isolated(own)}


def amend(frame: Frame, command: Command[Any]) -> Callable[[], None]:
    """Apply an input Command's update and goto. In history, the result replaces the present checkpoint.

    Returns a function that takes the update back, unless a node was added or has finished since.
    """
    before, program = frame.checkpoint, frame.program
    command = replace(command, update=isolated(command.update), resume=ABSENT)
    outcome = interpret(program, START, command, has_parent=False)
    writes = [(START, outcome.updates)]
    values = program.channels.apply(before.values, writes)
    program.channels.validate(values, writes)
    jobs = list(before.jobs)
    for target in outcome.jumps:
        job = Job(target.node, target.arg) if isinstance(target, Send) else Job(target)
        job.jumped = True
        if isinstance(target, Send) or not any(old.node == target and old.arg is ABSENT for old in jobs):
            jobs.append(job)
    jobs.sort(key=lambda job: (True, "") if job.is_sent else (False, job.node))
    for job in jobs:
        job.preview = None
    after = before.copy(before.source, jobs)
    after.step, after.parent, after.values = before.step, before.parent, values
    written = {key: None for update in outcome.updates for key in update}
    frame.store_checkpoint(after, before, written, replaces=before.seq)
    finished = [job for job in jobs if job.outcome]

    def undo() -> None:
        is_untouched = finished == [job for job in jobs if job.outcome or job not in before.jobs]
        if is_untouched and frame.checkpoint is after:
            restored = before.copy(before.source, before.jobs)
            restored.step, restored.parent = before.step, before.parent
            frame.store_checkpoint(restored, before, replaces=after.seq)

    return undo
