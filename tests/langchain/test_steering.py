"""Ported agents take a steered message before their next model call, where their hooks see it."""

import pytest
from langchain_core.messages import AIMessage

from tests.support.agents import THREAD
from tests.support.langchain import Scripted, calling
from treadle import InMemorySaver
from treadle.langchain import create_react_agent
from treadle.langchain.agents import create_agent
from treadle.langchain.middleware import before_model


@pytest.mark.parametrize("make", [create_agent, create_react_agent])
@pytest.mark.parametrize("has_hook", [False, True])
def test_it_comes_right_after_the_tool_results(make, has_hook):
    seen = []

    def work():
        """Work."""
        agent.steer(THREAD, "Use blue")
        return "worked"

    def look(state, runtime=None):
        seen.append(state["messages"][-1].content)
        return {}

    hook = {"middleware": [before_model(look)]} if make is create_agent else {"pre_model_hook": look}
    model = Scripted(replies=[calling(("work", {})), AIMessage("Done")])
    agent = make(model, [work], checkpointer=InMemorySaver(), **(hook if has_hook else {}))
    messages = agent.invoke({"messages": [("user", "Paint")]}, THREAD)["messages"]
    assert [each.content for each in messages[2:]] == ["worked", "Use blue", "Done"]
    assert seen == ["Paint", "Use blue"] * has_hook
