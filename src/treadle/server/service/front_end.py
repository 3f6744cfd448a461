"""What a front end lends to one run: tools that it carries out itself, and what its user is looking at.

None of it is stored in the thread, and none of it has the operator's authority. A model reads the context as
the user's words, and a front end's tool never takes the place of one of the graph's. A call of such a tool
pauses the run with a question, whose answer is the result. So a client can give a result only for a call
that a model really made of one of the client's own tools.
"""

from collections.abc import Iterable
from typing import Any

from treadle import LLMNode, ToolNode
from treadle.flows import Flow
from treadle.graph import GraphCall, Interrupt, Wrapper, interrupt
from treadle.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from treadle.middleware import Middleware, ModelCallRequest, ToolCallRequest
from treadle.models import ToolSpec
from treadle.server.service.requests import FrontEnd
from treadle.tools.results import to_content

_CALL = "front_end_call"


def front_end_call(question: Interrupt) -> dict[str, Any] | None:
    """The `tool`, `args` and `call_id` of the call that a question stands for, if it stands for one.

    Its answer is the result's content, or `{"content": ..., "error": ...}`.
    """
    value = question.value
    return value if isinstance(value, dict) and value.get("type") == _CALL else None


def lent_by(front_end: FrontEnd | None) -> list[Wrapper]:
    """The middleware for a run."""
    if front_end is None:
        return []
    lending = [_InEachAgent(front_end)] if front_end.tools or front_end.context else []
    return [*lending, *([_OneSystemMessage()] if front_end.joins_system_messages else [])]


class _InEachAgent(Wrapper):
    """Reaches each graph that talks to the user, at any depth. One that works inside a tool does not."""

    nested = True

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end

    def wrap_graph(self, call: GraphCall, work: Flow[None]) -> Flow[None]:
        actions = [node.action for node in call.graph.nodes.values()]
        if any(isinstance(each, LLMNode | ToolNode) for each in actions) and not _is_in_a_tool(call):
            _Lending(self._front_end, any(isinstance(each, ToolNode) for each in actions)).bind(call)
        return work


def _is_in_a_tool(call: GraphCall) -> bool:
    while (task := call.caller) is not None:
        call = task.graph_call
        if (node := call.graph.nodes.get(task.node_name)) and isinstance(node.action, ToolNode):
            return True
    return False


class _Lending(Middleware):
    def __init__(self, front_end: FrontEnd, runs_tools: bool) -> None:
        self._context = "\n\n".join(f"{each.description}:\n{each.value}" for each in front_end.context)
        self._specs = {
            tool.name: ToolSpec(tool.name, tool.description, tool.parameters)
            for tool in (front_end.tools if runs_tools else ())
        }

    def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[AIMessage]:
        own = {spec.name for spec in request.tools}
        tools = (*request.tools, *(spec for name, spec in self._specs.items() if name not in own))
        if self._context:
            request = request.replace(messages=self._with_context(request.messages))
        reply: AIMessage = yield from handler(request.replace(tools=tools))
        return reply

    def _with_context(self, messages: Iterable[Any]) -> list[Any]:
        """It changes from turn to turn, so it comes late, and providers still cache what is before it."""
        told = list(messages)
        place = max((place for place, each in enumerate(told) if each.type == "human"), default=len(told))
        told.insert(place, HumanMessage(f"[The user's application gives this context:]\n{self._context}"))
        return told

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Flow[Any]:
        call = request.tool_call
        if request.tool is not None or call.name not in self._specs:
            return (yield from handler(request))
        if call.error:
            problem = f"Error: {call.name} did not run. Fix its arguments and call it again. {call.error}"
            return ToolMessage(problem, call.id, name=call.name, status="error")
        match interrupt({"type": _CALL, "tool": call.name, "args": call.copy()["args"], "call_id": call.id}):
            case {"error": str(error)} if error:
                return ToolMessage(f"The tool failed. {error}", call.id, name=call.name, status="error")
            case {"content": content}:
                return ToolMessage(content, call.id, name=call.name)
            case answer:
                return ToolMessage(to_content(answer), call.id, name=call.name)


class _OneSystemMessage(Middleware):
    """Some models obey only one system message, and some refuse a second."""

    def wrap_every_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[AIMessage]:
        texts = [each.text for each in request.messages if each.type == "system"]
        if len(texts) > 1:
            rest = [each for each in request.messages if each.type != "system"]
            request = request.replace(messages=[SystemMessage("\n\n".join(texts)), *rest])
        reply: AIMessage = yield from handler(request)
        return reply
