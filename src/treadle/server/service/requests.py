"""What callers may ask of the service. A protocol builds these from its own requests."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from treadle.errors import did_you_mean
from treadle.graph import Command, Send
from treadle.server.service.errors import InvalidRequestError

B = TypeVar("B", bound=BaseModel)

STORED = object()
"""The context in which an accepted request is read back. The server may have added to its metadata."""

_METADATA_BYTES = 16_384
_FILTER_VALUES = 100
_LONGEST_DELAY = 10 * 365 * 86400


def _usable_id(thread_id: str) -> str:
    if not thread_id.isprintable() or "/" in thread_id or not thread_id.strip("."):
        raise ValueError("an id must be printable, hold no slash, and be more than dots")
    return thread_id


def _small(metadata: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    try:
        size = 0 if info.context is STORED else len(orjson.dumps(metadata))
    except orjson.JSONEncodeError as error:
        raise ValueError(f"{error}. Send such a value as text") from None
    if size > _METADATA_BYTES:
        raise ValueError(f"metadata may take {_METADATA_BYTES} bytes as JSON")
    return metadata


def _few(conditions: dict[str, Any]) -> dict[str, Any]:
    def count(value: Any) -> int:
        return sum(map(count, value.values())) or 1 if isinstance(value, dict) else 1

    if count(conditions) > _FILTER_VALUES:
        raise ValueError(f"a filter may hold {_FILTER_VALUES} values")
    return conditions


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Name: TypeAlias = Annotated[str, Field(max_length=2048, pattern=r"^[^\x00]*$")]
ThreadId: TypeAlias = Annotated[str, Field(min_length=1, max_length=512), AfterValidator(_usable_id)]
Metadata: TypeAlias = Annotated[dict[str, Any], AfterValidator(_small)]
Filter: TypeAlias = Annotated[Metadata, AfterValidator(_few)]
PageSize: TypeAlias = Annotated[int, Field(ge=1, le=1000)]
Offset: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]
ThreadStatus: TypeAlias = Literal["idle", "busy", "interrupted", "error"]
Mode: TypeAlias = Literal[
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tasks",
    "checkpoints",
    "debug",
    "treadle",
    "tools",
    "lifecycle",
    "events",
]


class Body(BaseModel):
    """A field that Treadle does not support is refused, so that nobody relies on it unawares."""

    ignored: ClassVar[tuple[str, ...]] = ()
    """Fields that clients send, and that ask for nothing that Treadle would do otherwise."""
    nullable: ClassVar[tuple[str, ...]] = ()
    """Fields for which null is a value. Elsewhere it is the same as leaving the field out."""

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.__pydantic_fields__
        for name, value in data.items():
            if value and name not in known and name not in cls.ignored:
                raise ValueError(f"{name!r:.60} is not supported. {did_you_mean(name[:60], known)}")
        return {name: value for name, value in data.items() if value is not None or name in cls.nullable}


class CheckpointRef(Body):
    ignored = ("thread_id", "checkpoint_map")

    checkpoint_id: Name | None = None
    checkpoint_ns: Name | None = None


class AtCheckpoint(Body):
    checkpoint: CheckpointRef = CheckpointRef()
    checkpoint_id: Name | None = None

    @property
    def address(self) -> dict[str, str]:
        """The keys of `configurable` that name the checkpoint."""
        checkpoint_id = self.checkpoint_id or self.checkpoint.checkpoint_id
        given = {"checkpoint_id": checkpoint_id, "checkpoint_ns": self.checkpoint.checkpoint_ns}
        return {key: value for key, value in given.items() if value}


class SendBody(Body):
    node: str
    input: Any = None


class CommandBody(Body):
    nullable = ("resume",)

    update: Any = None
    goto: Annotated[list[str | SendBody], BeforeValidator(_listed)] = []
    resume: Any = None

    @property
    def is_answer(self) -> bool:
        """Clients send a null `resume` beside `update` or `goto` to mean no answer."""
        return self.resume is not None or (
            "resume" in self.model_fields_set and not (self.update or self.goto)
        )

    def to_command(self) -> Command[Any]:
        update = self.update
        if isinstance(update, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in update):
            update = [(str(key), value) for key, value in update]
        goto = [
            target if isinstance(target, str) else Send(target.node, target.input) for target in self.goto
        ]
        return Command(update=update, goto=goto, **({"resume": self.resume} if self.is_answer else {}))


class ConfigBody(Body):
    ignored = ("run_name",)

    configurable: dict[str, Any] = {}
    recursion_limit: int | None = None
    max_concurrency: int | None = None
    metadata: Metadata = {}
    tags: list[str] = []


class FrontEndTool(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class FrontEndFact(Body):
    description: str
    value: str


class FrontEnd(Body):
    """What a front end lends to one run. Nodes find it in `configurable["front_end"]`."""

    tools: Annotated[list[FrontEndTool], Field(max_length=128)] = []
    context: list[FrontEndFact] = []
    props: Any = None
    joins_system_messages: bool = False
    """Whether a model gets the conversation's system messages and its agent's as one."""


class RunRequest(AtCheckpoint):
    """What a client asks of a run: its graph, its input or command, and its options."""

    ignored: ClassVar[tuple[str, ...]] = ("stream_resumable", "strict_resume", "checkpoint_during")

    assistant_id: Name
    input: Any = None
    converts_input: bool = False
    """Whether the input gets the types that its schema declares, such as dates, as in the inspector."""
    command: CommandBody | None = None
    config: ConfigBody = ConfigBody()
    context: Any = None
    front_end: FrontEnd | None = None
    metadata: Metadata = {}
    stream_mode: Annotated[list[Mode], BeforeValidator(_listed)] = ["values"]
    stream_subgraphs: bool = False
    interrupt_before: Literal["*"] | list[str] | None = None
    interrupt_after: Literal["*"] | list[str] | None = None
    durability: Literal["sync", "async", "exit"] | None = None
    multitask_strategy: Literal["enqueue", "reject", "interrupt", "rollback"] = "enqueue"
    if_not_exists: Literal["reject", "create"] = "reject"
    on_disconnect: Literal["continue", "cancel"] = "continue"
    on_completion: Literal["delete", "keep"] | None = None
    after_seconds: Annotated[float, Field(ge=0, le=_LONGEST_DELAY)] = 0

    @model_validator(mode="after")
    def _no_empty_input(self) -> Self:
        """Chat front ends send `{}` beside a command, to mean no input."""
        if self.command is not None and self.input == {}:
            self.input = None
        return self

    @property
    def given(self) -> Any:
        """What the graph is called with."""
        return self.command.to_command() if self.command else self.input


class CronRequest(RunRequest):
    """A run, and the schedule on which to start it."""

    schedule: Annotated[Name, Field(max_length=200)]
    timezone: Annotated[Name, Field(max_length=100)] | None = None
    end_time: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] | None = None

    def to_run(self) -> RunRequest:
        """The run that each tick of the schedule starts."""
        given = self.model_dump(include=set(RunRequest.model_fields), exclude_unset=True)
        return RunRequest.model_validate({"on_completion": self.on_run_completed, **given})


class CronPatch(CronRequest):
    """The fields to change in a cron."""

    nullable = ("end_time",)

    assistant_id: Name = ""
    schedule: Name = ""


class CronFilter(Body):
    """Which crons to list or count."""

    assistant_id: Name | None = None
    thread_id: Name | None = None
    enabled: bool | None = None
    metadata: Filter = {}


class CronSearch(CronFilter):
    """One page of the crons that match, in some order."""

    limit: PageSize = 10
    offset: Offset = 0
    sort_by: Literal[
        "cron_id", "assistant_id", "thread_id", "created_at", "updated_at", "next_run_date", "end_time"
    ] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[str] = []


class AssistantVersion(Body):
    graph_id: Name
    name: Name = "Untitled"
    description: str | None = None
    metadata: Metadata = {}
    config: ConfigBody = ConfigBody()
    context: dict[str, Any] = {}


class AssistantCreate(AssistantVersion):
    """A new assistant: a graph with a saved config and context."""

    assistant_id: ThreadId | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"


class AssistantPatch(AssistantVersion):
    """The fields to change in an assistant's next version."""

    graph_id: Name = ""


