"""The front desk hands a conversation to billing, which still has it on the next turn."""

from treadle import AIMessage, InMemorySaver, create_agent, create_swarm, handoff
from treadle.testing import ScriptedModel

transfer = AIMessage(tool_calls=[{"name": "transfer_to_billing", "args": {}}])
front = create_agent(ScriptedModel([transfer]), [handoff("billing")], name="front")
billing = create_agent(
    ScriptedModel(["Which invoice?", "That one is paid."]), [handoff("front")], name="billing"
)
swarm = create_swarm([front, billing], checkpointer=InMemorySaver())

if __name__ == "__main__":
    for text in ("I have a question about my bill.", "Number 7."):
        reply = swarm.invoke({"messages": text}, {"configurable": {"thread_id": "ann"}})["messages"][-1]
        print(f"you: {text}\n{reply.name}: {reply.text}")
