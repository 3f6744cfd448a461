"""A travel desk on `create_react_agent`."""

from dataclasses import dataclass
from typing import Annotated

from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage, ToolMessage, trim_messages
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import InjectedState, ToolNode, create_react_agent
from langgraph.prebuilt.chat_agent_executor import AgentState, AgentStatePydantic
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from tests.support.fake_provider import Reply

GPT, CLAUDE = ChatOpenAI(model="gpt-4o"), ChatAnthropic(model="claude-sonnet-4-5")
THREAD = {"configurable": {"thread_id": "trip", "user": "ada"}, "max_concurrency": 1}


class Trip(AgentState):
    traveller: str
    booked: str


class Itinerary(BaseModel):
    """Where the traveller goes."""

    city: str
    nights: int


@dataclass
class Plan:
    premium: bool


@tool
def fare(city: str) -> dict:
    """The fare to a city."""
    return {"city": city, "euros": 40 * len(city)}


@tool
def book(
    city: str, who: Annotated[str, InjectedState("traveller")], call_id: Annotated[str, InjectedToolCallId]
) -> Command:
    """Book a flight."""
    return Command(update={"booked": city, "messages": [ToolMessage(f"{who} flies.", tool_call_id=call_id)]})


@tool(return_direct=True)
def hotline() -> str:
    """The number to ring."""
    return "555 0100"


def calls(*named):
    return Reply(
        calls=[(name, args, f"call_{name}_{'_'.join(map(str, args.values()))}") for name, args in named]
    )


def asks(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def story_a_booking_is_streamed_node_by_node(provider):
    def prompt(state, config: RunnableConfig):
        seat = get_store().get(("seats",), config["configurable"]["user"]).value["seat"]
        return [SystemMessage(f"Help {state['traveller']}, who likes the {seat}."), *state["messages"]]

    store = InMemoryStore()
    store.put(("seats",), "ada", {"seat": "aisle"})
    agent = create_react_agent(
        GPT,
        [fare, book],
        prompt=prompt,
        state_schema=Trip,
        checkpointer=InMemorySaver(),
        store=store,
        name="desk",
    )
    provider.script(
        calls(("fare", {"city": "Rome"}), ("fare", {"city": "Oslo"})), calls(("book", {"city": "Oslo"}))
    )
    provider.script("Booked.", "To Oslo.")
    updates = list(agent.stream(asks("Somewhere cheap.", traveller="Ada"), THREAD, stream_mode="updates"))
    return (
        updates,
        agent.invoke(asks("Where to?"), THREAD),
        sorted((edge.source, edge.target) for edge in agent.get_graph().edges),
    )


async def story_tokens_carry_their_node(provider):
    prompt = ChatPromptTemplate([("system", "Be brief."), MessagesPlaceholder("messages")])
    agent = create_react_agent("anthropic:claude-sonnet-4-5", [fare], prompt=prompt)
    provider.script(calls(("fare", {"city": "Rome"})), "It is 160 euros.")
    stream = agent.astream(asks("Rome?"), stream_mode="messages")
    return [(str(chunk.text), about["langgraph_node"]) async for chunk, about in stream if chunk.text]


def story_hooks_trim_the_request_and_ask_a_person(provider):
    def shorten(state):
        kept = trim_messages(state["messages"], max_tokens=3, token_counter=len, start_on="human")
        return {"llm_input_messages": kept}

    def review(state):
        refused = [call for call in state["messages"][-1].tool_calls if not interrupt(call["args"])]
        return {"messages": [ToolMessage("Not there.", tool_call_id=call["id"]) for call in refused]}

    agent = create_react_agent(
        CLAUDE,
        [fare],
        prompt="Be brief.",
        pre_model_hook=shorten,
        post_model_hook=review,
        checkpointer=InMemorySaver(),
    )
    provider.script(calls(("fare", {"city": "Rome"})), "No, then.", calls(("fare", {"city": "Oslo"})), "160.")
    inputs = [asks("Rome?"), Command(resume=False), asks("Oslo?"), Command(resume=True)]
    return [(agent.invoke(given, THREAD), agent.get_state(THREAD).next) for given in inputs]


def story_a_hook_rewrites_the_history_of_a_pydantic_state(provider):
    class Notes(AgentStatePydantic):
        rewrites: int = 0

    def forget(state: Notes):
        last = HumanMessage(state.messages[-1].text.upper())
        history = [RemoveMessage(REMOVE_ALL_MESSAGES), last]
        return {"messages": history, "llm_input_messages": [last], "rewrites": state.rewrites + 1}

    agent = create_react_agent(
        GPT, [], pre_model_hook=forget, state_schema=Notes, checkpointer=InMemorySaver()
    )
    return [agent.invoke(asks(text), THREAD) for text in ("one", "two")]


async def story_a_model_is_picked_for_each_call_and_gives_an_itinerary(provider):
    async def pick(state, runtime):
        return (ChatOpenAI(model="gpt-4.1") if runtime.context.premium else GPT).bind_tools([fare])

    agent = create_react_agent(
        pick,
        [fare],
        response_format=("Sum up.", Itinerary),
        context_schema=Plan,
        checkpointer=InMemorySaver(),
    )
    provider.script(calls(("fare", {"city": "Rome"})), "Go to Rome.", '{"city": "Rome", "nights": 2}')
    result = await agent.ainvoke(asks("Plan it."), THREAD, context=Plan(premium=True))
    return result, (await agent.aget_state(THREAD)).values["structured_response"]


def story_a_call_is_edited_before_it_runs(provider):
    agent = create_react_agent(
        GPT.bind_tools([fare], parallel_tool_calls=False),
        ToolNode([fare]),
        interrupt_before=["tools"],
        checkpointer=InMemorySaver(),
    )
    provider.script(calls(("fare", {"city": "Rome"})), "Done.")
    agent.invoke(asks("Rome?"), THREAD)
    paused = agent.get_state(THREAD)
    reply = paused.values["messages"][-1]
    reply.tool_calls[0]["args"]["city"] = "Paris"
    agent.update_state(THREAD, {"messages": [reply]})
    return paused.next, agent.invoke(None, THREAD)


def story_the_run_ends_at_a_direct_tool_or_at_its_last_step(provider):
    agent = create_react_agent(GPT, [fare, hotline], version="v1")
    provider.script(calls(("fare", {"city": "Rome"}), ("hotline", {})))
    provider.script(calls(("fare", {"town": "Rome"})), calls(("fare", {"city": "Oslo"})))
    return list(agent.stream(asks("Help."))), agent.invoke(asks("Go on."), {"recursion_limit": 4})
