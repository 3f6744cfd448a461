"""A compiled graph as a node. It hands the parent its writes, and not its whole state.

Its state began as a copy of the parent's, so handing all of it back through the parent's reducers would
count the parent's part twice. A ported graph asks for just that, as its code was written for it.
"""

from collections.abc import Sequence
from itertools import takewhile, zip_longest
from typing import Any

from treadle.engine.interface.control import ABSENT, START, Command, Overwrite
from treadle.engine.interface.task import FlowNode, Task
from treadle.engine.program.nodes import Program
from treadle.engine.program.outcomes import Handover, interpret
from treadle.engine.program.state import WHOLE, Reducer, Update, Values, is_overwrite
from treadle.engine.program.state.validation import is_same
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.subgraphs import nested_frame, run_nested, salvage_call
from treadle.engine.thread.places import Role
from treadle.flows import Flow


class SubgraphNode(FlowNode):
    def __init__(self, program: Program) -> None:
        self.program = program
        self.destinations = program.parent_destinations
        actions = (node.action for node in program.nodes.values())
        self.salvages = any(isinstance(action, FlowNode) and action.salvages for action in actions)

    def flow(self, state: Any, task: Task) -> Flow[Handover]:
        assert isinstance(task, Attempt)
        program = self.program
        frame = nested_frame(task, program, Role.NODE)
        keeps_totals = program.checkpointer is True and not _takes_output(task)
        frame.input = self._given(state, task) if keeps_totals else state
        if program.observers or program.middleware:
            frame.equip(program.observers, program.middleware, of_run=False)
        yield from run_nested(frame)
        return self._hand_over(task, frame.handed, frame.checkpoint.values, frame.checkpoint.upward)

    def salvage(self, state: Any, task: Task) -> Handover | None:
        assert isinstance(task, Attempt)
        frame = nested_frame(task, self.program, Role.NODE)
        values = salvage_call(frame)
        return None if values is None else self._hand_over(task, frame.handed, values, ())

    def _given(self, state: Any, task: Attempt) -> Any:
        """A child that keeps its state must not add the parent's total to its copy. Messages have ids."""
        own, parent = self.program.channels, task.frame.program.channels
        if WHOLE in own.keys or task.job.is_sent:
            return state
        totals = {key for key, reducer in own.reducers.items() if not _is_idempotent(reducer)}
        given = own.as_dict(dict(state) if isinstance(state, dict) else state, START)
        return given | {key: Overwrite(given[key]) for key in totals & parent.reducers.keys() & given.keys()}

    def _hand_over(
        self, task: Attempt, updates: list[Update], values: Values, upward: Sequence[Command[Any]]
    ) -> Handover:
        program, name = task.frame.program, task.node.name
        if _takes_output(task) and (
            upward or WHOLE not in {*program.channels.keys, *self.program.channels.keys}
        ):
            return Handover([], list(upward)) if upward else self._output(task, updates, values)
        if (WHOLE in program.channels.keys) != (WHOLE in self.program.channels.keys):
            output = self.program.output.pick(values)
            return Handover([program.channels.as_update(output, name)] if updates else [], list(upward))
        commanded = _by_key(interpret(program, name, list(upward), has_parent=True).updates) if upward else {}
        handed = {
            key: self._writes_for(task, key, writes, values[key], commanded.get(key, []))
            for key, writes in _by_key(updates).items()
            if key in program.channels.keys and key in self.program.output.keys and key in values
        }
        rows = (zip(handed, row, strict=True) for row in zip_longest(*handed.values(), fillvalue=ABSENT))
        updates = [{key: write for key, write in row if write is not ABSENT} for row in rows]
        return Handover([program.channels.as_update(u.get(WHOLE, u), name) for u in updates], list(upward))

    def _output(self, task: Attempt, updates: list[Update], values: Values) -> Handover:
        """The child's output. What would change nothing in the parent is shown, but not stored again."""
        channels, written = task.frame.program.channels, _by_key(updates)
        output = {
            key: values[key] for key in self.program.output.keys if key in values and key in channels.keys
        }
        update = {}
        for key, final in output.items():
            reducer, current = channels.reducers.get(key), task.values.get(key, ABSENT)
            if _is_idempotent(reducer) and isinstance(current, list) and isinstance(final, list):
                update[key] = final[len([*takewhile(bool, map(is_same, current, final))]) :]
            elif reducer is not None or key in written or not is_same(current, final):
                update[key] = final
        return Handover([channels.as_update(update, task.node.name)] if output else [], [], output)

    def _writes_for(
        self, task: Attempt, key: str, writes: list[Any], final: Any, commanded: list[Any]
    ) -> list[Any]:
        """What the parent gets for one key. `commanded` comes later, but is applied in the same step."""
        reducer = task.frame.program.channels.reducers.get(key)
        if reducer is None:
            return [] if commanded else [final]
        if any(map(is_overwrite, commanded)):
            return []
        if any(map(is_overwrite, writes)):
            return self._overwritten(task, key, final, commanded)
        if key not in self.program.channels.reducers:
            return [final]
        return reducer.adapt(task.values.get(key), writes) if isinstance(reducer, Reducer) else writes

    def _overwritten(self, task: Attempt, key: str, final: Any, commanded: list[Any]) -> list[Any]:
        """The child replaced its own value. That replaces only as much of the parent's as the child had."""
        job, channels, name = task.job, task.frame.program.channels, task.node.name
        if job.is_sent:
            given = job.arg.get(key, ABSENT) if isinstance(job.arg, dict) else getattr(job.arg, key, ABSENT)
        else:
            given = task.values.get(key, ABSENT) if key in task.node.view.keys else ABSENT
        if given is ABSENT or key not in self.program.input.keys:
            return [final]
        if isinstance(given, list) and isinstance(final, list) and is_same(given, final[: len(given)]):
            added = final[len(given) :]
            if is_same(channels.apply({key: given}, [(name, [{key: added}])])[key], final):
                return [added]
        if job.is_sent:  # Its siblings write to the same key.
            return [final]
        return [Overwrite(channels.apply({key: final}, [(name, [{key: write} for write in commanded])])[key])]


def _takes_output(task: Attempt) -> bool:
    return any(wrapper.takes_subgraph_output for wrapper in task.frame.program.middleware)


def _is_idempotent(reducer: object) -> bool:
    return isinstance(reducer, Reducer) and reducer.idempotent


def _by_key(updates: list[Update]) -> dict[str, list[Any]]:
    writes: dict[str, list[Any]] = {}
    for update in updates:
        for key, write in update.items():
            writes.setdefault(key, []).append(write)
    return writes
