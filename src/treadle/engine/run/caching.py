"""Reusing the result of a node or a @task that has a CachePolicy.

A result may stand in for another only if nothing else could have shaped it. So the key holds the config's
`configurable` and the context beside the input, and a result is not kept at all if a person had a say in
it, or if the code, or a graph that it ran, looked at its thread's id or at the call's metadata.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from treadle.engine.interface.config import OF_ONE_CALL
from treadle.engine.interface.control import ABSENT
from treadle.engine.program.policies import CachePolicy
from treadle.engine.program.state import isolated
from treadle.engine.run.attempt import Attempt, WatchConfig
from treadle.engine.thread.jobs import PAUSED
from treadle.errors import StorageError
from treadle.flows import Flow
from treadle.storage.codec.digests import digest_of

T = TypeVar("T")

_NO_SAY_IN_A_RESULT = {"thread_id", "on_busy", "busy_timeout", *OF_ONE_CALL}


def caching(task: Attempt, policy: CachePolicy, code: object, args: Any, work: Flow[T]) -> Flow[T]:
    """The work's result, from the cache if it is there. `args` are the code's (args, kwargs)."""
    cache = task.frame.setup.cache
    if cache is None or _has_paused(task):
        return (yield from work)
    given = policy.key_func(*args[0], **args[1]) if policy.key_func else _input_key(args)
    settings = {
        key: value for key, value in task.config["configurable"].items() if key not in _NO_SAY_IN_A_RESULT
    }
    key = (
        task.node.name if not task.key else "",
        _code_key(code),
        given,
        _key_of(settings),
        _key_of(task.frame.setup.context),
    )
    result: T
    if (kept := cache.get(key, ABSENT)) is not ABSENT:
        result, task.validated, task.was_cached = isolated(kept[0]), kept[1], True
        return result
    seen: set[str] = set()
    task.watch_config = partial(_watched, seen, task.config_watcher())
    result = yield from work
    if seen.isdisjoint(("thread_id", *(task.config.get("metadata") or ()))):
        cache.put(key, (isolated(result), task.validated), policy.ttl)
    return result


def _has_paused(task: Attempt) -> bool:
    """A graph that stores nothing forgets its pauses, so the tasks around it are asked too."""
    caller = task.frame.caller
    has_paused = task.job.status is PAUSED or bool(task.job.questions)
    return has_paused or (task.frame.log is None and isinstance(caller, Attempt) and _has_paused(caller))


def _watched(seen: set[str], outer: WatchConfig | None, items: dict[str, Any]) -> dict[str, Any]:
    """`outer` is the watch of a cached node around this one, which must hear of the same reads."""
    watched = cast(_Watched, outer(items)) if outer else _Watched(items)
    watched.seen = (seen, *watched.seen)
    return watched


class _Watched(dict[str, Any]):
    """A part of a config that tells which of its keys are read."""

    seen: tuple[set[str], ...] = ()

    def _saw(self, keys: Iterable[str]) -> None:
        """Treadle copies a config only to pass it on, and what it gives to other code is watched again."""
        if not sys._getframe(2).f_globals.get("__name__", "").startswith("treadle."):
            for each in self.seen:
                each.update(keys)

    def __getitem__(self, key: str) -> Any:
        self._saw((key,))
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        for each in self.seen:
            each.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        """With this defined, `{**self}`, `dict(self)` and `copy` read each value through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        self._saw(self.keys())
        return super().items()

    def values(self) -> Any:
        self._saw(self.keys())
        return super().values()


@dataclass(frozen=True, eq=False)
class _Itself:
    """Equal only for the same object, which it keeps alive so that its id is never another's."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _code_key(code: object) -> Hashable:
    """A bound method is a new object each time that it is looked up."""
    return _Itself(getattr(code, "__func__", code)), _Itself(getattr(code, "__self__", None))


def _input_key(args: Any) -> Hashable:
    try:
        return digest_of(args, "a cached node's input")
    except StorageError as error:
        error.add_note("Or give its CachePolicy a key_func.")
        raise


def _key_of(value: Any, depth: int = 2) -> Hashable:
    """Data counts by its value. Any other object, such as a connection, counts by itself and its data."""
    try:
        return digest_of(value, "a setting")
    except StorageError:
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        inside = frozenset((name, _key_of(part, depth - 1)) for name, part in parts.items() if depth)
        is_data = depth and (isinstance(value, dict) or hasattr(value, "__dataclass_fields__")) and parts
        outside: object = type(value) if is_data else _Itself(value)
        return outside, inside
