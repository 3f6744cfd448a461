"""Closing the calls of a tool node that will never finish, because new input has taken its place.

Every call gets a result. It says truly whether the call did not run, ran, or may have run, so that the
model neither repeats what was done nor takes for done what was not.
"""

from collections.abc import Iterator
from typing import Any

from treadle import flows
from treadle.agents.calls import INNER, Bench
from treadle.agents.handoffs import Handoff
from treadle.graph import Task
from treadle.messages import ToolCall, ToolMessage
from treadle.messages.repair import NO_RESULT
from treadle.middleware.chains import HANDLED
from treadle.tools import approvals
from treadle.tools.execution import APPROVED, DOUBT, is_outdated
from treadle.tools.graphs import AgentTool
from treadle.tools.idempotency import CallKey
from treadle.tools.results import Result, commands_of, failure, joined, message_of

DECLINED = "The user sent a new message instead of approving this call, so it was declined and did not run."
UNANSWERED = "This call waited for an answer, and was declined when the user sent a new message instead."
CALLED_OFF = "This handoff was called off, because the user sent a new message first."
WITHHELD = "This call ran, but the user sent a new message before its result was passed on."
SHOWN_OF_A_RESULT = 500


def closed(bench: Bench, call: ToolCall, key: str, task: Task) -> Result:
    """The result of a call if it has one, and else why it never will."""
    tool, progress = bench.tools.get(call.name), task.progress
    if isinstance(tool, Handoff):
        return failure(call, CALLED_OFF)
    if (recorded := task.recall(key)) is not None:
        result: Result = recorded
        return result
    marks = {
        name.removeprefix(f"{key}/"): task.recall(name)
        for name in progress.recorded
        if name.startswith(f"{key}/")
    }
    own = {name: value for name, value in marks.items() if "/" not in name}
    for name, value in reversed(own.items()):
        if (
            name.startswith((APPROVED, HANDLED))
            and isinstance(value, list)
            and value
            and not is_outdated(value[0])
        ):
            # Hooks may hide or change a result, and these have not seen it to the end.
            return joined(failure(call, WITHHELD), commands_of(value[0])) if bench.middleware else value[0]
    is_in_doubt = any(name.endswith(DOUBT) and value for name, value in own.items())
    if not is_in_doubt and approvals.is_asked(call, progress.open_questions):
        return failure(call, DECLINED)
    only_waited = progress.open_questions and progress.open_questions == progress.questions
    is_unknown = is_in_doubt or progress.has_failed or not only_waited
    if is_unknown and tool is not None and tool.reads_runtime and not tool.only_steers:
        flows.run(CallKey.of(task, key, call, tool.spec)).leave_open()
    inner = list(_inner_results(marks))
    done, commands = list(map(message_of, inner)), [each for result in inner for each in commands_of(result)]
    if isinstance(tool, AgentTool):
        done, commands = tool.work_so_far(task, key)
    message = failure(call, (NO_RESULT if is_unknown else UNANSWERED) + _listed(done))
    return joined(message, commands)


def _inner_results(marks: dict[str, Any]) -> Iterator[Result]:
    """The finished calls that a tool made, less those that are part of another's result."""
    finished = {name for name in marks if name.rpartition("/")[2].startswith(INNER)}
    for name, result in marks.items():
        parents = (name[:end] for end, letter in enumerate(name) if letter == "/")
        if name in finished and finished.isdisjoint(parents):
            yield result


def _listed(results: list[ToolMessage]) -> str:
    lines = [f"\n- {result.name}: {result.text[:SHOWN_OF_A_RESULT]}" for result in results]
    return "".join([" Its own tool calls so far:", *lines]) if lines else ""
