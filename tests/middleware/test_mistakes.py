"""What someone gets wrong in a first middleware, tool or model is refused with its fix."""

import pytest

from tests.support.agents import calling
from treadle import BaseTool, ChatModel, ConfigError, Middleware, create_agent, tool
from treadle.testing import ScriptedModel


async def forgets_to_await(self, request, handler):
    return handler(request)


@pytest.mark.parametrize(
    ("members", "advice"),
    [
        ({"before_tool": lambda self, request: request.replace(args={})}, "returned a request"),
        ({"wrap_tool_call": lambda self, request, handler: request}, "returned a request"),
        ({"wrap_tool_call": forgets_to_await}, "await handler"),
        ({"before_modle": lambda *_: None}, "Name it before_model"),
        ({"abefore_tool_call": lambda *_: None}, "Name it before_tool"),
        ({"wrap_tool_calls": lambda *_: None}, "Name it wrap_tool_call"),
        ({"tools": tool("one")(lambda: 1)}, "tools must be a list"),
    ],
)
def test_a_mistaken_middleware(members, advice):
    model, guard = ScriptedModel([calling("pay"), "ok"]), type("Guard", (Middleware,), members)()
    with pytest.raises(ConfigError, match=advice):
        create_agent(model, [tool("pay")(lambda: "Paid.")], middleware=[guard]).invoke({"messages": "Go"})


def test_a_mistaken_tool():
    class Streaming(BaseTool):
        async def run(self, args, runtime):
            yield "a"

    class Bare(Streaming):
        def __init__(self):
            pass

    for given, advice in [(Streaming, "an instance"), (Streaming("a"), "not yield"), (Bare(), "super")]:
        with pytest.raises(ConfigError, match=advice):
            create_agent(ScriptedModel([]), [given])


def test_a_model_that_yields_its_tokens(drive):
    class Streaming(ChatModel):
        def reply(self, request, tokens):
            yield "a"

    with pytest.raises(TypeError, match="must return their result"):
        drive(Streaming()).invoke("Hello")
