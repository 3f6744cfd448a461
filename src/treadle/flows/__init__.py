"""Logic written once, as generators that yield effects, and the two drivers that perform them."""

from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TypeVar

from treadle.flows.effects import FLUSH, IO, Await, Call, Either, Flow, Parallel, Sleep, Wait, call, is_async
from treadle.flows.outbox import Outbox, current_outbox, on_loop
from treadle.flows.paced import stream
from treadle.flows.pool import workers
from treadle.flows.process import after_fork, this_process
from treadle.flows.promise import Promise
from treadle.flows.scope import Cancelled, Scope, block_on, blocked_thread, check_cancelled, current_scope
from treadle.flows.threaded import run

__all__ = [
    "FLUSH",
    "IO",
    "Await",
    "Call",
    "Cancelled",
    "Either",
    "Flow",
    "Outbox",
    "Parallel",
    "Promise",
    "Scope",
    "Sleep",
    "Wait",
    "after_fork",
    "arun",
    "astream",
    "block_on",
    "blocked_thread",
    "call",
    "check_cancelled",
    "current_outbox",
    "current_scope",
    "is_async",
    "on_loop",
    "run",
    "stream",
    "this_process",
    "workers",
]

T = TypeVar("T")


# asyncio takes longer to import than all of Treadle, so its driver loads at first use.
def arun(flow: Flow[T]) -> Coroutine[Any, Any, T]:
    """Perform a flow on the running event loop."""
    from treadle.flows.looped import run

    return run(flow)


def astream(flow: Flow[Any], outbox: Outbox) -> AsyncGenerator[Any, None]:
    """Perform a flow on the running event loop, yielding what it puts in the outbox."""
    from treadle.flows.looped import stream

    return stream(flow, outbox)
