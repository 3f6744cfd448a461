"""How much a server takes on."""

from dataclasses import dataclass, fields

from treadle.errors import ConfigError

_MEGABYTE = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much a server accepts, keeps and waits for. Pass it as `create_app(limits=...)`."""

    body_bytes: int = 10 * _MEGABYTE
    body_items: int = 100_000
    """The items of all the arrays and objects in one body."""
    json_depth: int = 64
    messages: int = 5000
    """Those in one request. A thread may hold any number."""
    queued_runs: int = 10_000
    """Unfinished runs of one owner."""
    queued_runs_per_thread: int = 100
    crons: int = 1000
    """Those of one owner."""
    assistants: int = 1000
    """Those that one owner has saved, and the versions of each."""
    concurrent_runs: int = 1000
    attempts: int = 10
    """How often a run may be cut off by its process's death before it counts as the cause."""
    stream_bytes: int = 16 * _MEGABYTE
    """The newest events of one run that are kept for its readers."""
    replay_bytes: int = 64 * _MEGABYTE
    """The events of all ended runs that are kept for readers who come late."""
    replay_seconds: float = 120
    drain_seconds: float = 10
    """How long a stopping server lets steps finish."""
    handover_seconds: float = 600
    """How long a run that needs a node or a migration that this process lacks waits for another."""
    stop_seconds: float = 300
    """How long a thread's next run waits for a cancelled one's sync node, which cannot be killed."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not getattr(self, field.name) > 0:
                raise ConfigError(f"The limit {field.name} must be above zero.")
