"""Hooks add today's date to the prompt and log each tool call. A fallback covers for a model that is down."""

from datetime import date

from treadle import AIMessage, ModelError, create_agent, wrap_model_call, wrap_tool_call
from treadle.testing import ScriptedModel


def stock(item: str) -> int:
    """How many of an item are in stock."""
    return 3


@wrap_model_call
def dated(request, handler):
    return handler(request.replace(system_prompt=f"Today is {date.today()}."))


@wrap_tool_call
def logged(request, handler):
    result = handler(request)
    print(f"{request.name}({request.args}) gave {result.text}")
    return result


down = ScriptedModel(lambda request: ModelError("The provider is down."))
spare = ScriptedModel([AIMessage(tool_calls=[{"name": "stock", "args": {"item": "tea"}}]), "Three are left."])
agent = create_agent(down.with_fallbacks([spare]), [stock], middleware=[dated, logged])

if __name__ == "__main__":
    print(agent.invoke({"messages": "Any tea?"})["messages"][-1].text)
