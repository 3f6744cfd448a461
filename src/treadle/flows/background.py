"""The event loop on which blocking callers' async code runs. It is shared, as clients bind to a loop."""

import asyncio
from contextvars import ContextVar, copy_context
from threading import Lock, Thread
from typing import Any

from treadle.flows.effects import Await, Flow
from treadle.flows.looped import start
from treadle.flows.process import after_fork
from treadle.flows.promise import Promise
from treadle.flows.scope import block_on

_loops: dict[int, asyncio.AbstractEventLoop] = {}
_lock = Lock()
# Async code that makes a blocking call stalls its own loop, so what that call awaits needs the next one.
_depth: ContextVar[int] = ContextVar("treadle_loop_depth", default=0)


def _forget_loops() -> None:
    global _lock
    _lock = Lock()
    _loops.clear()


after_fork(_forget_loops)


def background_loop(depth: int = 0) -> asyncio.AbstractEventLoop:
    with _lock:
        if depth not in _loops:
            _loops[depth] = asyncio.new_event_loop()
            Thread(target=_loops[depth].run_forever, name="treadle-loop", daemon=True).start()
        return _loops[depth]


def await_in_background(effect: Await) -> Any:
    def flow() -> Flow[Any]:
        return (yield effect)

    depth = _depth.get()
    loop, context = background_loop(depth), copy_context()
    context.run(_depth.set, depth + 1)
    outcome: Promise[Any] = Promise()
    started: list[asyncio.Task[None]] = []
    loop.call_soon_threadsafe(lambda: started.append(start(flow(), outcome)), context=context)
    try:
        block_on(outcome)
    except BaseException:
        loop.call_soon_threadsafe(lambda: started[0].cancel())
        raise
    return outcome.result()
