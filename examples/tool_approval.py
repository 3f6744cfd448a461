"""Two tools are called together and only the refund asks. The email goes once."""

from treadle import AIMessage, Command, InMemorySaver, create_agent, tool
from treadle.testing import ScriptedModel


def send_email(to: str) -> str:
    """Apologise by email."""
    print(f"Email to {to}")
    return "Sent."


@tool(needs_approval=lambda amount: amount > 50)
def refund(amount: int) -> str:
    """Refund the customer."""
    print(f"Refund of {amount}")
    return "Refunded."


calls = [
    {"name": "send_email", "args": {"to": "ann@example.com"}},
    {"name": "refund", "args": {"amount": 120}},
]
model = ScriptedModel([AIMessage(tool_calls=calls), "All settled."])
agent = create_agent(model, [send_email, refund], checkpointer=InMemorySaver())

if __name__ == "__main__":
    thread = {"configurable": {"thread_id": "complaint-7"}}
    (question,) = agent.invoke({"messages": "Ann's parcel broke."}, thread)["__interrupt__"]
    print("Waiting on", question.value["tool"], question.value["args"])
    state = agent.invoke(Command(resume={"type": "edit", "args": {"amount": 80}}), thread)
    print(state["messages"][-1].text)
