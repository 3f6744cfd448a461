"""Running a graph inside a task, whether it is the node itself or is called from the node's code.

A call is known by the job that makes it and by its order there. When the job runs again, after a pause or
a crash, the same call finds its own checkpoints in the log and goes on from them.
"""

from typing import Any

from treadle.engine.interface.config import Config, merge
from treadle.engine.interface.control import START, Command, Pause
from treadle.engine.interface.current import current_task
from treadle.engine.interface.observer import Span
from treadle.engine.program.nodes import MOST_NESTING, Program
from treadle.engine.program.state import Values
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.frame import Frame, Setup
from treadle.engine.run.inputs import salvage, start_turn, store_migrated
from treadle.engine.run.loop import advance, check_nodes_exist
from treadle.engine.run.reaching import pass_edit_down
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.places import LASTING, Place, Role, callers, child_namespace
from treadle.errors import GraphDefinitionError, InvalidUpdateError
from treadle.flows import Flow, Parallel, Promise, Wait, current_scope
from treadle.storage.log.cache import Recent
from treadle.storage.log.entries import Caller, CheckpointEntry
from treadle.storage.log.reader import Log

_LEVELS_ON_A_STACK = 8
"""Deeper subgraphs go on from a new thread or asyncio task, and so never meet Python's recursion limit."""


def calling_task(config: Any) -> Attempt | None:
    """The task from which a graph is being called, if any."""
    task = current_task(config)
    return task if type(task) is Attempt and not task.ended else None


def too_deep(name: str) -> GraphDefinitionError:
    return GraphDefinitionError(
        f"Subgraphs may be nested {MOST_NESTING} deep, and node {name!r} goes past that limit. "
        "Flatten the graphs, or turn a graph that calls itself into a loop."
    )


def nested_frame(task: Attempt, program: Program, role: Role, config: Config | None = None) -> Frame:
    """The frame for a task's next call of a graph."""
    outer, above = task.frame, task.frame.setup
    if len(outer.place.path) >= MOST_NESTING:
        raise too_deep(task.node.name)
    program = program.inside(outer.program)
    if config is None:
        config = merge(program.config, outer.config) if program.config else outer.config
    setup = Setup(
        above.context,
        program.store if above.store is None else above.store,
        program.cache if above.cache is None else above.cache,
        program.name or above.agent,
        program.interrupt_before,
        program.interrupt_after,
        above.inherited,
        above.inherited,
    )
    frame = Frame(outer.run, program, config, setup, _place_of(task, program, role))
    frame.caller, frame.outer, frame.audience = task, outer, outer.audience.for_subgraph()
    frame.log = None if program.checkpointer is False else outer.log
    return frame


def _place_of(task: Attempt, program: Program, role: Role) -> Place:
    outer, job, name, number = task.frame.place, task.job, task.node.name, task.next_number("graphs")
    call = f"{task.key.replace('|', '/')}{f'#{number}' if number else ''}"
    stored_path = (*outer.stored_path, task.frame.program.first_name_of(name))
    if program.checkpointer is True:
        which = f"@{program.name if task.key else ''}{number or ''}" if call else ""
        namespace = "|".join(stored_path) + which.replace("|", "/").replace(":", "/")
        stream_path = tuple(namespace.split("|"))
    else:
        own = child_namespace("", job.planned_as, task.id, call)
        namespace = f"{outer.namespace}|{own}" if outer.namespace else own
        stream_path = (*outer.stream_path, own)
        if number and not task.key:  # Streams show a later call as a level of its own, as LangGraph's do.
            stream_path = (*outer.stream_path, own.removesuffix(f":{call}"), str(number))
    caller = Caller(job.origin, job.index, call)
    return Place(role, namespace, caller, (*outer.path, name), stored_path, stream_path, outer)


def run_nested(frame: Frame) -> Flow[None]:
    """Start the graph on `frame.input`, or go on from where this same call left off."""
    work = _run_nested(frame)
    if frame.program.checkpointer is True and frame.log is not None:
        work = _as_sole_caller(frame, work)
    if frame.audience.watchers:
        work = frame.audience.watching(Span("graph", frame.program.name or "graph", frame, frame.input), work)
    return _on_a_new_stack(work) if len(frame.place.path) % _LEVELS_ON_A_STACK == 0 else work


def run_invoked(frame: Frame) -> Flow[None]:
    """Run a graph that needs no reader to get to its end, so that its caller's pause can wait for it."""
    running, ended = vars(frame.caller).setdefault("running_calls", []), Promise[None]()  # It is atomic.
    running.append(ended)
    try:
        yield from run_nested(frame)
    finally:
        running.remove(ended)
        ended.settle()


def _on_a_new_stack(work: Flow[None]) -> Flow[None]:
    yield Parallel([work])


def _run_nested(frame: Frame) -> Flow[None]:
    log, caller = frame.log, frame.caller
    assert isinstance(caller, Attempt)
    resumed = False
    # A job that this run planned can have called it before only in this run, as when it is retried.
    has_begun_here = log is not None and frame.place.namespace in log.newest
    if log and (has_begun_here or frame.program.checkpointer is True or caller.job.origin <= log.lease.head):
        yield from frame.commit(now=has_begun_here)
        resumed = yield from frame.on_saver(_begin_stored, frame, caller)
    else:
        _begin(frame, caller, None)
    if log and frame.place.role is Role.CALLED:
        _note_call(frame, caller)
    try:
        yield from advance(frame, resumed=resumed)
    except (Exception, Pause) as error:
        _blame_subgraph(caller, error)
        if frame.audience.listeners:
            yield from frame.commit()
            frame.audience.deliver()
        raise
    if frame.program.channels.model is not None:
        caller.validated += ((frame.program.channels, frame.checkpoint.values),)
    # As a node, it is committed with its job's outcome.
    if frame.audience.listeners or frame.place.role is Role.CALLED:
        yield from frame.commit()
        frame.audience.deliver()


