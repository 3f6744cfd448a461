"""A to-do list that the model keeps in the state, under "todos"."""

from typing import Annotated, Any, Literal, NotRequired

from langchain_core.messages import SystemMessage, ToolMessage
from langchain_core.tools import tool
from typing_extensions import TypedDict

from treadle.flows import Flow
from treadle.langchain.command import Command
from treadle.langchain.injection import ToolRuntime
from treadle.langchain.middleware.base import AgentMiddleware, AgentState, ModelRequest, OmitFromInput
from treadle.langchain.middleware.forms import Handler, async_form, wrap_forms
from treadle.langchain.transcripts import answer, last_exchange

WRITE_TODOS_SYSTEM_PROMPT = """\
For work of three steps or more, keep a plan with the write_todos tool, which the user can see. Mark a step
in_progress as you begin it and completed as soon as it is done, and change the plan as you learn more. Do
simple requests without a plan. When the work is done, give the user your answer in a message of its own."""
"""What `TodoListMiddleware` adds to the system prompt by default."""

WRITE_TODOS_TOOL_DESCRIPTION = """\
Replace your to-do list. Give the whole list each time, in order, with each step's status: pending,
in_progress or completed. A step is completed only if it is wholly done. Call this once in a reply."""
"""The default description of the tool `write_todos`."""


class Todo(TypedDict):
    """One step of the plan."""

    content: str
    status: Literal["pending", "in_progress", "completed"]


class PlanningState(AgentState):
    """The state key in which `TodoListMiddleware` keeps the list."""

    todos: NotRequired[Annotated[list[Todo], OmitFromInput]]


def _write_todos(todos: list[Todo], runtime: ToolRuntime) -> Any:
    receipt = ToolMessage(f"Updated todo list to {todos}", tool_call_id=runtime.tool_call_id)
    return Command(update={"todos": todos, "messages": [receipt]})


class TodoListMiddleware(AgentMiddleware):
    """Gives the model the tool `write_todos`, and the state the key `todos`."""

    state_schema = PlanningState

    def __init__(
        self,
        *,
        system_prompt: str = WRITE_TODOS_SYSTEM_PROMPT,
        tool_description: str = WRITE_TODOS_TOOL_DESCRIPTION,
    ) -> None:
        self.system_prompt, self.tool_description = system_prompt, tool_description
        self.tools = [tool("write_todos", description=tool_description)(_write_todos)]

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        blocks: list[Any] = request.system_message.content_blocks if request.system_message else []
        added = {"type": "text", "text": "\n\n" * bool(blocks) + self.system_prompt}
        return (yield handler(request.override(system_message=SystemMessage([*blocks, added]))))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)

    def after_model(self, state: Any, runtime: Any) -> Any:
        calls = [call for call in last_exchange(state).unanswered if call["name"] == "write_todos"]
        advice = "Error: the list was not changed. Call write_todos once, with the whole list."
        return {"messages": [answer(call, advice) for call in calls]} if len(calls) > 1 else None

    aafter_model = async_form("after_model")
