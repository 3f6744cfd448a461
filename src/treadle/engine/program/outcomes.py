"""From what a node returned to an Outcome: its checked writes, and where its Commands lead."""

import warnings
from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any, NamedTuple

from treadle.engine.interface.control import ABSENT, END, START, Command, Send
from treadle.engine.program.nodes import Program, Router
from treadle.engine.program.state import WHOLE, Copies, Update, owned, who
from treadle.errors import InvalidUpdateError, did_you_mean


class Outcome:
    """What a finished job wrote, and where it leads."""

    __slots__ = ("jumps", "routes", "shown", "updates", "upward")

    def __init__(
        self,
        updates: list[Update],
        routes: Sequence[str | Send] = (),
        jumps: Sequence[str | Send] = (),
        upward: Sequence[Command[Any]] = (),
        shown: Update | None = None,
    ) -> None:
        self.updates = updates
        self.routes = routes
        """Where its node's edges and routers lead."""
        self.jumps = jumps
        """Where its Commands lead."""
        self.upward = upward
        """Its Commands for the parent graph."""
        self.shown = shown
        """What streams show in place of its updates, which leave out what the state had. It is not stored."""


class Handover(NamedTuple):
    """What a subgraph returns as a node: updates that are already in the engine's form, and Commands."""

    updates: list[Update]
    commands: list[Command[Any]]
    shown: Update | None = None


def interpret(program: Program, node: str, result: Any, *, has_parent: bool) -> Outcome:
    channels = program.channels
    if isinstance(result, dict):
        return Outcome([channels.as_update(result, node)] if result or WHOLE in channels.keys else [])
    updates: list[Update] = []
    jumps: list[str | Send] = []
    upward: list[Command[Any]] = []
    shown = None
    if type(result) is Handover:
        updates, shown, result = list(result.updates), result.shown, result.commands
    elif not _is_several(result, WHOLE in channels.keys):
        result = [result]
    copies: Copies = {}
    for command in map(_as_command, result):
        if command.resume is not ABSENT:
            raise InvalidUpdateError(f"{who(node)} returned Command(resume=...), which is only for input.")
        if command.graph is None:
            updates += _updates_in(program, node, command.update)
            jumps += targets(program, node, command.goto, copies)
        elif command.graph == Command.PARENT and has_parent:
            upward.append(owned(Command(update=command.update, goto=command.goto), copies))
        else:
            raise InvalidUpdateError(
                f"{who(node)} returned Command(graph={command.graph!r}). The only choice is Command.PARENT, "
                "in a graph that runs inside another."
            )
    return Outcome(updates, (), jumps, upward, shown)


def for_parent(command: Command[Any], child: Program, parent: Program) -> Command[Any]:
    """A Command without the keys that only the child has, so that it may carry the child's whole state."""
    if WHOLE in parent.channels.keys:
        return command
    private = {*child.channels.keys, *child.channels.marks} - parent.channels.keys.keys()

    def less(values: Any, keys: Collection[str]) -> Any:
        return {k: v for k, v in values.items() if k not in keys} if type(values) is dict else values

    def sent(target: Any) -> Any:
        unstorable = child.channels.untracked & private
        return Send(target.node, less(target.arg, unstorable)) if isinstance(target, Send) else target

    goto = [*map(sent, command.goto)] if isinstance(command.goto, list) else sent(command.goto)
    return Command(update=less(command.update, private), goto=goto)


def _is_several(result: Any, state_is_whole: bool) -> bool:
    if not isinstance(result, list | tuple):
        return False
    if any(isinstance(part, Command | Send) for part in result):
        return True
    return not state_is_whole and all(part is None or isinstance(part, dict) for part in result)


def _as_command(part: Any) -> Command[Any]:
    if isinstance(part, Command):
        return part
    return Command(goto=part) if isinstance(part, Send) else Command(update=part)


def _updates_in(program: Program, node: str, update: Any) -> list[Update]:
    """A Command's update may be a list of pairs, which can write one key twice."""
    is_pairs = isinstance(update, list | tuple) and WHOLE not in program.channels.keys
    writes = [[pair] for pair in update] if is_pairs else [update]
    return [*filter(None, (program.channels.as_update(each, node) for each in writes if each is not None))]


def targets(
    program: Program, node: str, chosen: Any, copies: Copies, router: Router | None = None
) -> list[str | Send]:
    """The nodes and Sends that a Command or a router chose, checked. END is left out."""
    found: list[str | Send] = []
    for target in chosen if isinstance(chosen, (list, tuple, set, frozenset)) else (chosen,):
        if isinstance(target, Send):
            name, target = target.node, Send(target.node, owned(target.arg, copies))
        else:
            if router is not None and router.path_map is not None:
                target = _mapped(router.path_map, target, node)
            name = target = target.value if isinstance(target, Enum) else target
            if name == END or (name is None and router is None):
                continue
        if not isinstance(name, str) or name not in program.nodes or name == START:
            _unknown_target(program, f"The router after {node!r}" if router else who(node), name)
        else:
            found.append(target)
    return found


def _unknown_target(program: Program, chooser: str, name: Any) -> None:
    problem = f"{chooser} chose {name!r:.80}, which is not a node"
    hint = did_you_mean(name, [*list(program.nodes)[1:], END])
    if not (program.channels.ignores_unknown and isinstance(name, str)):
        raise InvalidUpdateError(f"{problem}. {hint}").for_lack_of(name)
    warnings.warn(f"{problem}, and is ignored. {hint}", stacklevel=2)


def _mapped(path_map: dict[Any, str], choice: Any, node: str) -> str:
    try:
        return path_map[choice]
    except (KeyError, TypeError):
        if choice == END:
            return END
        raise InvalidUpdateError(
            f"The router after {node!r} returned {choice!r:.80}, which is not in its path map. "
            f"{did_you_mean(choice, map(str, path_map))}"
        ).for_lack_of(choice) from None
