"""A budget stops an agent whose subagent would search for ever, and the thread goes on afterwards."""

from treadle import AIMessage, Budget, BudgetExceededError, InMemorySaver, create_agent
from treadle.testing import ScriptedModel


def search(query: str) -> str:
    """Search the archive."""
    return "Nothing found."


again = AIMessage(tool_calls=[{"name": "search", "args": {"query": "gold"}}])
digger = create_agent(ScriptedModel(lambda request: again), [search], name="digger")

model = ScriptedModel(
    [AIMessage(tool_calls=[{"name": "digger", "args": {"task": "Find gold"}}]), "I have stopped."]
)
agent = create_agent(model, [digger.as_tool()], budget=Budget(model_calls=5), checkpointer=InMemorySaver())

if __name__ == "__main__":
    thread = {"configurable": {"thread_id": "dig"}}
    try:
        agent.invoke({"messages": "Find gold."}, thread)
    except BudgetExceededError as error:
        print(error)
    print(agent.invoke({"messages": "Never mind."}, thread)["messages"][-1].text)