def _begin_stored(frame: Frame, caller: Attempt) -> bool:
    """Put the frame where this call goes on from, and say whether that is a resume. It blocks."""
    found = load_call(frame)
    if found is None or frame.checkpoint.caller != frame.place.caller:
        _begin(frame, caller, frame.checkpoint if found else None)
        return False
    loader, entry = found
    is_redone = caller.redoes and not frame.checkpoint.jobs and frame.place.role is Role.CALLED
    # A call that asked a person may have acted on their approval, which is good for one execution.
    if is_redone and not any(
        job.questions for each in loader.since_input(entry) for job in loader.jobs(each)
    ):
        _begin(frame, caller, frame.checkpoint if frame.program.checkpointer is True else None)
        return False
    check_nodes_exist(frame)
    store_migrated(frame)
    if caller.job.edited and not pass_edit_down(frame, caller.job, loader, entry):
        *_, start = loader.since_input(entry)
        last_call = loader.log.get(start.parent) if frame.program.checkpointer is True else None
        frame.handed = []
        _begin(frame, caller, loader.load(last_call) if last_call else None)
        return False
    frame.announce("resumed", frame.checkpoint)
    return True


def _begin(frame: Frame, caller: Attempt, before: Checkpoint | None) -> None:
    if frame.input is None or isinstance(frame.input, Command):
        raise InvalidUpdateError(
            f"Node {caller.node.name!r} gave a subgraph {frame.input!r} as input. Give it a state; "
            "a subgraph is resumed through the outermost graph."
        )
    if before is not None:
        frame.checkpoint = before
    start_turn(frame, before, salvage(frame) if before and before.jobs else [])


def _note_call(frame: Frame, caller: Attempt) -> None:
    """Without this record, a reader could not know that the job has a subgraph."""
    assert frame.place.caller is not None
    name = LASTING + frame.place.namespace if frame.program.checkpointer is True else frame.place.caller.call
    if name not in caller.job.called:
        caller.frame.report(caller.checkpoint, caller.job, "called", name)


def _blame_subgraph(caller: Attempt, error: BaseException) -> None:
    while caller.above is not None:
        caller = caller.above
    caller.inner_failures = [*caller.inner_failures, error]


def _as_sole_caller(frame: Frame, work: Flow[None]) -> Flow[None]:
    lasting, namespace, ended = frame.run.lasting, frame.place.namespace, Promise[None]()
    while (running := lasting.setdefault(namespace, (current_scope.get(), ended)))[1] is not ended:
        if running[0] is None or not running[0].cancelled:
            raise GraphDefinitionError(
                f"Subgraph {namespace!r} has checkpointer=True, so it has one state and cannot run "
                "twice at once. Compile it with checkpointer=None to give each call its own."
            )
        yield Wait(running[1])  # An attempt that timed out stops once its blocking code returns.
    try:
        yield from work
    finally:
        left: Checkpoint | None = getattr(frame, "checkpoint", None)
        if left is not None and (log := frame.log) is not None:  # The next call then need not read its past.
            log.subgraphs[namespace] = Recent(log.salt, left.seq, left.at, left.baseline, max(left.chain))
        del lasting[namespace]
        ended.settle()


def load_call(frame: Frame) -> tuple[Loader, CheckpointEntry] | None:
    """Set the frame on this call's latest checkpoint, or else on the last call's on this branch."""
    log, outer = frame.log, frame.outer
    assert log is not None and outer is not None
    log.remember(outer.checkpoint.seq, outer.checkpoint.baseline.trees)
    for entry in log.checkpoints(frame.place.namespace):
        is_this_call = entry.caller == frame.place.caller
        if is_this_call or _is_on_this_branch(log, entry, frame):
            known, left = outer.checkpoint.baseline, log.subgraphs.get(entry.namespace)
            if left is not None and (left.seq, left.at) == (entry.seq, entry.body["at"]):
                known = left.baseline
                log.remember(left.seq, known.trees)
            loader = Loader(log, frame.program, known)
            frame.checkpoint = loader.load(entry)
            if is_this_call and frame.place.role is Role.NODE:
                frame.handed = loader.handed(entry)
            return loader, entry
    return None


def salvage_call(frame: Frame) -> Values | None:
    """The state of an unfinished call, with what its jobs can save. `frame.handed` gets those writes too."""
    if frame.log is None or load_call(frame) is None or frame.checkpoint.caller != frame.place.caller:
        return None
    values = frame.checkpoint.values
    for updates in salvage(frame):
        frame.handed += updates
        values = frame.program.channels.apply(values, [(START, updates)])
    return values


def _is_on_this_branch(log: Log, entry: CheckpointEntry, frame: Frame) -> bool:
    """Whether the root step that made a subgraph's checkpoint leads to the present one."""
    root_step = [entry, *callers(log, entry)][-1]
    while frame.outer is not None and frame.outer.outer is not None:
        frame = frame.outer
    assert frame.outer is not None and frame.place.caller is not None
    if root_step.caller or root_step.seq == frame.place.caller.origin:
        return True
    later = log.get(frame.outer.checkpoint.seq)
    while later is not None and later.seq > root_step.seq:
        earlier = log.get(later.parent)
        if earlier and later.source == "loop" and any(job.id[0] == root_step.seq for job in earlier.jobs):
            return True
        later = earlier
    return later is None
