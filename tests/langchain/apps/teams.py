"""A supervised research team, and a swarm at an airline's desk."""

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import ToolNode, create_react_agent
from langgraph.types import Command, interrupt
from langgraph_supervisor import create_forward_message_tool, create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

from tests.support.fake_provider import Reply

GPT, CLAUDE = ChatOpenAI(model="gpt-4o"), ChatAnthropic(model="claude-sonnet-4-5")
THREAD = {"configurable": {"thread_id": "team"}, "max_concurrency": 1}


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
def rebook(day: str) -> str:
    """Move the flight."""
    return f"Moved to {day}." if interrupt(f"Move to {day}?") else "Left as it was."


def calls(*names, **args):
    return Reply(calls=[(name, args, f"call_{name}") for name in names])


def asks(text):
    return {"messages": [{"role": "user", "content": text}]}


def workers(model):
    return [
        create_react_agent(model, [add], prompt="You count.", name="counter"),
        create_agent(model, [rebook], system_prompt="You book.", name="booker"),
    ]


def story_a_supervisor_delegates_and_a_worker_pauses(provider):
    team = create_supervisor(workers(GPT), model=GPT, tools=[add], prompt="You lead.")
    team = team.compile(checkpointer=InMemorySaver())
    provider.script(calls("transfer_to_counter"), calls("add", a=1, b=2), "It is 3.")
    provider.script(calls("transfer_to_booker"), calls("rebook", day="3 May"), "Moved.", "All done.")
    nodes = [[*update] for update in team.stream(asks("Fly on day 1 + 2."), THREAD, stream_mode="updates")]
    return nodes, team.invoke(Command(resume=True), THREAD), sorted(team.get_graph().nodes)


async def story_a_supervisor_names_its_workers_and_forwards_a_reply(provider):
    team = create_supervisor(
        workers(CLAUDE)[:1],
        model=CLAUDE,
        tools=ToolNode([create_forward_message_tool()]),
        output_mode="full_history",
        include_agent_name="inline",
        handoff_tool_prefix="ask_",
    ).compile()
    provider.script(calls("ask_counter"), calls("add", a=2, b=2), "It is 4.")
    provider.script(calls("forward_message", from_agent="Counter"))
    return await team.ainvoke(asks("2 + 2?"))


def story_a_supervisor_hands_over_silently(provider):
    team = create_supervisor(workers(GPT)[:1], model=GPT, add_handoff_messages=False, supervisor_name="lead")
    provider.script(calls("transfer_to_counter"), "It is 5.", "Five.")
    return team.compile().invoke(asks("2 + 3?"))


def story_a_swarm_remembers_who_is_speaking(provider):
    to_booker, to_counter = (
        create_handoff_tool(agent_name="booker"),
        create_handoff_tool(agent_name="counter"),
    )
    agents = [
        create_react_agent(GPT, [add, to_booker], prompt="You count.", name="counter"),
        create_agent(CLAUDE, [rebook, to_counter], system_prompt="You book.", name="booker"),
    ]
    swarm = create_swarm(agents, default_active_agent="counter").compile(checkpointer=InMemorySaver())
    provider.script(calls("transfer_to_booker"), calls("rebook", day="Monday"), "Moved.")
    provider.script(calls("transfer_to_counter"), calls("add", a=4, b=5), "It is 9.")
    turns = [
        swarm.invoke(given, THREAD) for given in (asks("Move it."), Command(resume=True), asks("4 + 5?"))
    ]
    return turns, sorted((edge.source, edge.target) for edge in swarm.get_graph().edges if edge.conditional)
