"""How one step's routes plan the next step's jobs."""

from collections.abc import Sequence

from treadle.engine.interface.control import ABSENT, Send
from treadle.engine.program.nodes import Program
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import HANDLED, Job


def plan(program: Program, before: Checkpoint, finished: Sequence[Job], after: Checkpoint) -> None:
    """Give `after` the jobs, join arrivals and deferred nodes that follow from the finished jobs."""
    waits = program.joins or program.deferred or before.deferred
    wanted: dict[str, Job] = {}
    sent: list[Job] = []
    for job in finished:
        assert job.outcome is not None
        for target in job.outcome.jumps:
            _add_job(target, wanted, sent).jumped = True
        for target in job.outcome.routes:
            _add_job(target, wanted, sent)
    if waits:
        wanted = _after_waiting(program, before, finished, after, wanted, bool(sent))
    after.jobs = [*(wanted.values() if len(wanted) < 2 else map(wanted.__getitem__, sorted(wanted))), *sent]


def _add_job(target: str | Send, wanted: dict[str, Job], sent: list[Job]) -> Job:
    if isinstance(target, str):
        return wanted.get(target) or wanted.setdefault(target, Job(target))
    sent.append(job := Job(target.node, target.arg))
    return job


def _after_waiting(
    program: Program,
    before: Checkpoint,
    finished: Sequence[Job],
    after: Checkpoint,
    wanted: dict[str, Job],
    has_sends: bool,
) -> dict[str, Job]:
    """Add the targets of full joins, and hold deferred nodes back until nothing else is left."""
    # A full join and a deferred node are used up by running, and an edit runs nothing.
    ran = {job.node for job in finished if job.arg is ABSENT and job.origin}
    joins = {key: seen for key, seen in before.joins.items() if not _used(program, key, seen, ran)}
    for job in finished:
        for join in () if job.recorded.get(HANDLED) else program.nodes[job.node].joins:
            joins[join.key] = joins.get(join.key, frozenset()) | {job.node}
    after.joins, after.deferred = joins, (before.deferred - ran) | program.deferred.intersection(wanted)
    joined = {program.joins[key].target for key, seen in joins.items() if seen == program.joins[key].sources}
    waiting = after.deferred | (joined & program.deferred)
    ready = {name: wanted.get(name) or Job(name) for name in (wanted.keys() | joined) - waiting}
    return ready if ready or has_sends else {name: Job(name) for name in waiting}


def _used(program: Program, key: str, seen: frozenset[str], ran: set[str]) -> bool:
    join = program.joins[key]
    return join.target in ran and seen == join.sources
