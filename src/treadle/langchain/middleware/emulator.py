"""Trying an agent without running its tools."""

from collections.abc import Sequence
from typing import Any

from treadle.flows import Flow
from treadle.langchain.middleware.base import AgentMiddleware
from treadle.langchain.middleware.forms import Handler, as_model, aside, names_of, wrap_forms
from treadle.langchain.runnables import invoking
from treadle.langchain.tool_node import ToolCallRequest
from treadle.langchain.transcripts import answer

_PROMPT = """\
Stand in for a tool in a test. Reply with a believable result of this call, and with nothing else.

The tool: {name}
What it does: {description}
The arguments: {args}"""


class LLMToolEmulator(AgentMiddleware):
    """A model makes up the results of these tools, or of all."""

    def __init__(self, *, tools: Sequence[Any] | None = None, model: Any = None) -> None:
        self._names = names_of(tools)
        self.model = as_model(model or "anthropic:claude-sonnet-4-6", temperature=1)

    def _around_tool(self, request: ToolCallRequest, handler: Handler) -> Flow[Any]:
        call = request.tool_call
        if self._names is not None and call["name"] not in self._names:
            return (yield handler(request))
        description = request.tool.description if request.tool else "It is not known."
        prompt = _PROMPT.format(name=call["name"], description=description, args=call["args"])
        reply = yield from invoking(self.model, prompt, aside("tool_emulation"))
        return answer(call, str(reply.text), "success")

    wrap_tool_call, awrap_tool_call = wrap_forms(_around_tool)
