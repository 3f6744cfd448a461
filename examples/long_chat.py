"""A chat outgrows its window. Requests stay small, a summary stands in, and the transcript stays whole."""

from treadle import InMemorySaver, create_agent
from treadle.testing import ScriptedModel

model = ScriptedModel(lambda request: "Go on.")
summarizer = ScriptedModel(lambda request: "The user is telling a long story about a lighthouse.")
agent = create_agent(model, max_context_tokens=1000, summarize=summarizer, checkpointer=InMemorySaver())

if __name__ == "__main__":
    thread = {"configurable": {"thread_id": "story"}}
    for night in range(30):
        story = f"On night {night} the lighthouse keeper " + "waited and " * 30 + "slept."
        agent.invoke({"messages": story}, thread)
    state = agent.get_state(thread).values
    print(f"{len(state['messages'])} messages stored, {len(model.requests[-1])} sent")
    print("Summary:", state["summary"])
