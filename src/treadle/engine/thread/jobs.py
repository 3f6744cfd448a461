"""A job: one planned run of a node, and the states that it goes through.

A job changes only by `advance`, whether the move happens now or is being read back from the log. So a job
that was loaded in a new process is the same as one that never left this one.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from types import MappingProxyType
from typing import Any

from treadle.engine.interface.control import ABSENT, START, Interrupt
from treadle.engine.program.outcomes import Outcome
from treadle.engine.program.state import Update
from treadle.storage.log.entries import JobId


class Status(StrEnum):
    PLANNED = "planned"
    """It has not stopped yet, though it may have recorded some calls."""
    PAUSED = "paused"
    FAILED = "failed"
    FINISHED = "finished"
    """Its writes wait for the end of the step."""
    APPLIED = "applied"
    """It finished, and an edit has put its writes in the state already."""


PLANNED, PAUSED, FAILED, FINISHED, APPLIED = Status

HANDLED = "!failure"
"""The key under which a job records the failure that its node's error handler has taken over."""

_ENDINGS = {"writes": FINISHED, "paused": PAUSED, "error": FAILED}
# The status after each move. A move that a status does not list cannot happen there, and is ignored.
_MOVES: Mapping[Status, Mapping[str, Status]] = {
    PLANNED: {**_ENDINGS, "result": PLANNED, "called": PLANNED},
    PAUSED: {**_ENDINGS, "result": PAUSED, "called": PAUSED, "answers": PAUSED},
    FAILED: {**_ENDINGS, "result": FAILED, "called": FAILED, "answers": FAILED},
    # Writes that clash with a sibling's are taken back by an error.
    FINISHED: {"error": FAILED, "applied": APPLIED},
    APPLIED: {},
}


_NOTHING: Mapping[str, Any] = MappingProxyType({})
_NO_KEYS = frozenset[str]()


class Job:
    __slots__ = (
        *("answers", "arg", "called", "doubts", "edited", "error", "index", "jumped", "node", "origin"),
        *("outcome", "planned_as", "questions", "recorded", "status"),
    )

    def __init__(self, node: str, arg: Any = ABSENT) -> None:
        # What was planned. A job is known by `origin` and `index` for as long as it is unfinished.
        self.node = self.planned_as = node  # They differ if the node has been renamed since.
        self.arg = arg
        self.origin = 0
        """The checkpoint that planned it. An edit carries it into a later one, with its progress."""
        self.index = 0
        self.jumped = False
        """A Command chose it, and not an edge or a router."""
        self.edited = _NO_KEYS
        """The keys that were edited since it began, which the subgraphs that it called have yet to see."""
        self.doubts = False
        """An edit from above has reached it, so an answer counts only if its question is still the same."""

        # What it has done.
        self.status = PLANNED
        self.outcome: Outcome | None = None
        self.error: BaseException | str | None = None
        self.questions: tuple[Interrupt, ...] = ()
        self.answers = _NOTHING
        self.recorded: dict[str, Any] = {}
        self.called: tuple[str, ...] = ()
        """The names of its calls of graphs."""

    def advance(self, move: str, value: Any = None, key: str = "") -> None:
        status = _MOVES[self.status].get(move)
        if status is None:
            return
        if move == "writes":
            self.outcome, self.error = value, None
        elif move == "result":
            self.recorded[key] = value
            return
        elif move == "called":
            self.called += (value,)
            return
        elif move == "paused":  # A question that is asked again has had its answer refused.
            asked = {question.id for question in value}
            self.answers = {id: answer for id, answer in self.answers.items() if id not in asked}
            self.questions, self.error = tuple(value), None
        elif move == "answers":
            self.answers = {**self.answers, **value}
        elif move == "error":
            self.outcome, self.error = None, value
        self.status = status

    @property
    def id(self) -> JobId:
        return self.origin, self.index

    @property
    def open_questions(self) -> tuple[Interrupt, ...]:
        if self.outcome is not None or not self.questions:
            return ()
        return tuple(question for question in self.questions if question.id not in self.answers)

    @property
    def has_begun(self) -> bool:
        return self.status is not PLANNED or bool(self.recorded)

    @property
    def has_failed(self) -> bool:
        return self.status is FAILED

    @property
    def is_sent(self) -> bool:
        return self.arg is not ABSENT and self.node != START

    @property
    def path(self) -> tuple[Any, ...]:
        return ("__pregel_push", self.index) if self.is_sent else ("__pregel_pull", self.node)

    @property
    def triggers(self) -> tuple[str]:
        return ("__pregel_push" if self.is_sent else f"branch:to:{self.node}",)

    def afresh(self) -> "Job":
        """The same plan with no progress, and with a new identity once a checkpoint holds it."""
        job = Job(self.node, self.arg)
        job.jumped, job.planned_as = self.jumped, self.planned_as
        return job


def writes_of(jobs: Iterable[Job]) -> list[tuple[str, list[Update]]]:
    """The writes that wait for the end of the step, with their writers."""
    return [(job.node, job.outcome.updates) for job in jobs if job.status is FINISHED and job.outcome]
