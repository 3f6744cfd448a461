"""A supervisor asks two scouts at once. Each sees only its own task, and speaks under its own name."""

from treadle import AIMessage, DoneEvent, ToolEndEvent, create_agent, create_supervisor
from treadle.testing import ScriptedModel

trains = create_agent(ScriptedModel(["7 hours, 60 euros."]), name="trains", description="Finds trains.")
flights = create_agent(ScriptedModel(["1 hour, 140 euros."]), name="flights", description="Finds flights.")

calls = [{"name": name, "args": {"task": "Oslo to Bergen on Friday"}} for name in ("trains", "flights")]
team = create_supervisor(ScriptedModel([AIMessage(tool_calls=calls), "Take the train."]), [trains, flights])

if __name__ == "__main__":
    for event in team.events({"messages": "The cheapest way to Bergen on Friday?"}):
        if isinstance(event, ToolEndEvent):
            print(f"{event.call.name}: {event.result.text}")
        elif isinstance(event, DoneEvent):
            print(event.values["messages"][-1].text)
