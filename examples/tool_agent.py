"""An agent that uses a tool and gives a typed answer. Put a name such as "openai:gpt-6-luna" in MODEL."""

from pydantic import BaseModel

from treadle import AIMessage, create_agent, tool
from treadle.testing import ScriptedModel

MODEL = ScriptedModel(
    [
        AIMessage(tool_calls=[{"name": "weather", "args": {"city": "Oslo"}}]),
        '{"umbrella": true, "reason": "Rain all day."}',
    ]
)


class Advice(BaseModel):
    umbrella: bool
    reason: str


@tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain all day in {city}."


agent = create_agent(MODEL, [weather], response_format=Advice)

if __name__ == "__main__":
    print(repr(agent.invoke({"messages": "Umbrella in Oslo?"})["structured_response"]))
