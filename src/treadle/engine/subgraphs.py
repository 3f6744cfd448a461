"""A graph inside a graph: as a node, or called from a node's own code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle.engine.addresses import callers, child_namespace, handed_so_far
from treadle.engine.checkpoint import Checkpoint
from treadle.engine.config import Config, merge
from treadle.engine.context import Frame, Task, running_task, wrapped
from treadle.engine.control import START, Command, Overwrite, Pause
from treadle.engine.inputs import salvage, start_turn
from treadle.engine.journal import Reader, write_progress
from treadle.engine.loop import advance, check_nodes_exist
from treadle.engine.outcomes import Handover, interpret
from treadle.engine.program import FlowNode, Program
from treadle.engine.state import WHOLE, Update, Values, is_overwrite
from treadle.errors import GraphDefinitionError, InvalidUpdateError
from treadle.flows import Flow
from treadle.storage.log import Entry, Log


def nested_frame(task: Task, program: Program, config: Config | None = None) -> Frame:
    """The frame for a task's next call of a graph."""
    outer, node = task.frame, task.node
    if config is None:
        config = merge(program.config, outer.config) if program.config else outer.config
    frame = Frame(outer.run, program, config, task)
    number = task.next_number("graphs")
    call = f"{task.key.replace('|', '/')}{f'#{number}' if number else ''}"
    frame.caller = task.job.origin, task.job.index, call
    frame.path = (*outer.path, node.name)
    frame.stream_path = (*outer.stream_path, child_namespace("", task.job.planned_as, task.id, call))
    if program.checkpointer is True:
        which = f"@{program.name if task.key else ''}{number or ''}" if call else ""
        frame.namespace = "|".join(frame.path) + which.replace("|", "/").replace(":", "/")
        frame.stream_path = tuple(frame.namespace.split("|"))
    else:
        frame.namespace = child_namespace(outer.namespace, task.job.planned_as, task.id, call)
    if program.checkpointer is not False:
        frame.log = outer.log
    frame.context = outer.context
    frame.store = program.store if outer.store is None else outer.store
    frame.cache = program.cache if outer.cache is None else outer.cache
    frame.listeners = tuple(listener for listener in outer.listeners if listener.hears_subgraphs)
    if not call:
        node.subgraph = node.subgraph or program
        node.calls_several |= node.subgraph.nodes is not program.nodes
    return frame


def run_nested(frame: Frame, given: Any) -> Flow[None]:
    """Start the graph, or go on from where this same call left off."""
    return wrapped(frame, _run_nested(frame, given))


def _run_nested(frame: Frame, given: Any) -> Flow[None]:
    log, caller = frame.log, frame.parent
    assert caller is not None
    with _sole_caller(frame):
        before = None
        keeps_state = frame.program.checkpointer is True
        if log and (keeps_state or caller.job.origin <= log.lease.head or frame.namespace in log.namespaces):
            yield from frame.commit(now=frame.namespace in log.namespaces)
            before = yield from log.saver._perform(_load, frame)
        resumed = before is not None and before.caller == frame.caller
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
            salvaged = (
                (yield from log.saver._perform(salvage, frame)) if log and before and before.jobs else []
            )
            start_turn(frame, given, before, salvaged)
            if log and frame.caller and (call := frame.caller[2]) and not keeps_state:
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


@contextmanager
def _sole_caller(frame: Frame) -> Iterator[None]:
    if frame.program.checkpointer is not True or frame.log is None:
        yield
        return
    run = frame.run
    with run.lock:
        if frame.namespace in run.lasting:
            raise GraphDefinitionError(
                f"Subgraph {frame.namespace!r} has checkpointer=True, so it has one state and cannot run "
                "twice at once. Compile it with checkpointer=None to give each call its own."
            )
        run.lasting.add(frame.namespace)
    try:
        yield
    finally:
        run.lasting.discard(frame.namespace)


