"""A node's `error_handler`, which takes over the job once the node has failed for the last time.

The failure is recorded first, so that a handler that pauses is resumed without the node running again.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from treadle.engine.interface.control import NodeError
from treadle.engine.interface.task import FlowNode, Function, Task
from treadle.engine.run.attempt import Attempt
from treadle.engine.thread.jobs import FAILED, HANDLED
from treadle.errors import RunDrainedError, StorageError, ThreadVersionError, TreadleError
from treadle.flows import Flow

_NOT_THE_NODES = (StorageError, RunDrainedError, ThreadVersionError)


class HandlerNode(FlowNode):
    def __init__(self, function: Function, takes_error_as: str | None) -> None:
        self._function, self._parameter = function, takes_error_as

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        assert isinstance(task, Attempt) and task.handles is not None
        given = {self._parameter: NodeError(task.node_name, task.handles)} if self._parameter else {}
        return (yield task.effect(replace(self._function, fn=partial(self._function.fn, **given)), state))


def after_failure(task: Attempt, error: Exception) -> Attempt | None:
    """The handler's attempt, unless the error is of the thread and not of the node."""
    if isinstance(error, _NOT_THE_NODES):
        return None
    task.frame.report(task.checkpoint, task.job, "result", f"{error!r:.2000}", HANDLED, task.notes)
    return _handling(task, error)


def first_attempt(task: Attempt) -> Attempt:
    """The handler's attempt if it had taken over. If it failed as well, the node is tried again."""
    failure = task.node.handler and task.job.recorded.get(HANDLED)
    if failure and task.job.status is FAILED:
        task.frame.report(task.checkpoint, task.job, "result", None, HANDLED)
        return task
    return _handling(task, TreadleError(failure)) if failure else task


def _handling(task: Attempt, error: Exception) -> Attempt:
    assert task.node.handler is not None
    handler = Attempt(task.frame, task.job)
    # Its own key keeps its questions and recorded calls apart from the node's.
    handler.node, handler.key, handler.handles = task.node.handler, "!handler", error
    return handler
