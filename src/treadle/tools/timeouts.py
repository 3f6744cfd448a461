"""A tool's time limit.

A sync tool cannot be stopped, so it runs on after its timeout, and the model's natural answer is to call it
again. That call must not act beside the first. It waits for the first to end, and is refused if that takes
another whole timeout.
"""

from contextlib import suppress
from time import monotonic
from typing import Any

from treadle.errors import NodeTimeoutError
from treadle.flows import Flow, Parallel, Scope, Wait, current_scope
from treadle.graph import Task
from treadle.messages import ToolCall
from treadle.tools.executable import Executable
from treadle.tools.idempotency import intent_of


def in_time(
    tool: Executable, seconds: float, call: ToolCall, task: Task | None, work: Flow[Any]
) -> Flow[Any]:
    timed_out: dict[str, Scope] = task.graph_call.scratch.setdefault(__name__, {}) if task else {}
    if timed_out and (earlier := timed_out.get(_turn_of(tool, call))) is not None:
        yield from _outwait(earlier, tool.name, seconds)
    scope = Scope()
    token = current_scope.set(scope)
    try:
        results = yield Parallel([work], timeout=seconds)
    finally:
        with suppress(ValueError):  # An abandoned run is collected in another context.
            current_scope.reset(token)
    if results is None:
        timed_out[_turn_of(tool, call)] = scope
        raise NodeTimeoutError(
            f"The tool {tool.name!r} ran for more than {seconds:g} s, so its result is unknown. "
            "It may have taken effect, or may yet. Check before you repeat it."
        )
    return results[0]


def _turn_of(tool: Executable, call: ToolCall) -> str:
    """Calls for which this is the same take turns. All those of sequential tools do."""
    return "" if tool.sequential else intent_of(call, tool.spec)


def _outwait(earlier: Scope, name: str, seconds: float) -> Flow[None]:
    deadline = monotonic() + seconds
    for straggler in tuple(earlier.stragglers):
        yield Wait(straggler, max(0, deadline - monotonic()))
        if not straggler.done:
            raise NodeTimeoutError(
                f"The tool {name!r} was not run, because an earlier call that timed out is still running. "
                "That call may yet take effect."
            )
