"""A compiled graph as a node. It hands the parent its writes, not its whole state."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from treadle.engine.interface.control import ABSENT, START, Command, Overwrite
from treadle.engine.interface.task import FlowNode
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE, Reducer, Update, Values, is_overwrite
from treadle.engine.run.context import Task
from treadle.engine.run.inputs import salvage
from treadle.engine.run.outcomes import Handover, interpret
from treadle.engine.run.subgraphs import load_call, nested_frame, run_nested
from treadle.flows import Flow


class SubgraphNode(FlowNode):
    def __init__(self, program: Program) -> None:
        self.program = program
        actions = [node.action for node in program.nodes.values() if isinstance(node.action, FlowNode)]
        self.salvages = any(action.salvages for action in actions)
        self.destinations = [
            name for action in actions for name in action.destinations if name not in program.nodes
        ]

    def flow(self, state: Any, task: Any) -> Flow[Handover]:
        frame = nested_frame(task, self.program)
        frame.handed = []
        yield from run_nested(frame, self._given(state, task) if self.program.checkpointer is True else state)
        return self._hand_over(task, frame.handed, frame.checkpoint.values, frame.upward)

    def salvage(self, state: Any, task: Any) -> Handover | None:
        frame = nested_frame(task, self.program)
        frame.handed = []
        if frame.log is None or (checkpoint := load_call(frame)) is None or checkpoint.caller != frame.up:
            return None
        values = checkpoint.values
        for updates in salvage(frame):
            frame.handed += updates
            values = self.program.channels.apply(values, [(task.node.name, updates)])
        return self._hand_over(task, frame.handed, values, ())

    def _given(self, state: Any, task: Task) -> Any:
        """A child that keeps its state must not add the parent's total to its copy. Messages have ids."""
        own, parent = self.program.channels, task.frame.program.channels
        if WHOLE in own.keys or task.job.is_sent:
            return state
        totals = {
            key for key, how in own.reducers.items() if not (isinstance(how, Reducer) and how.idempotent)
        }
        given = own.as_dict(state, START)
        return given | {key: Overwrite(given[key]) for key in totals & parent.reducers.keys() & given.keys()}

    def _hand_over(
        self, task: Task, updates: list[Update], values: Values, upward: Sequence[Command[Any]]
    ) -> Handover:
        program, name = task.frame.program, task.node.name
        if (WHOLE in program.channels.keys) != (WHOLE in self.program.channels.keys):
            output = self.program.output.pick(values)
            return Handover([program.channels.as_update(output, name)] if updates else [], list(upward))
        commanded = _by_key(interpret(program, name, list(upward), has_parent=True).updates) if upward else {}
        handed = {
            key: self._writes_for(task, key, writes, values[key], commanded.get(key, []))
            for key, writes in _by_key(updates).items()
            if key in program.channels.keys and key in self.program.output.keys
        }
        rows = (zip(handed, row, strict=True) for row in zip_longest(*handed.values(), fillvalue=ABSENT))
        updates = [{key: write for key, write in row if write is not ABSENT} for row in rows]
        return Handover([program.channels.as_update(u.get(WHOLE, u), name) for u in updates], list(upward))

    def _writes_for(
        self, task: Task, key: str, writes: list[Any], final: Any, commanded: list[Any]
    ) -> list[Any]:
        """What the parent gets for one key. `commanded` comes later, but is applied in the same step."""
        channels = task.frame.program.channels
        if key not in channels.reducers:
            return [] if commanded else [final]
        if any(map(is_overwrite, commanded)):
            return []
        if any(map(is_overwrite, writes)):
            later = [(task.node.name, [{key: write} for write in commanded])]
            return [Overwrite(channels.apply({key: final}, later)[key])]
        if key not in self.program.channels.reducers:
            return [final]
        reducer = channels.reducers[key]
        return (
            reducer.adapt(task.checkpoint.values.get(key), writes) if isinstance(reducer, Reducer) else writes
        )


def _by_key(updates: list[Update]) -> dict[str, list[Any]]:
    writes: dict[str, list[Any]] = {}
    for update in updates:
        for key, write in update.items():
            writes.setdefault(key, []).append(write)
    return writes
