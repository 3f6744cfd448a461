"""The records of a thread's log, as types. docs/storage-format.md describes the same format in words.

A body is the JSON object that is stored, and is what writers build. An entry is a body that was read,
with its place in the log. There are three kinds: a checkpoint, a job's progress, and a mark, which holds
whatever else a thread must remember, such as an idempotency key.
"""

from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, Required, TypeAlias, TypedDict, TypeVar

from treadle.storage.codec.trees import Tree

HIDDEN = "~"
"""Starts the scope of a checkpoint that others need but history does not show."""
TASK = "#"
KEY = "!"
MARK = "@"
"""Starts the scope of a mark that is not an idempotency key's. No node's name has this sign."""
PRUNED = "@pruned"
SHORTCUT = "@shortcut"
PRESENT = "#present"
"""The key under which a stopped step keeps its state with the writes of the jobs that did finish."""
LARGE_RECORD = 4096

Source: TypeAlias = Literal["input", "loop", "update", "fork"]
Move: TypeAlias = Literal["writes", "result", "answers", "called", "paused", "error"]
"""What a job did: finished, recorded a result, got answers, called a graph, paused or failed."""
MOVES: tuple[Move, ...] = ("writes", "result", "answers", "called", "paused", "error")
JobId: TypeAlias = tuple[int, int]
"""The checkpoint that planned a job, and the job's place there."""


class Caller(NamedTuple):
    """The job that called a subgraph, and which of its calls that was."""

    origin: int
    place: int
    call: str


class JobBody(TypedDict, total=False):
    node: Required[str]
    arg: bool
    jumped: bool
    applied: bool
    of: Sequence[int]
    edited: Sequence[str]
    doubts: bool


class CheckpointBody(TypedDict, total=False):
    step: Required[int]
    source: Required[Source]
    at: Required[int]
    parent: int
    values: Any
    delta: dict[str, Tree]
    drop: list[str]
    base: int
    chain: Sequence[int]
    next: list[str | JobBody]
    ran: Sequence[str]
    joins: dict[str, list[str]]
    deferred: list[str]
    up: Sequence[Any]
    graph: str
    replaces: int
    restated: bool
    steered: bool
    migrations: int
    validated: bool
    context: bool
    against: int
    data: dict[str, Tree]
    done: dict[str, Tree]
    """The data of the lone job's ending that led here. It is read as a task entry of its own."""
    shared: list[Tree]


class TaskBody(TypedDict, total=False):
    task: Required[int]
    key: str
    against: int
    data: Required[dict[str, Tree]]
    shared: list[Tree]


class MarkBody(TypedDict, total=False):
    input: str
    after: int
    ended: bool
    superseded: bool
    memo: Tree
    to: int
    base: int
    deltas: list[dict[str, Tree]]
    holders: list[int]


Body: TypeAlias = CheckpointBody | TaskBody | MarkBody
BodyT = TypeVar("BodyT", CheckpointBody, TaskBody, MarkBody)


class PlannedJob(NamedTuple):
    node: str
    id: JobId
    marks: JobBody


class _Entry(Generic[BodyT]):
    __slots__ = ("body", "scope", "seq", "size")

    def __init__(self, seq: int, scope: str, body: BodyT, size: int = 0) -> None:
        self.seq = seq
        self.scope = scope
        self.body: BodyT = body
        self.size = size
        """The bytes of the record that it was read from."""


class CheckpointEntry(_Entry[CheckpointBody]):
    __slots__ = ()

    @property
    def namespace(self) -> str:
        return self.scope.removeprefix(HIDDEN)

    @property
    def source(self) -> Source:
        return self.body["source"]

    @property
    def parent(self) -> int:
        return self.body.get("parent", 0)

    @property
    def base(self) -> int:
        """The checkpoint whose state this one's delta is a difference from, or 0."""
        body = self.body
        return body["base"] if "base" in body else body.get("parent", 0)

    @property
    def data_base(self) -> int:
        """The checkpoint whose state this one's data is a difference from."""
        return self.body.get("against") or self.seq

    @property
    def caller(self) -> Caller | None:
        return Caller(*self.body["up"]) if "up" in self.body else None

    @property
    def begins_turn(self) -> bool:
        return self.source == "input" and "replaces" not in self.body

    @property
    def jobs(self) -> list[PlannedJob]:
        jobs = []
        for place, described in enumerate(self.body.get("next", ())):
            marks: JobBody = {"node": described} if isinstance(described, str) else described
            origin, index = marks.get("of", (self.seq, place))
            jobs.append(PlannedJob(marks["node"], (origin, index), marks))
        return jobs


class TaskEntry(_Entry[TaskBody]):
    __slots__ = ()

    @property
    def job(self) -> JobId:
        return int(self.scope[1:]), self.body["task"]

    @property
    def key(self) -> str:
        """Which recorded call a "result" is of."""
        return self.body.get("key", "")

    @property
    def move(self) -> Move:
        for move in MOVES:
            if move in self.body["data"]:
                return move
        raise LookupError(f"record {self.seq} tells of no move")

    @property
    def data_base(self) -> int:
        return self.body.get("against") or self.job[0]


class MarkEntry(_Entry[MarkBody]):
    __slots__ = ()


Entry: TypeAlias = CheckpointEntry | TaskEntry | MarkEntry


def ending_in(body: CheckpointBody) -> dict[str, Tree]:
    """The data in a body's `done`, written out.

    One that has no `writes` wrote its delta, or the items that it `added`, and its routes are what is `next`.
    """
    if "writes" in (data := body["done"]):
        return data
    update, data = body["delta"].copy(), data.copy()
    for key in data.pop("added", ()):
        update[key] = update[key]["v"]
    routes = {"routes": body["next"]} if "next" in body and "jumps" not in data else {}
    return {"writes": [update], **routes, **data}


def bulk_of(size: int) -> int:
    """What a record of this many bytes adds at least to a chain of checkpoints.

    A delta may be a few bytes that refer to a large value. If only deltas counted, a key that is replaced in
    each step would never be stored whole, and a load would read every value that it ever had.
    """
    return size // 4 if size > LARGE_RECORD else 0


def task_scope(checkpoint: int) -> str:
    return f"{TASK}{checkpoint}"


def node_path(namespace: str) -> list[str]:
    """The names of the nodes that lead to a subgraph."""
    return [part.partition(":")[0].partition("@")[0] for part in namespace.split("|") if part]


def task_id(salt: str, job: JobId) -> str:
    """A job's id as users see it."""
    origin, index = job
    return f"{origin:08x}-{index >> 16:04x}-{index & 0xFFFF:04x}-{salt[:4]}-{salt[4:16]}"
