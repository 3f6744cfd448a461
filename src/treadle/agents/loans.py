"""What a front end lends to one run: tools that it carries out itself, and what its user is looking at.

None of it is stored in the thread, and none of it has the operator's authority. A model reads the context as
the user's words, and a front end's tool never takes the place of one of the graph's. A call of such a tool
pauses the run with a question, whose answer is the result. So a client can give a result only for a call
that a model really made of one of the client's own tools.

Treadle's own nodes get the loan as middleware. Nodes of another kind ask for it with `Loan.to`.
"""

from collections.abc import Collection, Iterable
from typing import Any

from treadle.agents.nodes import MessagesNode
from treadle.agents.roles import RunsTools
from treadle.flows import Flow
from treadle.graph import GraphCall, Interrupt, Task, Wrapper, interrupt
from treadle.messages import AIMessage, HumanMessage, SystemMessage, ToolCall, ToolMessage
from treadle.middleware import Middleware, ModelCallRequest, ToolCallRequest
from treadle.models import ToolSpec
from treadle.tools.results import to_content

_CALL = "front_end_call"


def front_end_call(question: Interrupt) -> dict[str, Any] | None:
    """The `tool`, `args` and `call_id` of the call that a question stands for, if it stands for one.

    Its answer is the result's content, or `{"content": ..., "error": ...}`.
    """
    value = question.value
    return value if isinstance(value, dict) and value.get("type") == _CALL else None


class Loan(Wrapper):
    """It reaches each graph that talks to the user, at any depth. One that works inside a tool does not."""

    nested = True

    def __init__(self, tools: Iterable[ToolSpec], context: str, joins_system_messages: bool) -> None:
        self._tools = {spec.name: spec for spec in tools}
        self._context = context
        self._joins_system_messages = joins_system_messages

    @staticmethod
    def to(task: Task | None) -> "Loan | None":
        """The loan that a running node has the use of."""
        if task is None:
            return None
        loan = next((each for each in task.middleware if isinstance(each, Loan)), None)
        return loan if loan and not _is_in_a_tool(task.graph_call) else None

    def wrap_graph(self, call: GraphCall, work: Flow[None]) -> Flow[None]:
        if _has_node(call, MessagesNode) and not _is_in_a_tool(call):
            _Lending(self, call).bind(call)
        return work

    def tools_beside(self, own: Collection[object], call: GraphCall) -> list[ToolSpec]:
        """Those to offer a model that has tools of these names. Only a tool node can hand a call over."""
        specs = self._tools.values() if _has_node(call, RunsTools) else ()
        return [spec for spec in specs if spec.name not in own]

    def told(self, messages: Iterable[Any]) -> list[Any]:
        """What a model gets of some messages. Those that this adds are Treadle's."""
        told = list(messages)
        if self._context:  # It changes each turn, so it comes late, and providers cache what is before it.
            place = max((at for at, each in enumerate(told) if each.type == "human"), default=len(told))
            told.insert(place, HumanMessage(f"[The user's application gives this context:]\n{self._context}"))
        return with_one_system_message(told) if self._joins_system_messages else told

    def result_of(self, call: ToolCall) -> ToolMessage | None:
        """Pause until the front end has carried out a call. None if it lent no such tool."""
        if call.name not in self._tools:
            return None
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


def with_one_system_message(messages: Iterable[Any]) -> list[Any]:
    """Some models obey only one system message, and some refuse a second."""
    given = list(messages)
    texts = [str(each.text) for each in given if each.type == "system"]
    if len(texts) < 2:
        return given
    return [SystemMessage("\n\n".join(texts)), *(each for each in given if each.type != "system")]


def _has_node(call: GraphCall, kind: type) -> bool:
    return any(isinstance(node.action, kind) for node in call.graph.nodes.values())


def _is_in_a_tool(call: GraphCall) -> bool:
    while (task := call.caller) is not None:
        call = task.graph_call
        if (node := call.graph.nodes.get(task.node_name)) and isinstance(node.action, RunsTools):
            return True
    return False


class _Lending(Middleware):
    def __init__(self, loan: Loan, call: GraphCall) -> None:
        self._loan, self._call = loan, call

    def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[AIMessage]:
        lent = self._loan.tools_beside({spec.name for spec in request.tools}, self._call)
        request = request.replace(messages=self._loan.told(request.messages), tools=(*request.tools, *lent))
        reply: AIMessage = yield from handler(request)
        return reply

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Flow[Any]:
        result = self._loan.result_of(request.tool_call) if request.tool is None else None
        return (yield from handler(request)) if result is None else result
