"""A mail assistant that sorts, drafts, asks before it sends, and learns from what it is told."""

from typing import Literal

from langchain.chat_models import init_chat_model
from langchain.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt.interrupt import HumanInterrupt, HumanInterruptConfig
from langgraph.store.base import BaseStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict


class Mail(TypedDict):
    mail: dict


class State(MessagesState):
    mail: dict
    verdict: Literal["ignore", "answer"]


class Sorting(BaseModel):
    """How to treat a mail."""

    verdict: Literal["ignore", "answer"]


@tool
def send(to: str, text: str) -> str:
    """Send a mail."""
    return f"Sent {text!r} to {to}"


@tool
class Finished(BaseModel):
    """Nothing more to do."""

    finished: bool


llm = init_chat_model("anthropic:claude-haiku-4-5")
sorter = llm.with_structured_output(Sorting)
drafter = llm.bind_tools([send, Finished], tool_choice="any")


def habits(store):
    if kept := store.get(("mail", "habits"), "style"):
        return kept.value["text"]
    store.put(("mail", "habits"), "style", {"text": "Be brief."})
    return "Be brief."


def sort(state: State, store: BaseStore) -> Command[Literal["answer", "__end__"]]:
    prompt = [
        {"role": "system", "content": habits(store)},
        {"role": "user", "content": state["mail"]["text"]},
    ]
    verdict = sorter.invoke(prompt).verdict
    if verdict == "ignore":
        return Command(goto=END, update={"verdict": verdict})
    opening = [{"role": "user", "content": f"Answer this: {state['mail']}"}]
    return Command(goto="answer", update={"verdict": verdict, "messages": opening})


def draft(state: State, store: BaseStore):
    return {"messages": [drafter.invoke([{"role": "system", "content": habits(store)}] + state["messages"])]}


def review(state: State, store: BaseStore) -> Command[Literal["draft"]]:
    reply, results = state["messages"][-1], []
    for call in reply.tool_calls:
        allowed = HumanInterruptConfig(
            allow_ignore=False, allow_respond=True, allow_edit=True, allow_accept=True
        )
        request = HumanInterrupt(
            action_request={"action": call["name"], "args": call["args"]}, config=allowed
        )
        [response] = interrupt([request])
        if response["type"] == "edit":
            edited = {**call, "args": response["args"]["args"]}
            results.append(reply.model_copy(update={"tool_calls": [edited]}))
            text = send.invoke(edited["args"])
        else:
            store.put(("mail", "habits"), "style", {"text": f"{habits(store)} {response['args']}"})
            text = f"Not sent. {response['args']}"
        results.append({"role": "tool", "content": text, "tool_call_id": call["id"]})
    return Command(goto="draft", update={"messages": results})


def after_draft(state: State, store: BaseStore) -> Literal["review", "__end__"]:
    return END if state["messages"][-1].tool_calls[0]["name"] == "Finished" else "review"


answering = StateGraph(State).add_node(draft).add_node(review).add_edge(START, "draft")
answering.add_conditional_edges("draft", after_draft, {"review": "review", END: END})

workflow = (
    StateGraph(State, input=Mail)
    .add_node(sort)
    .add_node("answer", answering.compile())
    .add_edge(START, "sort")
)
