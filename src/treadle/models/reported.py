"""Making another library's model call count as one of the run's own.

Such a library only calls back when its call begins and ends, while middleware and spans wrap a call. So the
wrapping runs on a thread of its own, around a stand-in that waits to be told how the real call ended.
"""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial

from treadle import flows
from treadle.flows import Flow, Promise, Wait
from treadle.flows.pool import workers
from treadle.flows.scope import block_on
from treadle.graph import Task, as_task
from treadle.messages import AIMessage
from treadle.models.base import ChatModel, model_wrappers
from treadle.models.events import TokenSink, UsageEvent
from treadle.models.notes import note_call, noting_task
from treadle.models.request import ModelRequest


class ReportedCall:
    """Create it just before the call, which it may refuse by raising. Then call `end` or `fail`.

    `request` is called only if the task is stored, or has middleware or observers that may read it.
    """

    answer: AIMessage | None = None
    """Set if middleware, such as a replay, has answered. The call must then not be made."""

    def __init__(self, task: Task, name: str, request: Callable[[], ModelRequest]) -> None:
        self._task, self._name = task, name
        self._model = _StandIn(name) if self.blocks(task) else None
        self._request = request() if self._model or noting_task(task) else ModelRequest()
        if self._model is not None:
            self._done: Promise[AIMessage] = Promise()
            self._done.then(self._model.reached.settle)
            attempt = as_task(task, _attempt(self._model, self._request))
            workers.submit(partial(self._done.settle_by, copy_context().run, flows.run, attempt))
            block_on(self._model.reached)
            if self._done.done:
                self.answer = self._done.result()

    @staticmethod
    def blocks(task: Task) -> bool:
        """Whether reporting a call waits for another thread, and so should be kept off an event loop."""
        return task.is_watched or bool(model_wrappers(task))

    def end(self, reply: AIMessage) -> None:
        """Count the reply. This raises whatever middleware raises on seeing it."""
        if self._model is None:
            note_call(self._task, self._request, reply)
            if reply.usage is not None:
                self._task.emit(UsageEvent, model=reply.model or self._name, usage=reply.usage)
        else:
            self._model.outcome.settle(reply)
            block_on(self._done)
            self._done.result()

    def fail(self, error: BaseException) -> None:
        """Report that the call raised this error."""
        if self._model is not None:
            self._model.outcome.settle(error=error)
            block_on(self._done)
        elif isinstance(error, Exception):
            note_call(self._task, self._request, type(error).__name__)


class _StandIn(ChatModel):
    def __init__(self, name: str) -> None:
        self.name = name
        self.reached: Promise[None] = Promise()
        self.outcome: Promise[AIMessage] = Promise()

    def reply(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        self.reached.settle()
        yield Wait(self.outcome)
        return self.outcome.result()


def _attempt(model: ChatModel, request: ModelRequest) -> Flow[AIMessage]:
    """A flow of its own, so that `attempt` looks for the running task only once `as_task` has set it."""
    return (yield from model.attempt(request, None))
