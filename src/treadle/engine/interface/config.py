"""A run's config: its keys, and how one is laid over another."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, TypedDict, cast

from treadle.errors import ConfigError, did_you_mean
from treadle.storage.codec.trees import register_type

StreamMode: TypeAlias = Literal["values", "updates", "messages", "custom", "tasks", "checkpoints", "debug"]
"""What a stream's chunks report."""

RECURSION_LIMIT = 10_000
"""The most steps that a run may take, unless its config has a `recursion_limit`."""
OF_ONE_CALL = ("checkpoint_id", "checkpoint_ns", "checkpoint_map", "idempotency_key")
"""Keys of `configurable` that would mislead any other call."""
_LIMITS = ("recursion_limit", "max_concurrency")
_OWN_KEYS = {"configurable", "metadata", "tags", "run_name", "run_id", "callbacks", *_LIMITS}


class Config(TypedDict, total=False):
    """The settings of one call: its thread, its limits, and any values of your own."""

    configurable: dict[str, Any]
    """`thread_id`, `checkpoint_id`, `model`, `on_busy`, `busy_timeout`, `idempotency_key`, and your own."""
    recursion_limit: int
    max_concurrency: int | None
    metadata: dict[str, Any]
    tags: list[str]


class TaskAddress(str):
    """The `checkpoint_ns` of a node's config. Beside its text, it holds the task for `current_task`."""

    task: Any = None
    process = 0
    """The id of the process that the task runs in."""

    def __deepcopy__(self, memo: object) -> "TaskAddress":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskAddress, (str(self),)


# Code that is given a config may copy the address into metadata or the state, where it is only text.
register_type(TaskAddress, name="address", encode=str.__str__, decode=str)


def merge(*configs: Mapping[str, Any] | None) -> Config:
    """Later configs win. A key that is not one of the config's own counts as `configurable`."""
    merged: dict[str, Any] = {"configurable": {}}
    for config in configs:
        if config is not None and not isinstance(config, (dict, Mapping)):
            raise ConfigError(
                f"A config is a dict, such as {{'configurable': {{'thread_id': '1'}}}}; got {config!r}."
            )
        for key, value in (config or {}).items():
            if value is None:
                continue
            if key in ("configurable", "metadata"):
                merged[key] = {**merged.get(key, {}), **value}
            elif key == "tags":
                merged[key] = list(dict.fromkeys([*merged.get(key, ()), *value]))
            elif key in _LIMITS and (not isinstance(value, int) or value < 1):
                raise ConfigError(f"{key} must be a whole number of 1 or more, not {value!r}.")
            elif key in _OWN_KEYS:
                merged[key] = value
            else:
                merged["configurable"][key] = value
    if isinstance(merged["configurable"].get("checkpoint_ns"), TaskAddress):
        del merged["configurable"]["checkpoint_ns"]  # It says who passed the config on, not what to address.
        merged["configurable"].pop("checkpoint_map", None)
    return cast(Config, merged)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise ConfigError(f"{value!r} is not a {name}. {did_you_mean(value, choices)}")
    return value
