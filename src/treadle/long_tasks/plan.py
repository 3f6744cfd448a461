"""A plan that the model keeps up, in the state, where no summary can lose it."""

from typing import Any, TypedDict

from treadle.errors import InvalidUpdateError
from treadle.flows import Flow
from treadle.graph import Command, Task
from treadle.long_tasks.reminders import kept, results_sent, with_reminder
from treadle.messages import ToolMessage
from treadle.middleware import Middleware, ModelCallRequest
from treadle.tools import BaseTool, ToolRuntime

MOST_STEPS = 50
LONGEST_STEP = 300

_HEADING = "Your plan now has"
_MARKS = {"pending": "[ ]", "in_progress": "[>]", "done": "[x]"}
_STEP = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "minLength": 1, "maxLength": LONGEST_STEP},
        "status": {"type": "string", "enum": list(_MARKS)},
    },
    "required": ["text", "status"],
    "additionalProperties": False,
}


class PlanState(TypedDict, total=False):
    plan: list[dict[str, str]]


class _UpdatePlan(BaseTool):
    def __init__(self) -> None:
        steps = {"type": "array", "items": _STEP, "maxItems": MOST_STEPS}
        schema = {"properties": {"steps": steps}, "required": ["steps"], "additionalProperties": False}
        about = "Replace your plan. Give every step, in order, with those that are done."
        super().__init__("update_plan", about, schema, sequential=True)

    def run(self, args: dict[str, Any], runtime: ToolRuntime) -> Any:
        update = {"plan": args["steps"]}
        result = ToolMessage(_checklist(args["steps"]), runtime.tool_call_id, artifact=update)
        return [result, Command(update=update)]


class Plan(Middleware):
    """Gives the model `update_plan`, and shows it the plan again once that has left its window."""

    state_schema = PlanState
    prompt_keys = ("plan",)
    instructions = (
        "For a task of several steps, first make a plan with update_plan. "
        "Update it as you start and finish each step, and when you learn that it must change."
    )
    innermost = True

    def __init__(self) -> None:
        self.tools = (_UpdatePlan(),)

    def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[Any]:
        if steps := kept(request.task, self):
            sent, checklist = results_sent(request), _checklist(steps)
            if not sent.startswith(checklist, max(sent.rfind(_HEADING), 0)):
                request = with_reminder(request, self.longest_reminder(request.task))
        return (yield from handler(request))

    def longest_reminder(self, task: Task) -> str:
        steps = kept(task, self)
        return f"{_checklist(steps)}\nThis is newer than any plan below." if steps else ""


def _checklist(steps: list[dict[str, str]]) -> str:
    try:
        lines = [f"{_MARKS[step['status']]} {' '.join(step['text'].split())}" for step in steps]
    except (TypeError, KeyError, AttributeError):
        raise InvalidUpdateError(
            f"The state key 'plan' holds {steps!r:.80}. Set it to a list of steps, each with a 'text' and a "
            f"'status' of {', '.join(_MARKS)}. If the key is for something else, give it another name."
        ) from None
    return "\n".join([f"{_HEADING} {len(steps)} {'step' if len(steps) == 1 else 'steps'}.", *lines])
