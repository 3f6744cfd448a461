"""Go back to a checkpoint, change the state there, and run a branch from it."""

from typing import TypedDict

from treadle import START, InMemorySaver, StateGraph


class State(TypedDict, total=False):
    topic: str
    title: str


def choose(state):
    return {"topic": "looms"}


def write(state):
    return {"title": f"A short history of {state['topic']}"}


graph = StateGraph(State).add_sequence([choose, write]).add_edge(START, "choose").compile(InMemorySaver())

if __name__ == "__main__":
    thread = {"configurable": {"thread_id": "1"}}
    print(graph.invoke({}, thread))
    before_writing = next(state for state in graph.get_state_history(thread) if state.next == ("write",))
    print(graph.invoke(None, graph.update_state(before_writing.config, {"topic": "lathes"})))
    for state in graph.get_state_history(thread):
        metadata = state.metadata or {}
        print(metadata["step"], metadata["source"], state.values)
