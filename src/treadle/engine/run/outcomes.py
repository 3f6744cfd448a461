"""From what a node returned to an Outcome: checked writes, and the routes that follow from them."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from treadle.engine.interface.control import ABSENT, END, START, Command, Send
from treadle.engine.program.nodes import Program, Router
from treadle.engine.program.state import WHOLE, Copies, Update, Values, owned, who
from treadle.engine.run.context import Task
from treadle.engine.thread.checkpoint import Outcome
from treadle.errors import InvalidUpdateError, did_you_mean
from treadle.flows import Flow


class Handover(NamedTuple):
    """What a subgraph returns as a node: updates that are already in the engine's form, and Commands."""

    updates: list[Update]
    commands: list[Command[Any]]


def interpret(program: Program, node: str, result: Any, *, has_parent: bool) -> Outcome:
    channels = program.channels
    if isinstance(result, dict):
        return Outcome([channels.as_update(result, node)] if result or WHOLE in channels.keys else [])
    updates: list[Update] = []
    jumps: list[str | Send] = []
    upward: list[Command[Any]] = []
    copies: Copies = {}
    if type(result) is Handover:
        updates, result = list(result.updates), result.commands
    elif not _is_several(result, WHOLE in channels.keys):
        result = [result]
    for part in result:
        if isinstance(part, Send):
            part = Command(goto=part)
        if not isinstance(part, Command):
            part = Command(update=part)
        if part.resume is not ABSENT:
            raise InvalidUpdateError(f"{who(node)} returned Command(resume=...), which is only for input.")
        if part.graph is None:
            pairs = isinstance(part.update, list | tuple) and WHOLE not in channels.keys
            for written in [[pair] for pair in part.update] if pairs else [part.update]:
                if written is not None and (update := channels.as_update(written, node)):
                    updates.append(update)
            jumps += _targets(program, node, _listed(part.goto), copies)
        elif part.graph == Command.PARENT and has_parent:
            upward.append(owned(replace(part, graph=None), copies))
        else:
            raise InvalidUpdateError(
                f"{who(node)} returned Command(graph={part.graph!r}). The only choice is Command.PARENT, "
                "in a graph that runs inside another."
            )
    return Outcome(updates, (), jumps, upward)


def _is_several(result: Any, state_is_whole: bool) -> bool:
    if not isinstance(result, list | tuple):
        return False
    if any(isinstance(part, Command | Send) for part in result):
        return True
    return not state_is_whole and all(part is None or isinstance(part, dict) for part in result)


def conclude(task: Task, outcome: Outcome, values: Values, *, alone: bool) -> Flow[Outcome]:
    """Check a job's writes against the state and add its routes. Routers see its writes and no others."""
    node, program, job = task.node, task.frame.program, task.job
    channels = program.channels
    if job.preview is None and (alone or node.routers or (channels.model and not job.is_sent)):
        writes = [(node.name, outcome.updates)]
        values = channels.apply(values, writes, trial=not alone)
        if channels.model:
            channels.validate(values, writes, fields_only=not alone)
    elif job.preview is not None:
        values = job.preview
    routes: list[str | Send] = [*node.edges]
    for router in () if outcome.upward else node.routers:
        effect = task.effect(router.function, (router.view or program.state).build(values))
        try:
            chosen = effect.fn(*effect.args) if router.inline else (yield effect)
        except Exception as error:
            error.add_note(f"Raised by the router after {node.name!r}.")
            raise
        name = chosen if type(chosen) is str else None
        if router.path_map is not None:
            name = name and router.path_map.get(name)
        if name in program.nodes and name != START:
            routes.append(name)
        else:
            routes += _targets(program, node.name, _listed(chosen), {}, router)
    if alone:
        job.preview = values
    outcome.routes = routes
    return outcome


def _listed(chosen: Any) -> Iterable[Any]:
    return chosen if isinstance(chosen, list | tuple | set | frozenset) else (chosen,)


def _targets(
    program: Program, node: str, chosen: Iterable[Any], copies: Copies, router: Router | None = None
) -> list[str | Send]:
    targets: list[str | Send] = []
    for target in chosen:
        if isinstance(target, Send):
            name, target = target.node, Send(target.node, owned(target.arg, copies))
        else:
            if router is not None and router.path_map is not None:
                target = _mapped(router.path_map, target, node)
            name = target = target.value if isinstance(target, Enum) else target
            if name == END or (name is None and router is None):
                continue
        if not isinstance(name, str) or name not in program.nodes or name == START:
            known = [*list(program.nodes)[1:], END]
            chooser = f"The router after {node!r}" if router else who(node)
            raise InvalidUpdateError(
                f"{chooser} chose {name!r:.80}, which is not a node. {did_you_mean(name, known)}"
            )
        targets.append(target)
    return targets


def _mapped(path_map: dict[Any, str], choice: Any, node: str) -> str:
    try:
        return path_map[choice]
    except (KeyError, TypeError):
        if choice == END:
            return END
        raise InvalidUpdateError(
            f"The router after {node!r} returned {choice!r:.80}, which is not in its path map. "
            f"{did_you_mean(choice, map(str, path_map))}"
        ) from None
