"""A tool's exception becomes its result. End users get the call's id in its place, and the log the text."""

import re
from typing import Any

from treadle.flows import Flow
from treadle.graph import Task
from treadle.server.service.log import logger
from treadle.tools.execution import Execution, Proceed, ToolWrapper

_CAUGHT_BY_A_TOOL_NODE = re.compile(r"Error: \w+[:(]")


def tells_of_an_exception(content: Any) -> bool:
    return _CAUGHT_BY_A_TOOL_NODE.match(str(content)) is not None


class ToolErrorLog(ToolWrapper):
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def wrap_tool(self, task: Task, execution: Execution, proceed: Proceed) -> Flow[Any]:
        result = yield from proceed()
        message = result[0] if isinstance(result, list) and result else result
        if getattr(message, "status", None) == "error" and tells_of_an_exception(
            content := getattr(message, "content", None)
        ):
            name, error_id = execution.tool.name, execution.call.id
            logger.error(
                "Tool %r failed in run %s (error id %s): %.2000r", name, self._run_id, error_id, content
            )
        return result
