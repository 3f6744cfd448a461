import sqlite3

from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import MemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from tests.support.fake_provider import Reply

from .lessons import calculator, essayist, summariser

THREAD = {"configurable": {"thread_id": "1"}}


def breakpoints(provider):
    graph = calculator().compile(interrupt_before=["tools"], checkpointer=MemorySaver())
    provider.script(Reply(calls=[("multiply", {"a": 2, "b": 3})]), "It is 8.", "No sum needed.")
    yield list(graph.stream({"messages": HumanMessage(content="2 times 3?")}, THREAD, stream_mode="values"))
    reply = graph.get_state(THREAD).values["messages"][-1]
    reply.tool_calls[0]["args"]["b"] = 4
    graph.update_state(THREAD, {"messages": reply})
    yield graph.get_state(THREAD).next, graph.invoke(None, THREAD)
    history = list(graph.get_state_history(THREAD))
    yield [(each.next, each.values, each.metadata["step"]) for each in history]
    first = history[-2]
    fork = graph.update_state(
        first.config, {"messages": [HumanMessage("Hi", id=first.values["messages"][0].id)]}
    )
    yield graph.invoke(None, fork)
    yield sorted((edge.source, edge.target, edge.conditional) for edge in graph.get_graph().edges)


def summaries():
    graph = summariser().compile(
        checkpointer=SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))
    )
    for said in ("I am Ana.", "I row.", "What do I do?", "Word " * 9):
        yield graph.invoke({"messages": [said]}, THREAD)
    state = graph.get_state(THREAD)
    yield state.next, state.tasks[0].interrupts
    graph.update_state(THREAD, {"messages": [HumanMessage("Short.", id=state.values["messages"][-1].id)]})
    yield graph.invoke(None, THREAD)


def run(provider):
    results = [*breakpoints(provider), *summaries()]
    provider.script('{"topics": ["oars", "tides"]}')
    return results, essayist().compile(checkpointer=MemorySaver()).invoke({"subject": "Rowing"}, THREAD)
