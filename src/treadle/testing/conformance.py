"""Tests that every model and every tool must pass. To run them on yours with pytest:

class TestMyModel(ModelConformance):
    @pytest.fixture
    def model(self):
        return MyModel()
"""

import asyncio
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import pytest
from jsonschema import Draft202012Validator

from treadle.agents import create_agent
from treadle.errors import BudgetExceededError
from treadle.graph import Command
from treadle.messages import AIMessage, HumanMessage, SystemMessage, ToolCall, ToolMessage, to_message
from treadle.middleware import Budget
from treadle.models import ChatModel, ToolSpec
from treadle.storage.log.export import export_thread
from treadle.storage.savers import InMemorySaver
from treadle.storage.stores import InMemoryStore
from treadle.testing.replaying import assert_replays
from treadle.testing.scripted import ScriptedModel
from treadle.tools import BaseTool

_THREAD = {"configurable": {"thread_id": "conformance"}}


class ModelConformance:
    """Subclass this under a name that pytest collects, and give it a `model` fixture.

    The model may say what it likes. It is called about twenty times.
    """

    def test_it_has_a_name_of_its_own(self, model: ChatModel) -> None:
        assert isinstance(model.name, str) and model.name not in ("", ChatModel.name), "set `name`"

    def test_it_replies_under_both_drivers(self, model: ChatModel) -> None:
        for reply in (model.invoke("Hello"), asyncio.run(model.ainvoke("Hello"))):
            assert reply.text or reply.tool_calls, "the reply is empty"

    def test_each_reply_has_an_id_of_its_own(self, model: ChatModel) -> None:
        replies = model.batch(["Hello"] * 3)
        assert len({reply.id for reply in replies}) == 3, "a reply that reuses an id replaces the earlier one"

    def test_what_it_streams_adds_up_to_its_reply(self, model: ChatModel) -> None:
        agent = create_agent(model)
        chunks = list(agent.stream({"messages": "Hello"}, stream_mode=["messages", "values"]))
        reply = chunks[-1][1]["messages"][-1]
        pieces = [data[0] for mode, data in chunks if mode == "messages" and data[0].id == reply.id]
        assert to_message(sum(pieces[1:], pieces[0])).text == reply.text, "`tokens` must get the reply's text"

    def test_it_takes_every_kind_of_message(self, model: ChatModel) -> None:
        calls = [ToolCall("add", {"a": 1}, "call_1"), ToolCall("add", {}, "call_2")]
        history = [
            SystemMessage("Be brief."),
            HumanMessage(["Add one.", " Blåbær, 茶."]),
            AIMessage(tool_calls=calls, model="other:model", reasoning="Hm.", provider_data='{"other": 1}'),
            ToolMessage("2", "call_1", name="add"),
            ToolMessage("Error: a is required.", "call_2", name="add", status="error"),
        ]
        add = ToolSpec("add", "Add one.", {"type": "object", "properties": {"a": {"type": "integer"}}})
        reply = model.bind_tools([add]).invoke(history)
        assert {call.name for call in reply.tool_calls} <= {"add"}, "it calls a tool that was not on offer"

    def test_its_usage_is_consistent(self, model: ChatModel) -> None:
        if usage := model.invoke("Hello").usage:
            cached = usage.cache_read_tokens + usage.cache_write_tokens
            assert 0 <= cached <= usage.input_tokens, "input_tokens must include both cache counts"
            assert 0 <= usage.reasoning_tokens <= usage.output_tokens, "output_tokens must include reasoning"

    def test_a_thread_with_it_is_stored_and_replays(self, model: ChatModel) -> None:
        agent = create_agent(model, checkpointer=(saver := InMemorySaver()))
        for text in ("Hello", "And again"):
            state = agent.invoke({"messages": text}, _THREAD)
        assert agent.get_state(_THREAD).values == state
        assert assert_replays(agent, export_thread(saver, "conformance")).model_calls >= 2

    def test_a_budget_sees_its_calls(self, model: ChatModel) -> None:
        with pytest.raises(BudgetExceededError):
            create_agent(model, budget=Budget(model_calls=0)).invoke({"messages": "Hello"})


class ToolConformance:
    """Subclass this under a name that pytest collects, and give it two fixtures.

    `tool` is the tool, and `args` are arguments with which it works. It really runs, several times.
    """

    def test_a_model_can_tell_what_it_is_for(self, tool: BaseTool) -> None:
        assert tool.description.strip(), "give it a description"
        assert tool.spec.parameters.get("type") == "object", "providers take only an object of arguments"
        Draft202012Validator.check_schema(dict(tool.spec.parameters))

    def test_its_schema_allows_the_arguments_that_work(self, tool: BaseTool, args: Mapping[str, Any]) -> None:
        Draft202012Validator(tool.spec.parameters).validate(ToolCall(tool.name, args).parsed())

    @pytest.mark.parametrize("driver", ["sync", "async"])
    def test_it_works_in_an_agent(self, tool: BaseTool, args: Mapping[str, Any], driver: str) -> None:
        result = _result_of(tool, deepcopy(args), driver)
        assert result.status == "success", result.text
        assert " object at 0x" not in result.text, "the model would read a repr: return text or JSON data"

    def test_it_refuses_arguments_that_are_cut_off(self, tool: BaseTool) -> None:
        with pytest.raises(ValueError, match=r"\w"):
            tool.parse(ToolCall(tool.name, '{"cut": "of'))

    def test_it_refuses_a_call_that_lacks_an_argument(self, tool: BaseTool, args: Mapping[str, Any]) -> None:
        for required in tool.spec.parameters.get("required", ()):
            with pytest.raises(ValueError, match=r"\w"):
                tool.parse(
                    ToolCall(tool.name, {key: value for key, value in args.items() if key != required})
                )


def _result_of(tool: BaseTool, args: Mapping[str, Any], driver: str) -> ToolMessage:
    """Have an agent call the tool, approve that if asked, and check that the thread reads back the same."""
    model = ScriptedModel([AIMessage(tool_calls=[ToolCall(tool.name, args)]), "Done."])
    agent = create_agent(model, [tool], checkpointer=InMemorySaver(), store=InMemoryStore())

    def run(given: Any) -> Any:
        return (
            agent.invoke(given, _THREAD) if driver == "sync" else asyncio.run(agent.ainvoke(given, _THREAD))
        )

    state = run({"messages": "Go"})
    if "__interrupt__" in state:
        state = run(Command(resume=True))
    assert agent.get_state(_THREAD).values == state
    result: ToolMessage = next(each for each in state["messages"] if isinstance(each, ToolMessage))
    return result
