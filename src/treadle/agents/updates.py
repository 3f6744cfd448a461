"""The Commands that tools and hooks return, as part of one node's result.

The engine refuses two writes to one plain key in a step, as it cannot know which should win. Within one
node the order is known, so writes are folded here.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from treadle.graph import END, Command, Overwrite, Task, isolated

JUMPS = ("model", "tools", END)
"""Where a hook or a tool can send an agent."""

Reducers = Mapping[str, Callable[[Any, Any], Any]]


def in_order(commands: Sequence[Command[Any]], task: Task) -> list[Command[Any]]:
    """Commands that together do what these would do one after another."""
    if len(commands) < 2:
        return list(commands)
    call = task.graph_call
    outer: Reducers = call.caller.graph_call.graph.reducers if call.caller else {}
    folded: list[Command[Any]] = []
    for command in commands:
        if isinstance(update := _as_dict(command.update), dict):
            earlier = [
                each.update for each in folded if each.graph == command.graph and type(each.update) is dict
            ]
            reducers = call.graph.reducers if command.graph is None else outer
            update = {key: _after(earlier, key, write, reducers) for key, write in update.items()}
            command = replace(command, update=update)
        folded.append(command)
    return folded


def _as_dict(update: Any) -> Any:
    """A list of pairs is an update too."""
    is_pairs = isinstance(update, list | tuple) and all(type(p) is tuple and len(p) == 2 for p in update)
    return dict(update) if is_pairs and len(dict(update)) == len(update) > 0 else update


def _after(earlier: list[dict[str, Any]], key: str, write: Any, reducers: Reducers) -> Any:
    """What to write in place of `write`. The earlier writes that it makes void are taken out."""
    if key in reducers and not isinstance(write, Overwrite):
        overwritten = next((each for each in earlier if isinstance(each.get(key), Overwrite)), None)
        if overwritten is None:
            return write
        write = Overwrite(reducers[key](isolated(overwritten[key].value), write))
    for update in earlier:
        update.pop(key, None)
    return write


def state_after(state: Any, commands: Sequence[Command[Any]], task: Task) -> Any:
    """The state that a node was given, as it will be once these Commands are applied."""
    own = [replace(command, goto=()) for command in commands if command.graph is None and command.update]
    if not own:
        return state
    values, before = task.preview(in_order(own, task)), task.values
    changed = {key: isolated(value) for key, value in values.items() if value is not before.get(key)}
    if isinstance(state, dict):
        return {**state, **changed}
    state = copy(state)
    for key in filter(lambda key: hasattr(state, key), changed):
        object.__setattr__(state, key, changed[key])
    return state


def without_jumps(result: list[Any], task: Task) -> list[Any]:
    """Take the jumps out of a node's result and leave them for its router, which knows the agent's hooks."""
    parts, jumps = [], []
    for part in result:
        if isinstance(part, Command) and part.graph is None and part.goto:
            targets: Any = part.goto if isinstance(part.goto, list | tuple) else [part.goto]
            jumps += [target for target in targets if target in JUMPS]
            part = replace(part, goto=[target for target in targets if target not in JUMPS])
        parts.append(part)
    if jumps:
        task.graph_call.scratch.setdefault(JUMPS, {})[task.job_id] = END if END in jumps else jumps[-1]
    return parts


def take_jump(task: Task) -> str | None:
    jumps: dict[object, str] | None = task.graph_call.scratch.get(JUMPS)
    return jumps.pop(task.job_id, None) if jumps else None
