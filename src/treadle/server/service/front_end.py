"""The middleware by which a run gets what its request's `front_end` asks for."""

from typing import Any

from treadle.agents.loans import Loan, with_one_system_message
from treadle.flows import Flow
from treadle.graph import Wrapper
from treadle.messages import AIMessage
from treadle.middleware import Middleware, ModelCallRequest
from treadle.models import ToolSpec
from treadle.server.service.requests import FrontEnd


def lent_by(front_end: FrontEnd | None) -> list[Wrapper]:
    if front_end is None or not (front_end.tools or front_end.context or front_end.joins_system_messages):
        return []
    loan = Loan(
        [ToolSpec(tool.name, tool.description, tool.parameters) for tool in front_end.tools],
        "\n\n".join(f"{each.description}:\n{each.value}" for each in front_end.context),
        front_end.joins_system_messages,
    )
    return [loan, _OneSystemMessage()] if front_end.joins_system_messages else [loan]


class _OneSystemMessage(Middleware):
    """It also reaches a model that a node calls itself."""

    def wrap_every_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[AIMessage]:
        if len(joined := with_one_system_message(request.messages)) < len(request.messages):
            request = request.replace(messages=joined)
        reply: AIMessage = yield from handler(request)
        return reply
