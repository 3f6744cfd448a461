"""Idempotency keys for calls that may have taken effect unheard.

A call's key comes from its place in the thread, so it is the same after a crash. But when a call times out
or is cut off, the model tries again with a new call, and a new key would make the service act twice. So the
thread remembers such calls, and the next one with the same arguments takes over the key.
"""

import json
from threading import Lock
from typing import Any

from treadle.flows import Flow
from treadle.graph import Memo, Task
from treadle.messages import ToolCall
from treadle.models import ToolSpec
from treadle.tools.runtime import digest

_REMEMBERED = 100
_lock = Lock()


class CallKey:
    """The key of one call. The memo maps a tool and its arguments to `[key, the call that settled it]`."""

    def __init__(self, memo: Memo, own: str, intent: str) -> None:
        self._memo = memo
        self._own = own
        self._intent = intent
        inherited, settled_by = (memo.value and memo.value.get(self._intent)) or (own, None)
        self.value: str = inherited if settled_by in (None, own) else own

    @classmethod
    def of(cls, task: Task, key: str, call: ToolCall, spec: ToolSpec) -> "Flow[CallKey]":
        """`key` names the call's record in the task's node."""
        memo = yield from task.graph_call.memo("unsettled calls", "thread")
        return cls(memo, digest(task.id, key, call.id, call.name, call.arguments), intent_of(call, spec))

    def leave_open(self) -> None:
        """Nobody knows whether the call took effect."""
        self._save(None)

    def settle(self) -> None:
        """The call has worked, so another with these arguments means another action."""
        if self._memo.value and self._memo.value.get(self._intent) == [self.value, None]:
            self._save(self._own)

    def _save(self, settled_by: str | None) -> None:
        with _lock:
            others = [entry for entry in (self._memo.value or {}).items() if entry[0] != self._intent]
            self._memo.save({**dict(others[-_REMEMBERED:]), self._intent: [self.value, settled_by]})


def intent_of(call: ToolCall, spec: ToolSpec) -> str:
    """The same for calls that differ only in the order of keys, in `5.0` for `5`, or in stated defaults."""
    properties = spec.parameters.get("properties", {})
    defaults = {k: v["default"] for k, v in properties.items() if isinstance(v, dict) and "default" in v}
    args: Any = json.loads(json.dumps(defaults | call.parsed()), parse_float=_number)
    return digest(call.name, json.dumps(args, sort_keys=True))


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def hides_the_outcome(error: BaseException) -> bool:
    """Whether a service may have acted before this error. HTTP clients have classes of their own for it."""
    names = " ".join(cls.__name__ for cls in type(error).__mro__)
    return any(word in names for word in ("Timeout", "ConnectionError", "TransportError"))
