"""A Listener turns what happens in the engine into what one Observer asked for."""

from typing import Any, NamedTuple, Protocol

from treadle.engine.interface.config import Config
from treadle.engine.interface.control import Interrupt
from treadle.engine.interface.observer import Event
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import Values
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import Job
from treadle.engine.thread.places import Place
from treadle.storage.log.appender import Appender
from treadle.storage.log.entries import task_id


class Stage(Protocol):
    """What a listener needs of the graph call that it hears from."""

    program: Program
    config: Config
    place: Place
    checkpoint: Checkpoint
    log: Appender | None
    last_step: int

    @property
    def agent(self) -> str | None: ...

    @property
    def salt(self) -> str: ...


class CallNews(NamedTuple):
    """A call of a @task."""

    id: str
    name: str
    checkpoint: Checkpoint


def metadata_of(stage: Stage, checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    """What a node's config, and each of its messages in a stream, says of where it runs."""
    thread_id = stage.config["configurable"].get("thread_id")
    own = f"{job.node}:{task_id(stage.salt, job.id)}"
    return {
        **stage.config.get("metadata", {}),
        **stage.program.nodes[job.node].metadata,
        **({} if thread_id is None else {"thread_id": thread_id}),
        "langgraph_triggers": job.triggers,
        "langgraph_path": job.path,
        "langgraph_step": checkpoint.step + 1,
        "langgraph_node": job.node,
        "langgraph_checkpoint_ns": "|".join([*stage.place.stream_path, own]),
    }


class Listener:
    hears_subgraphs = True
    hears_calls = False
    wants_tokens = False
    is_live = True
    """It hears things while a node runs."""

    def checkpointed(self, stage: Stage, checkpoint: Checkpoint) -> None: ...
    def resumed(self, stage: Stage, checkpoint: Checkpoint) -> None: ...
    def step_started(self, stage: Stage) -> None: ...
    def job_ended(self, stage: Stage, checkpoint: Checkpoint, job: Job, cached: bool) -> None: ...
    def step_ended(self, stage: Stage, checkpoint: Checkpoint, wrote: bool) -> None: ...
    def call_started(self, stage: Stage, call: CallNews, given: Any) -> None: ...
    def call_ended(
        self, stage: Stage, job: Job, call: CallNews, result: Any, error: Exception | None
    ) -> None: ...
    def call_recalled(self, result: Any) -> None: ...
    def gated(self, stage: Stage) -> None: ...
    def ended(self, stage: Stage, values: Values, interrupts: tuple[Interrupt, ...]) -> None: ...
    def custom(self, stage: Stage, job: Job, data: Any) -> None: ...
    def message(self, stage: Stage, message: Any, metadata: dict[str, Any]) -> None: ...
    def event(self, stage: Stage, job: Job, kind: type[Event], fields: dict[str, Any]) -> None: ...