class VersionSearch(Body):
    """Which versions of an assistant to list."""

    metadata: Filter = {}
    limit: PageSize = 10
    offset: Offset = 0


class AssistantSearch(VersionSearch):
    """Which assistants to list, and in what order."""

    graph_id: str | None = None
    name: str = ""
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "asc"
    select: list[str] = []


class Ttl(Body):
    """How long a thread may lie unused, and what then happens to it."""

    ttl: Annotated[float, Field(gt=0, le=_LONGEST_DELAY / 60)]
    """The minutes for which the thread may lie unused."""
    strategy: Literal["delete", "keep_latest"] = "delete"


class ThreadCreate(Body):
    """A new thread. With no `thread_id`, the server makes one up."""

    ttl: Ttl | None = None
    thread_id: ThreadId | None = None
    metadata: Metadata = {}
    if_exists: Literal["raise", "do_nothing"] = "raise"


class ThreadPatch(Body):
    metadata: Metadata = {}
    ttl: Ttl | None = None


class ThreadSearch(Body):
    """Which threads to list or count, and in what order."""

    metadata: Filter = {}
    values: Filter = {}
    status: ThreadStatus | None = None
    ids: Annotated[list[Name], Field(max_length=1000)] | None = None
    limit: PageSize = 10
    offset: Offset = 0
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] = "updated_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[str] = []


def _reference(given: Any) -> Any:
    """Clients name a checkpoint by its id, by a reference, or by a config."""
    if isinstance(given, dict):
        return given.get("configurable", given)
    return {"checkpoint_id": given}


class StateQuery(AtCheckpoint):
    """Which checkpoint's state to read, and whether to include that of its subgraphs."""

    subgraphs: bool = False
    select: list[str] = []


class StateUpdate(AtCheckpoint):
    """An edit of a thread's state, as for `update_state`."""

    values: Any = None
    as_node: str | None = None


class HistoryQuery(AtCheckpoint):
    """Which of a thread's checkpoints to list."""

    limit: PageSize = 10
    before: Annotated[CheckpointRef, BeforeValidator(_reference)] = CheckpointRef()
    metadata: Filter = {}
    select: list[str] = []


def validated(model: type[B], data: Any) -> B:
    """The data as this pydantic model, or an InvalidRequestError that says what does not fit."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidRequestError(describe(error.errors())) from None


def describe(problems: "list[Any]") -> str:
    """Pydantic's findings in a line, without the input, which may be huge or secret."""

    def one(problem: Mapping[str, Any]) -> str:
        place = ".".join(map(str, problem["loc"]))[:200]
        return f"{place}{place and ': '}{problem['msg'].removeprefix('Value error, ')}"

    return "; ".join(map(one, problems[:5]))


def contains(whole: Any, part: Any) -> bool:
    """Whether some JSON passes a filter."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    return bool(whole == part)


def check_depth(limit: int, data: Any) -> None:
    level = [data] if type(data) in (dict, list) else []
    for _ in range(limit):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for group in children for child in group if type(child) in (dict, list)]
        if not level:
            return
    raise InvalidRequestError(f"The body is nested deeper than {limit} levels.")