def _load(frame: Frame) -> Checkpoint | None:
    """Set the frame on this call's latest checkpoint, or else on the last call's on this branch."""
    log, caller = frame.log, frame.parent
    assert log is not None and caller is not None
    log.remember(caller.checkpoint.seq, caller.checkpoint.baseline.trees)
    for entry in log.scan(frame.namespace):
        is_this_call = tuple(entry["up"]) == frame.caller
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
    assert outermost.caller is not None
    if "up" in root_step or root_step["seq"] == outermost.caller[0]:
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


class SubgraphNode(FlowNode):
    """A compiled graph as a node. It hands the parent its writes, not its whole state."""

    def __init__(self, program: Program) -> None:
        self.program = program
        actions = [node.action for node in program.nodes.values() if isinstance(node.action, FlowNode)]
        self._salvages = any(action._salvages for action in actions)
        self.destinations = [
            name for action in actions for name in action.destinations if name not in program.nodes
        ]

    def _flow(self, state: Any, task: Task) -> Flow[Handover]:
        frame = nested_frame(task, self.program)
        frame.handed = []
        yield from run_nested(frame, self._given(state, task) if self.program.checkpointer is True else state)
        updates = self._hand_over(task, frame.handed, frame.checkpoint.values, frame.upward)
        return Handover(updates, list(frame.upward))

    def _given(self, state: Any, task: Task) -> Any:
        """A child that keeps its state must not add the parent's total to its copy. Messages have ids."""
        own, parent = self.program.channels, task.frame.program.channels
        if WHOLE in own.keys or task.job.is_sent:
            return state
        totals = {
            key for key in parent.reducers if not hasattr(own.reducers.get(key), "prepare")
        } & own.reducers.keys()
        return {
            key: Overwrite(value) if key in totals else value
            for key, value in own.as_dict(state, START).items()
        }

    def _salvage(self, state: Any, recorded: dict[str, Any], task: Task) -> Handover | None:
        frame = nested_frame(task, self.program)
        frame.handed = []
        if frame.log is None or (checkpoint := _load(frame)) is None or checkpoint.caller != frame.caller:
            return None
        values = checkpoint.values
        for updates in salvage(frame):
            frame.handed += updates
            values = self.program.channels.apply(values, [(task.node.name, updates)])
        return Handover(self._hand_over(task, frame.handed, values), [])

    def _hand_over(
        self, task: Task, updates: list[Update], values: Values, upward: Sequence[Command[Any]] = ()
    ) -> list[Update]:
        """Where both graphs reduce a key, the parent replays each write; else it gets the last value."""
        parent, reduced = task.frame.program.channels, self.program.channels.reducers
        if WHOLE in parent.keys and WHOLE not in values:
            return [{WHOLE: self.program.output.pick(values)}]
        if WHOLE in values and WHOLE not in parent.keys:
            return [parent.as_update(values[WHOLE], task.node.name)] if updates else []
        shared = parent.keys.keys() & self.program.output.keys
        final: Update = {}
        for update in updates:
            for key in update:
                if key not in shared:
                    continue
                if key not in reduced or key not in parent.reducers:
                    final.setdefault(key, values[key])
                if key in parent.reducers and is_overwrite(update[key]):
                    final[key] = Overwrite(values[key])
        replayed_keys = shared - final.keys()
        # The child's Commands come after its writes, though the parent applies them all in one step.
        for update in (
            interpret(task.frame.program, task.node.name, list(upward), has_parent=True).updates
            if upward
            else ()
        ):
            for key in final.keys() & update.keys():
                if key in parent.reducers and type(final[key]) is Overwrite and not is_overwrite(update[key]):
                    later = [(task.node.name, [{key: update[key]}])]
                    final[key] = Overwrite(parent.apply({key: final[key].value}, later)[key])
                elif key not in parent.reducers or is_overwrite(update[key]):
                    del final[key]
        replayed = [{key: update[key] for key in update if key in replayed_keys} for update in updates]
        return [parent.as_update(u.get(WHOLE, u), task.node.name) for u in (*replayed, final) if u]


def calling_task(config: Any) -> Task | None:
    """The task from which a graph is being called, if any."""
    task = running_task.get() or getattr(config, "task", None)
    return None if task is None or task.ended else task
