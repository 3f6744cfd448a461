"""Giving a ported agent's model what a front end has lent to the run."""

from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableBinding

from treadle.agents.loans import Loan
from treadle.graph import Task, current_task
from treadle.langchain.messages import as_langchain_messages


def with_loan(model: Any, messages: Any) -> tuple[Any, Any]:
    """The model, which has its own tools bound, and its input. Without a loan they stay as they are."""
    task = current_task()
    if task is None or (loan := Loan.to(task)) is None:
        return model, messages
    if hasattr(messages, "to_messages"):  # A prompt template has made it.
        messages = messages.to_messages()
    if isinstance(messages, list):
        given: list[BaseMessage] = as_langchain_messages(messages)
        messages = as_langchain_messages(loan.told(given))
    return _with_tools(model, loan, task), messages


def _with_tools(model: Any, loan: Loan, task: Task) -> Any:
    """Bound tools are in their provider's own shape, so the model is asked for that of the lent ones."""
    bare, settings = (model.bound, model.kwargs) if isinstance(model, RunnableBinding) else (model, {})
    own = settings.get("tools") or []
    names = {(shape.get("function") or shape).get("name") for shape in own if isinstance(shape, dict)}
    specs = loan.tools_beside(names, task.graph_call)
    if not specs or not isinstance(bare, BaseChatModel):
        return model
    functions = [{"name": s.name, "description": s.description, "parameters": s.parameters} for s in specs]
    lent = bare.bind_tools([{"type": "function", "function": function} for function in functions])
    return model.bind(tools=[*own, *getattr(lent, "kwargs", {}).get("tools", ())])
