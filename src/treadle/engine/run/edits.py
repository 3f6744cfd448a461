"""update_state: a made-up outcome of some node, sent the way that every outcome goes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from treadle.engine.interface.control import ABSENT, END, START, Command, Send
from treadle.engine.interface.current import as_task
from treadle.engine.program.nodes import Program
from treadle.engine.program.outcomes import Outcome, interpret
from treadle.engine.program.state import Update, Values
from treadle.engine.program.state.validation import is_same
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.carrying import carried_past
from treadle.engine.run.forks import fork, frame_at, load_handed, waiting_callers
from treadle.engine.run.frame import Frame
from treadle.engine.run.holding import load
from treadle.engine.run.inputs import amend, handed_anew
from treadle.engine.run.routing import route, with_own_writes
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED, PAUSED, Job, writes_of
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.places import Role, is_latest
from treadle.engine.thread.planning import plan
from treadle.engine.thread.programs import programs_at
from treadle.errors import ConfigError, InvalidUpdateError, did_you_mean
from treadle.flows import Flow
from treadle.storage.log.reader import Log

COPY = "__copy__"
Beside: TypeAlias = Sequence[tuple[Any, str]]
"""More updates for the same step, each with the node that it counts as."""


def edit(root: Frame, written: Any, as_node: str | None, beside: Beside = ()) -> Flow[Checkpoint]:
    """Add a checkpoint after the one that the frame's config names."""
    log = root.log
    assert log is not None
    before = yield from load(root)
    if before is None and root.config["configurable"].get("checkpoint_ns"):
        raise ConfigError(f"Thread {log.thread_id!r} has no such subgraph. Take its config from get_state.")
    is_present = before is not None and (
        yield from root.on_saver(is_latest, log, before.namespace, before.seq)
    )
    frame, *twins = (
        (yield from root.on_saver(_frames_in, root, log, before)) if before and before.namespace else [root]
    )
    asked = {question.id for question in before.open_questions} if before else set()
    if as_node == COPY and before is not None:
        _copy(frame, before, written)
    else:
        yield from _Edit(frame, twins, before, as_node, is_present).apply(written, beside)
    # The graphs above hold copies of a subgraph's questions, and the edit may have removed some.
    gone = asked - {question.id for question in frame.checkpoint.open_questions}
    if before and before.namespace and gone and is_present:
        waiting = yield from root.on_saver(lambda: waiting_callers(root, log, log.checkpoint(before.seq)))
        for checkpoint, job in waiting or ():
            root.report(
                checkpoint, job, "paused", [each for each in job.open_questions if each.id not in gone]
            )
    return frame.checkpoint


def _copy(frame: Frame, before: Checkpoint, written: Any) -> None:
    """A fork in which the same nodes run next, whatever routers would make of the new values."""
    if written and before.namespace:
        raise InvalidUpdateError("A copy of a subgraph's checkpoint takes no values. Edit it as a node.")
    if written:  # Values that do not fit must leave no fork behind.
        channels = frame.program.channels
        writes = [(START, interpret(frame.program, START, Command(update=written), has_parent=False).updates)]
        channels.validate(channels.apply(before.values, writes), writes)
    fork(frame, before)
    if written:
        amend(frame, Command(update=written))


def _frames_in(root: Frame, log: Log, before: Checkpoint) -> list[Frame]:
    """A frame for each graph that may have written a subgraph's checkpoint."""
    entry = log.checkpoint(before.seq)
    loaders = [Loader(log, program) for program in programs_at(log, root.program, entry)]
    if not loaders:
        raise _cannot_tell(before)
    frames = [frame_at(root, loader, entry, before.namespace, before.caller) for loader in loaders]
    load_handed(frames[0], root, loaders[0], before)
    return frames


def _cannot_tell(checkpoint: Checkpoint) -> ConfigError:
    return ConfigError(
        f"Cannot tell which graph runs at {checkpoint.namespace!r}, so nothing was edited. Give each graph "
        "that the node calls its own compile(name=...), or list them in add_node(..., subgraphs=[...])."
    )


