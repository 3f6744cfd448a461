"""The seam between accepting runs and executing them."""

from collections.abc import AsyncIterator
from typing import Protocol

from treadle.server.service.crons import Crons
from treadle.server.service.parts import Part
from treadle.server.service.tables.runs import Run


class Runner(Protocol):
    """Has the `Executor` attempt each accepted run, and record the outcome, until the run has ended.

    The runs of a thread go one at a time, in the order in which they were submitted; a delayed one joins
    the line when it is due. The run table holds what a run is and how it ended, so a runner need carry only
    ids, and the parts of streams.
    """

    @property
    def crons(self) -> Crons | None:
        """None if it cannot start runs on a schedule."""

    async def start(self) -> None:
        """Take up the unfinished runs in the table, among them any that were never submitted."""

    async def submit(self, run: Run) -> None:
        """Queue a run that has just been added to the table."""

    async def cancel(self, run: Run) -> None:
        """Stop a run that the table has marked as cancelled. Do not wait for it."""

    def follow(self, run: Run, after: int) -> AsyncIterator[list[Part]]:
        """Batches of the run's parts after an id (0 for all), until the run has ended or `stop` is called.

        A gap stands for parts that are not to be had. An empty batch comes every few quiet seconds.
        """

    async def stop(self) -> None:
        """Leave unfinished runs for a later process, and end every `follow`. It may be called again."""
