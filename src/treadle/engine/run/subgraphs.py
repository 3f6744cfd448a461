"""Running a graph inside a task, whether it is the node itself or is called from the node's code."""

from typing import Any, cast

from treadle.engine.interface.config import Config, merge
from treadle.engine.interface.control import Command, Pause
from treadle.engine.interface.current import current_task
from treadle.engine.observe.listeners import equip
from treadle.engine.program.nodes import Program
from treadle.engine.run.context import Frame, Task, wrapped
from treadle.engine.run.inputs import salvage, start_turn
from treadle.engine.run.loop import advance, check_nodes_exist
from treadle.engine.thread.addresses import callers, child_namespace, handed_so_far
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.journal import Reader, write_progress
from treadle.errors import GraphDefinitionError, InvalidUpdateError
from treadle.flows import Flow, Promise, Wait
from treadle.flows.scope import current_scope
from treadle.storage.log.reader import Entry, Log


def nested_frame(task: Task, program: Program, config: Config | None = None) -> Frame:
    """The frame for a task's next call of a graph."""
    outer, node = task.frame, task.node
    if config is None:
        config = merge(program.config, outer.config) if program.config else outer.config
    frame = Frame(outer.run, program, config, task)
    number = task.next_number("graphs")
    call = f"{task.key.replace('|', '/')}{f'#{number}' if number else ''}"
    frame.up = task.job.origin, task.job.index, call
    frame.path = (*outer.path, node.name)
    frame.stored_path = (*outer.stored_path, outer.program.first_name_of(node.name))
    frame.stream_path = (*outer.stream_path, child_namespace("", task.job.planned_as, task.id, call))
    if program.checkpointer is True:
        which = f"@{program.name if task.key else ''}{number or ''}" if call else ""
        frame.namespace = "|".join(frame.stored_path) + which.replace("|", "/").replace(":", "/")
        frame.stream_path = tuple(frame.namespace.split("|"))
    else:
        frame.namespace = child_namespace(outer.namespace, task.job.planned_as, task.id, call)
    if program.checkpointer is not False:
        frame.log = outer.log
    frame.context = outer.context
    frame.store = program.store if outer.store is None else outer.store
    frame.cache = program.cache if outer.cache is None else outer.cache
    frame.listeners = tuple(listener for listener in outer.listeners if listener.hears_subgraphs)
    frame.middleware = tuple(wrapper for wrapper in outer.middleware if wrapper in outer.inherited)
    frame.inherited, frame.watchers = frame.middleware, outer.watchers
    if not call:
        node.subgraph = node.subgraph or program
        node.calls_several |= node.subgraph.nodes is not program.nodes
    return frame


def run_nested(frame: Frame, given: Any) -> Flow[None]:
    """Start the graph, or go on from where this same call left off."""
    frame.input = given
    equip(frame, frame.program.observers, frame.program.middleware)
    work = _run_nested(frame, given)
    keeps_state = frame.program.checkpointer is True and frame.log is not None
    return wrapped(frame, _as_sole_caller(frame, work) if keeps_state else work)


def _run_nested(frame: Frame, given: Any) -> Flow[None]:
    log, caller = frame.log, frame.parent
    assert caller is not None
    before = None
    keeps_state = frame.program.checkpointer is True
    if log and (keeps_state or caller.job.origin <= log.lease.head or frame.namespace in log.namespaces):
        yield from frame.commit(now=frame.namespace in log.namespaces)
        before = yield from log.saver._perform(load_call, frame)
    resumed = before is not None and before.caller == frame.up
    if resumed and before and not before.jobs and caller.job.redo and frame.handed is None:
        resumed, before, frame.upward = False, before if keeps_state else None, ()
    if resumed:
        check_nodes_exist(frame)
        frame.announce("resumed", before)
    elif given is None or isinstance(given, Command):
        raise InvalidUpdateError(
            f"Node {caller.node.name!r} gave a subgraph {given!r} as input. Give it a state; "
            "a subgraph is resumed through the outermost graph."
        )
    else:
        salvaged = (yield from log.saver._perform(salvage, frame)) if log and before and before.jobs else []
        start_turn(frame, given, before, salvaged)
        if log and frame.up and (call := frame.up[2]) and not keeps_state:
            write_progress(log, caller.checkpoint, caller.job, "called", call, "a call's name")
    try:
        yield from advance(frame, resumed=resumed)
    except (Exception, Pause) as error:
        error.__dict__["_from_subgraph"] = True
        if frame.listeners:
            yield from frame.commit()
            frame.deliver()
        raise
    if frame.listeners or frame.handed is None:  # As a node, it is committed with its job's outcome.
        yield from frame.commit()
        frame.deliver()


def _as_sole_caller(frame: Frame, work: Flow[None]) -> Flow[None]:
    lasting, ended = frame.run.lasting, Promise[None]()
    while (running := lasting.setdefault(frame.namespace, (current_scope.get(), ended)))[1] is not ended:
        if running[0] is None or not running[0].cancelled:
            raise GraphDefinitionError(
                f"Subgraph {frame.namespace!r} has checkpointer=True, so it has one state and cannot run "
                "twice at once. Compile it with checkpointer=None to give each call its own."
            )
        yield Wait(running[1])  # An attempt that timed out stops once its blocking code returns.
    try:
        yield from work
    finally:
        del lasting[frame.namespace]
        ended.settle()


def load_call(frame: Frame) -> Checkpoint | None:
    """Set the frame on this call's latest checkpoint, or else on the last call's on this branch."""
    log, caller = frame.log, frame.parent
    assert log is not None and caller is not None
    log.remember(caller.checkpoint.seq, caller.checkpoint.baseline.trees)
    for entry in log.scan(frame.namespace):
        is_this_call = tuple(entry["up"]) == frame.up
        if is_this_call or _is_on_this_branch(log, entry, frame):
            reader = Reader(log, frame.program, caller.checkpoint.baseline)
            frame.checkpoint = reader.checkpoint(entry)
            if is_this_call:
                frame.upward = reader.part(entry, "upward")
                if frame.handed is not None:
                    frame.handed = handed_so_far(reader, entry)
            return frame.checkpoint
    return None


def _is_on_this_branch(log: Log, entry: Entry, frame: Frame) -> bool:
    """Whether the root step that made a subgraph's checkpoint leads to the present one."""
    root_step = [entry, *callers(log, entry)][-1]
    *_, outermost, root = frame.outward()
    assert outermost.up is not None
    if "up" in root_step or root_step["seq"] == outermost.up[0]:
        return True
    later = log.get(root.checkpoint.seq)
    while later is not None and later["seq"] > root_step["seq"]:
        earlier = log.get(later.get("parent", 0))
        if earlier is not None and later["source"] == "loop":
            carried = [job["of"][0] for job in earlier.get("next", ()) if type(job) is dict and "of" in job]
            if root_step["seq"] in (earlier["seq"], *carried):
                return True
        later = earlier
    return later is None


def calling_task(config: Any) -> Task | None:
    """The task from which a graph is being called, if any."""
    task = cast(Task | None, current_task(config))
    return None if task is None or task.ended else task
