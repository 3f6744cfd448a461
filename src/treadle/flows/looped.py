"""The driver for asyncio callers.

Nothing that blocks runs on the loop: sync code and database calls go to threads. A cancellation is thrown
into the flow, which cleans up with ordinary effects, but never in the middle of a write.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import closing, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from types import CoroutineType, coroutine
from typing import Any, TypeVar

from treadle.flows.effects import IO, Await, Call, Either, Flow, Flush, Parallel, Performers, Sleep, Wait
from treadle.flows.lanes import Lane, current_lane, waiting_for
from treadle.flows.outbox import Outbox, current_outbox, on_loop, open_outboxes, unpark
from treadle.flows.pool import THREADS_PER_GROUP, io_workers, workers
from treadle.flows.process import after_fork
from treadle.flows.promise import Promise
from treadle.flows.scope import Scope, current_scope

T = TypeVar("T")

_thread_slots: ContextVar[asyncio.Semaphore | None] = ContextVar("treadle_thread_slots", default=None)

after_fork(lambda: _thread_slots.set(None))


async def run(flow: Flow[T]) -> T:
    """Perform a flow to its end."""
    resume: Callable[[Any], Any] = flow.send
    value: Any = None
    held_back: BaseException | None = None
    while True:
        try:
            effect = resume(value)
        except Exception as ending:
            if held_back is not None:
                raise held_back from None if isinstance(ending, StopIteration) else ending
            if not isinstance(ending, StopIteration):
                raise
            result: T = ending.value
            return result
        try:
            if type(effect) is Await and held_back is None:  # Skipping the table saves a task 3% of its time.
                resume, value = flow.send, await _await(effect)
            elif type(effect) is IO:
                # The flow must learn how its write ended, so a cancellation waits for the next effect.
                outcome: Promise[Any] = Promise()
                io_workers.submit(partial(outcome.settle_by, effect))
                held_back = await _despite_cancellation(outcome) or held_back
                resume, value = flow.send, outcome.result()
            elif held_back is not None:
                resume, value, held_back = flow.throw, held_back, None
            else:
                resume, value = flow.send, await _PERFORM[type(effect)](effect)
        except GeneratorExit:
            raise
        except BaseException as error:
            resume, value = flow.throw, error


def start(flow: Flow[T], outcome: Promise[T]) -> "asyncio.Task[None]":
    """Perform a flow in a task of its own, and settle the promise with how it ends."""
    task = asyncio.create_task(_settle(flow, outcome))
    task.add_done_callback(lambda _: outcome.settle(error=asyncio.CancelledError()))
    return task


async def _settle(flow: Flow[T], outcome: Promise[T]) -> None:
    on_loop.set(True)
    try:
        outcome.settle(await run(flow))
    except BaseException as error:
        outcome.settle(error=error)


async def stream(flow: Flow[Any], outbox: Outbox) -> AsyncGenerator[Any, None]:
    """Perform a flow, yielding what it puts in the outbox. Closing the generator cancels the flow."""
    outcome: Promise[Any] = Promise()
    outcome.then(outbox.wake_reader)
    task = outbox.open().run(start, flow, outcome)
    try:
        while outbox.items or not outcome.done:
            if outbox.items:
                yield outbox.take()
                continue
            outbox.away_since = None
            if outbox.parked:
                await run(unpark(outbox))
            else:
                await settled(outbox.arrival())
        outcome.result()
    finally:
        task.cancel()
        outbox.close()
        await _despite_cancellation(outcome)


async def settled(promise: Promise[Any]) -> None:
    if promise.done:
        return
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def wake() -> None:
        if asyncio._get_running_loop() is loop:
            resolve()
        else:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(resolve)

    promise.then(wake)
    await future


async def _despite_cancellation(promise: Promise[Any]) -> BaseException | None:
    cancellation = None
    while not promise.done:
        try:
            await settled(promise)
        except asyncio.CancelledError as error:
            cancellation = error
    return cancellation


@coroutine
def _await(fn: Callable[[], Awaitable[Any]]) -> Generator[Any, Any, Any]:
    """Await user code in a context of its own, and hold it at each `await` while a stream is full.

    Stepping it by hand gives both for a small part of the cost of an asyncio task.
    """
    context = copy_context()
    if not on_loop.get():
        context.run(on_loop.set, True)
    outboxes = open_outboxes.get()
    steps: Any = context.run(fn)
    if type(steps) is not CoroutineType:
        steps = steps.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            pending = context.run(resume, value)
        except StopIteration as stop:
            result = stop.value
            break
        try:
            resume, value = steps.send, (yield pending)
            if outboxes:
                yield from _room(outboxes).__await__()
        except BaseException as error:
            resume, value = steps.throw, error
    if outboxes:
        yield from _room(outboxes).__await__()
    return result


async def _room(outboxes: tuple[Outbox, ...]) -> None:
    for outbox in outboxes:
        if outbox.full:
            await _emptied(outbox)


async def _emptied(outbox: Outbox) -> None:
    with waiting_for(outbox, outbox.emptied()) as room:
        await settled(room)


async def _call(effect: Call) -> Any:
    slots = _thread_slots.get()
    if slots is None:
        result = await _on_thread(effect)
    else:
        async with slots:
            result = await _on_thread(effect)
    return await _await(lambda: result) if type(result) is CoroutineType else result


async def _on_thread(effect: Call) -> Any:
    scope, context = Scope(), copy_context()
    context.run(current_scope.set, scope)
    context.run(on_loop.set, False)
    context.run(_thread_slots.set, None)
    outcome: Promise[Any] = Promise()
    workers.submit(partial(outcome.settle_by, context.run, effect))
    try:
        await settled(outcome)
    except BaseException:
        scope.abandon(outcome)
        raise
    return outcome.result()


class _Group:
    """The flows of one `Parallel`.

    Its tasks double only while flows are left, so flows that never suspend share a few tasks.
    """

    def __init__(self, effect: Parallel) -> None:
        self.finished: Promise[None] = Promise()
        self.results: list[Any] = [None] * len(effect.flows)
        self.errors: dict[int, BaseException] = {}
        self.stopped = False
        self._flows = effect.flows
        self._waiting = iter(range(len(effect.flows)))
        self._tasks: dict[asyncio.Task[None], Lane | None] = {}
        self._room = min(len(effect.flows), effect.limit or len(effect.flows))
        self._lane = current_lane.get()
        self._context = copy_context()
        self._context.run(on_loop.set, True)
        self._context.run(_thread_slots.set, asyncio.Semaphore(effect.limit or THREADS_PER_GROUP))

    def add_tasks(self, wanted: int) -> None:
        for _ in range(min(wanted, self._room)):
            self._room -= 1
            context, lane = self._context.copy(), self._lane and Lane(self._lane)
            if lane is not None:
                context.run(current_lane.set, lane)
            task = asyncio.create_task(self._work(), context=context)
            self._tasks[task] = lane
            task.add_done_callback(self._remove)

    def stop(self) -> None:
        self.stopped = not self.finished.done
        for task in self._tasks:
            task.cancel()

    def _remove(self, task: "asyncio.Task[None]") -> None:
        if lane := self._tasks.pop(task):
            lane.end()
        if not self._tasks:
            self.finished.settle()

    async def _work(self) -> None:
        try:
            with closing(self._in_turn()) as flows:
                await run(flows)
        except BaseException as error:  # Such as a cancellation that a flow's last write held back.
            self.errors.setdefault(len(self._flows), error)

    def _in_turn(self) -> Flow[None]:
        """The flows that one task takes. As one flow they share a driver, which saves each 5% of its time."""
        for position, index in enumerate(self._waiting):
            if self.stopped:
                return
            if position == 0:
                self.add_tasks(2)
            try:
                self.results[index] = yield from self._flows[index]
            except GeneratorExit:
                raise
            except BaseException as error:
                self.errors[index] = error


async def _parallel(effect: Parallel) -> list[Any] | None:
    if not effect.flows:
        return []
    group = _Group(effect)
    group.add_tasks(1)
    try:
        await _wait(group.finished, effect.timeout)
    finally:
        group.stop()
        cancellation = await _despite_cancellation(group.finished)
    if cancellation is not None:
        raise cancellation
    if group.stopped:  # A timeout moves a stalled flow on without its reader.
        await run(unpark(*open_outboxes.get()))
        return None
    if group.errors:
        raise group.errors[min(group.errors)]
    return group.results


async def _wait(promise: Promise[Any], timeout: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await settled(promise)


_PERFORM = Performers(
    {
        Call: _call,
        Either: lambda effect: _await(effect.awaited),
        Sleep: lambda effect: asyncio.sleep(effect.seconds),
        Wait: lambda effect: _wait(effect.promise, effect.timeout),
        Parallel: _parallel,
        Flush: lambda effect: _emptied(current_outbox()),
    }
)
