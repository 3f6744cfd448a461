"""Logic written once, as generators that yield effects, and the two drivers that perform them."""

from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TypeVar

from treadle.flows.effects import FLUSH, IO, Await, Call, Either, Flow, Parallel, Sleep, Wait, call, is_async
from treadle.flows.outbox import Outbox
from treadle.flows.promise import Promise
from treadle.flows.scope import Cancelled, check_cancelled
from treadle.flows.threaded import run, stream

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
    "Sleep",
    "Wait",
    "arun",
    "astream",
    "call",
    "check_cancelled",
    "is_async",
    "run",
    "stream",
]

T = TypeVar("T")


# asyncio takes longer to import than all of Treadle, so its driver loads at first use.
def arun(flow: Flow[T]) -> Coroutine[Any, Any, T]:
    """Perform a flow on the running event loop."""
    from treadle.flows import looped

    return looped.run(flow)


def astream(flow: Flow[Any], outbox: Outbox) -> AsyncGenerator[Any, None]:
    """Perform a flow on the running event loop, yielding what it puts in the outbox."""
    from treadle.flows import looped

    return looped.stream(flow, outbox)
