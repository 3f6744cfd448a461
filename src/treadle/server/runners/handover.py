"""Telling a run that has failed from one that needs other code than this process has.

During a deploy, old and new code serve one database. A thread may have had a migration that this process
does not know, or wait at a node that it lacks, or the run may be sent to such a node on its way. That may
come out only deep in a subgraph, so the run is simply tried, and judged by its error. The engine has stored
all that was done until then, and another process goes on from there.

A name that no process ever served is a mistake, and fails at once. As nobody can know whether the right code
will come, a run is passed on for a limited time, and then fails with its own error.
"""

from collections.abc import Iterator
from time import monotonic

from treadle.errors import GraphDefinitionError, ThreadVersionError, TreadleError
from treadle.server.service.execution import Executor, Outcome
from treadle.server.service.log import logger
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.sql import Query, off_loop

_ADD = "INSERT INTO treadle_served_nodes VALUES (:graph, :node) ON CONFLICT DO NOTHING"
_LIST = "SELECT node FROM treadle_served_nodes WHERE graph = :graph"
_REMEMBERED = 10_000


class Handover:
    def __init__(self, executor: Executor) -> None:
        self._catalog = executor.catalog
        self._database = executor.runs.database
        self._seconds = executor.limits.handover_seconds
        self._deadlines: dict[str, float] = {}

    def announce(self) -> None:
        """Tell other processes which nodes this one has. It blocks."""
        new = [
            {"graph": graph, "node": node}
            for graph in sorted(self._catalog.graphs)
            for node in sorted(self._own_nodes(graph) - self._served_nodes(graph))
        ]

        def add(query: Query) -> None:
            for values in new:
                query(_ADD, values)

        if new:
            self._database.transact(add)

    def has_declined(self, run_id: str) -> bool:
        """Whether this process has passed the run on, and need not try it again yet."""
        return monotonic() < self._deadlines.get(run_id, -float("inf"))

    async def declines(self, run: Run, outcome: Outcome) -> bool:
        """Whether the attempt's outcome is one to pass the run on for, and not to record."""
        if not isinstance(outcome, Exception) or not await off_loop(self._needs_other_code, run, outcome):
            return False
        if run.run_id not in self._deadlines:
            logger.warning("Run %s needs other code than this process has: %s", run.run_id, outcome)
            if len(self._deadlines) >= _REMEMBERED:
                del self._deadlines[next(iter(self._deadlines))]
            self._deadlines[run.run_id] = monotonic() + self._seconds
        return self.has_declined(run.run_id)

    def _needs_other_code(self, run: Run, outcome: Exception) -> bool:
        for error in _causes(outcome, set()):
            if isinstance(error, ThreadVersionError):
                return True
            if isinstance(error, TreadleError) and error.missing_node is not None:
                elsewhere = self._served_nodes(run.graph) - self._own_nodes(run.graph)
                # A GraphDefinitionError is about a node that the log or an accepted request names.
                return isinstance(error, GraphDefinitionError) or error.missing_node in elsewhere
        return False

    def _own_nodes(self, graph: str) -> set[str]:
        return {node for inner in self._catalog.info(graph).walk() for node in inner.nodes}

    def _served_nodes(self, graph: str) -> set[str]:
        return {node for (node,) in self._database.query(_LIST, {"graph": graph})}


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """A node may raise an error of its own from that of a graph which it called."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for inner in (error.__cause__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())):
            yield from _causes(inner, seen)