class _Edit:
    def __init__(
        self,
        frame: Frame,
        twins: list[Frame],
        stored: Checkpoint | None,
        as_node: str | None,
        is_present: bool,
    ) -> None:
        program = frame.program
        if as_node is not None and as_node != END and as_node not in program.nodes:
            raise InvalidUpdateError(
                f"as_node={as_node!r} is not a node. {did_you_mean(as_node, program.nodes)}"
            )
        self._frame, self._twins, self._stored, self._as_node = frame, twins, stored, as_node
        before = self._before = stored or Checkpoint(-1, "input", program.channels.initial(), [])
        # The jobs of the present checkpoint keep their progress. An older checkpoint's are a fork's: new.
        self._jobs = (
            before.jobs if is_present else [job.afresh() for job in before.jobs if job.status is not APPLIED]
        )
        self._finished = [job for job in self._jobs if job.outcome is not None]
        self._waiting = [job for job in self._jobs if job.outcome is None]
        self._waiting_updates = [update for _, each in writes_of(self._finished) for update in each]
        self._counts_as_last_step = as_node is None or as_node in before.ran

    def apply(self, written: Any, beside: Beside) -> Flow[None]:
        frame, before = self._frame, self._before
        program, stays = frame.program, not beside and self._stays_in_step()
        writer = START if stays or self._as_node == END else self._as_node or _last_to_run(program, before)
        outcome = interpret(program, writer, written, has_parent=False)
        waiting_writes = writes_of(self._finished)
        if before.is_migrated and waiting_writes:
            values = before.present_values(program)
        else:
            values = program.channels.apply(before.values, waiting_writes)
        after = before.next("update", self._jobs)
        routes = not stays and self._as_node != END
        after.values, outcome.routes = yield from self._agreed(writer, outcome, values, routes=routes)
        own = [(writer, outcome.updates)]
        if beside:
            own += yield from self._add_made_up(beside, values)
            after.values = program.channels.apply(values, own)
            program.channels.validate(after.values, own)
        if stays:
            for job in self._finished:
                job.advance("applied")
        else:
            self._plan(after, writer, outcome if routes else Outcome([]))
        updates = [update for _, each in own for update in each]
        after.jobs = [carried_past(program, job, updates, before.values, after.values) for job in after.jobs]
        self._store(after, values, updates)

    def _store(self, after: Checkpoint, unedited: Values, edits: list[Update]) -> None:
        """In a subgraph, the checkpoint also holds the writes that it made part of the state."""
        frame, before = self._frame, self._before
        handed, marks = self._waiting_updates, {}
        if before.is_migrated and frame.place.role is Role.NODE:
            frame.handed += handed
            handed, marks = handed_anew(frame, before, unedited, before.values), {"restated": True}
        extra = {"handed": [*handed, *edits]} if before.namespace else None
        frame.store_checkpoint(after, self._stored, outer=None, extra=extra, **marks)

    def _add_made_up(self, beside: Beside, values: Values) -> Flow[list[tuple[str, list[Update]]]]:
        """Count these nodes among the step's finished jobs, and give their writes."""
        jobs = [Job(node) for _, node in beside]
        for job, (written, node) in zip(jobs, beside, strict=True):
            outcome = interpret(self._frame.program, node, written, has_parent=False)
            _, outcome.routes = yield from self._agreed(node, outcome, values, routes=True)
            job.advance("writes", outcome)
        self._finished += jobs
        return writes_of(jobs)

    def _stays_in_step(self) -> bool:
        """Whether the step that is under way keeps all its jobs, rather than being planned again."""
        is_half_done = bool(self._finished) and self._counts_as_last_step
        has_no_one_writer = self._as_node is None and len(self._before.ran) > 1
        has_paused = any(job.status is PAUSED or job.questions for job in self._waiting)
        return is_half_done or (has_no_one_writer and has_paused)

    def _agreed(
        self, writer: str, outcome: Outcome, values: Values, *, routes: bool
    ) -> Flow[tuple[Values, Any]]:
        """The edited state and the writer's routes, on which every graph that this may be has to agree."""
        results = []
        for frame in (self._frame, *self._twins):
            if writer not in frame.program.nodes:
                raise _cannot_tell(self._before)
            task = Attempt(frame, Job(writer), self._before)
            edited = with_own_writes(task, outcome, values, alone=True)
            results.append((edited, (yield from as_task(task, route(task, edited))) if routes else []))
        if not all(
            is_same([dict(each[0]), each[1]], [dict(results[0][0]), results[0][1]]) for each in results[1:]
        ):
            raise _cannot_tell(self._before)
        return results[0]

    def _plan(self, after: Checkpoint, writer: str, outcome: Outcome) -> None:
        before, made_up = self._before, Job(writer)
        made_up.advance("writes", outcome)
        after.joins, after.deferred, after.upward, after.jumps = {}, frozenset(), (), ()
        finished = [*self._finished, made_up]
        # Routers choose anew after an edit. What a Command chose cannot be worked out again, so it stands.
        if self._counts_as_last_step and not outcome.jumps:
            after.upward = before.upward
            jumps = [j.node if j.arg is ABSENT else Send(j.node, j.arg) for j in self._waiting if j.jumped]
            outcome.jumps = [*before.jumps, *jumps]
        if after.upward:
            after.jobs = []
            return
        plan(self._frame.program, before, finished, after)
        after.jobs = [*map(self._with_progress, after.jobs)]

    def _with_progress(self, job: Job) -> Job:
        """The old job in place of a new one that is just like it, if the old one has got anywhere."""
        is_graph = self._frame.program.nodes[job.node].graph is not None
        for old in self._waiting:
            with suppress(ValueError):  # Arguments such as arrays cannot be compared.
                if old.node == job.node and (old.has_begun or old.called or is_graph) and old.arg == job.arg:
                    self._waiting.remove(old)
                    return old
        return job


def _last_to_run(program: Program, checkpoint: Checkpoint) -> str:
    if len(checkpoint.ran) > 1 or not program.nodes.keys() >= set(checkpoint.ran):
        raise InvalidUpdateError(
            f"This update is ambiguous: the last step ran {' and '.join(map(repr, checkpoint.ran))}. "
            "Say which node it should count as, with as_node=."
        )
    return checkpoint.ran[0] if checkpoint.ran else START
