"""What the chat UIs talk to. A worker of a fleet imports this too, so it signals through files."""

import asyncio
from pathlib import Path
from typing import TypedDict

from treadle import START, AIMessage, MessagesState, Send, StateGraph, create_agent, interrupt, tool
from treadle.testing import ScriptedModel

CALLS = {
    "weather": [("weather", {"city": "Oslo"})],
    "refund": [("refund", {"amount": 1})],
    "errands": [("weather", {"city": "Oslo"}), *(("refund", {"amount": amount}) for amount in (1, 2, 3))],
    "colour": [("ask", {"question": "Which colour?"})],
    "delegate": [("helper", {"task": "weather"})],
}


def reply(request):
    last = request.messages[-1]
    if last.type == "tool":
        return "That is all."
    if last.text == "fail":
        return RuntimeError("the model is down")
    calls = [("wait", {"path": last.text})] if last.text.startswith("/") else CALLS.get(last.text)
    if calls:
        return AIMessage("One moment.", tool_calls=[{"name": name, "args": args} for name, args in calls])
    return f"You said {last.text}"


@tool
def weather(city: str) -> str:
    """Today's weather, in the words of a model that the chat must not show as a reply."""
    return (
        ScriptedModel([AIMessage(f"rain in {city}", usage={"output_tokens": 3})]).invoke("Look outside.").text
    )


@tool(needs_approval=True)
def refund(amount: int) -> str:
    """Pay some money back."""
    return f"refunded {amount}"


@tool
def ask(question: str) -> str:
    """Ask the user."""
    return f"they said {interrupt(question)}"


@tool
async def wait(path: str) -> str:
    """Wait until a file is there."""
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return "waited"


helper = create_agent(ScriptedModel(reply), [weather], name="helper")
chat = create_agent(ScriptedModel(reply), [weather, refund, ask, wait, helper.as_tool(description="Helps.")])
nested = StateGraph(MessagesState).add_node("inner", chat).add_edge(START, "inner").compile()
outer = StateGraph(MessagesState).add_node("middle", nested).add_edge(START, "middle").compile()


class Settings(TypedDict, total=False):
    tone: str
    length: int


class Report(TypedDict, total=False):
    seen: dict


def report(state, config, runtime):
    given = {key: config["configurable"].get(key) for key in ("city", "language")}
    return {"seen": {**given, "context": runtime.context, "tags": config.get("tags")}}


mirror = StateGraph(Report, context_schema=Settings).add_node(report).add_edge(START, "report").compile()


async def sing(word):
    return {"messages": await ScriptedModel([" ".join([word] * 20)]).ainvoke("Sing.")}


choir = StateGraph(MessagesState).add_node(sing)
choir = choir.add_conditional_edges(
    START, lambda state: [Send("sing", word) for word in ("la", "do")]
).compile()


async def ponder(state):
    """Its tokens are out long before its reply is in the state."""
    reply = await ScriptedModel(["Let me think."]).ainvoke("Think.")
    await wait.ainvoke({"path": state["messages"][-1].text})
    return {"messages": reply}


slow = StateGraph(MessagesState).add_node(ponder).add_edge(START, "ponder").compile()

GRAPHS = {name: globals()[name] for name in ("chat", "nested", "outer", "mirror", "choir", "slow")}
MODELS = {"loud": ScriptedModel(lambda request: request.messages[-1].text.upper())}
