"""Record a conversation, then check two versions of the agent against it."""

from treadle import AIMessage, Command, InMemorySaver, create_agent, tool
from treadle.testing import ScriptedModel, export_thread, replay


def refund(order: int) -> str:
    """Refund an order."""
    print(f"Paying back order {order}.")
    return "Refunded."


def support(model, *, careful, checkpointer=None):
    return create_agent(model, [tool(refund, needs_approval=careful)], checkpointer=checkpointer)


saver, config = InMemorySaver(), {"configurable": {"thread_id": "42"}}
model = ScriptedModel([AIMessage(tool_calls=[{"name": "refund", "args": {"order": 7}}]), "It is on its way."])
agent = support(model, careful=True, checkpointer=saver)
agent.invoke({"messages": "Refund order 7."}, config)
agent.invoke(Command(resume=True), config)
thread = export_thread(saver, "42")  # `treadle threads export 42` writes the same to a file.

# Neither replay needs a key, or pays again.
print(replay(support("openai:gpt-6-luna", careful=True), thread))
print(replay(support("openai:gpt-6-luna", careful=False), thread))
