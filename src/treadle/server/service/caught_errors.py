"""Exceptions that an agent catches become messages. The model gets their text, and end users do not."""

import re
from typing import Any

from treadle.flows import Flow
from treadle.graph import Overwrite, Task
from treadle.messages import BaseMessage
from treadle.server.service.log import logger
from treadle.tools.execution import Execution, Proceed, ToolWrapper

_MODEL_GAVE_UP = "Model call failed after "
"""How the reply begins that a ported ModelRetryMiddleware makes of a model's exception."""

_CAUGHT = re.compile(r"Error: \w+[:(]|Tool \S+ failed after \d+ attempts? with ")
"""The words of a tool node, and those of a ported ToolRetryMiddleware."""

_QUOTED = re.compile(r"^- \S+: Error: \w+[:(]", re.MULTILINE)
"""How the result of an unfinished call lists one of its own calls that raised."""


def without_caught_errors(value: Any) -> Any:
    """A message or a list of them, each in its own class. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        return [*map(_without_error, value)]
    if isinstance(value, Overwrite):
        return Overwrite(without_caught_errors(value.value))
    return _without_error(value)


def _without_error(item: Any) -> Any:
    kind, content = _field(item, "type"), _field(item, "content")
    if not isinstance(kind, str):  # A data frame's column, for one, cannot be compared.
        return item
    if kind == "ai" and isinstance(content, str) and content.startswith(_MODEL_GAVE_UP):
        text = "The model failed. The operator can read why in this thread."
    elif kind == "tool" and _field(item, "status") == "error" and _tells_of_an_exception(content):
        error_id = _field(item, "tool_call_id")
        text = f"Error: the tool failed. The server's log says why, under the error id {error_id}."
    else:
        return item
    if isinstance(item, dict):
        return {**item, "content": text}
    if isinstance(item, BaseMessage):
        return item.replace(content=text)
    return item.model_copy(update={"content": text}) if hasattr(item, "model_copy") else text


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def _tells_of_an_exception(content: Any) -> bool:
    return bool(_CAUGHT.match(text := str(content)) or _QUOTED.search(text))


class ToolErrorLog(ToolWrapper):
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def wrap_tool(self, task: Task, execution: Execution, proceed: Proceed) -> Flow[Any]:
        try:
            result = yield from proceed()
        except Exception as error:  # Ported code makes a result of it further out.
            self._log(execution, error)
            raise
        message = result[0] if isinstance(result, list) and result else result
        content = getattr(message, "content", None)
        if getattr(message, "status", None) == "error" and _tells_of_an_exception(content):
            self._log(execution, content)
        return result

    def _log(self, execution: Execution, problem: object) -> None:
        name, error_id = execution.tool.name, execution.call.id
        logger.error("Tool %r failed in run %s (error id %s): %.2000r", name, self._run_id, error_id, problem)
