"""Finishing a job's Outcome: checking its writes against the state, and asking its node's routers."""

from treadle.engine.interface.control import ABSENT, END, START, Send
from treadle.engine.program.outcomes import Outcome, targets
from treadle.engine.program.state import Values
from treadle.engine.run.attempt import Attempt
from treadle.flows import Flow

_PLAIN_CHOICES = frozenset({str, bool, type(None)})


def with_own_writes(task: Attempt, outcome: Outcome, values: Values, *, alone: bool) -> Values:
    """The state after this job's writes and no others, which is what its routers see."""
    if task.node.action is None and task.job.arg is not ABSENT and outcome.updates:
        outcome.updates = task.frame.as_input(values, task.job.arg)
    channels, writes = task.frame.program.channels, [(task.node.name, outcome.updates)]
    values = channels.apply(values, writes, task.checkpoint.grown if alone else None)
    if channels.model:
        channels.validate(values, writes, fields_only=not alone)
    return values


def route(task: Attempt, values: Values) -> Flow[list[str | Send]]:
    """Where the node's edges and routers lead."""
    work = _route(task, values)
    for wrapper in task.frame.setup.middleware[::-1]:
        work = wrapper.wrap_router(task, work)
    return work


def _route(task: Attempt, values: Values) -> Flow[list[str | Send]]:
    node, program = task.node, task.frame.program
    routes: list[str | Send] = [*node.edges]
    for router in node.routers:
        function = router.function
        state = (router.view or program.state).build(values, function)
        try:
            if function.wants:
                effect = task.effect(function, state)
                chosen = effect() if router.inline else (yield effect)
            else:
                chosen = function.fn(state) if router.inline else (yield function.effect(function.fn, state))
        except Exception as error:
            error.add_note(f"Raised by the router after {node.name!r}.")
            raise
        name = chosen if type(chosen) is str else None
        if router.path_map is not None and type(chosen) in _PLAIN_CHOICES:
            name = router.path_map.get(chosen)
        if name in program.nodes and name != START:
            routes.append(name)
        elif name != END:
            routes += targets(program, node.name, chosen, {}, router)
    return routes
