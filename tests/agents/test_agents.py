from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel

from tests.support.agents import THREAD, calling, scripted, texts
from treadle import (
    END,
    START,
    Command,
    ConfigError,
    FlowNode,
    GraphDefinitionError,
    InMemorySaver,
    LLMNode,
    MessagesState,
    ModelError,
    RemoveMessage,
    SqliteSaver,
    StateGraph,
    SystemMessage,
    TokenEvent,
    ToolNode,
    add_messages,
    create_agent,
    tool,
    tools_condition,
)
from treadle.testing import ScriptedModel


@tool
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


ADD = calling(("add", {"a": 1, "b": 2}))


class Verdict(BaseModel):
    score: int


class ModelState(BaseModel):
    messages: Annotated[list, add_messages]
    user: str = "ann"


@dataclass
class DataState:
    messages: Annotated[list, add_messages] = field(default_factory=list)
    user: str = "ann"


class DictState(MessagesState):
    user: str


def test_the_loop_built_by_hand(drive):
    model = ScriptedModel([ADD, "3", "still 3"])
    builder = StateGraph(MessagesState).add_node(LLMNode(model, [add], system_prompt="Be brief."))
    builder.add_node(ToolNode([add])).add_edge(START, "llm").add_edge("tools", "llm")
    graph = drive(builder.add_conditional_edges("llm", tools_condition).compile(InMemorySaver()))
    graph.invoke({"messages": "1+2?"}, THREAD)
    state = graph.invoke({"messages": "sure?"}, THREAD)
    assert texts(state["messages"]) == ["1+2?", "", "3", "3", "sure?", "still 3"]
    assert list(model.requests[-1]) == [SystemMessage("Be brief."), *state["messages"][:-1]]
    assert model.requests[0].tools == (add.spec,)


def test_updates_and_tokens_come_from_the_two_nodes_under_the_agents_name(drive):
    agent, _ = scripted([ADD, "It is 3", "Yes it is"], [add], name="sums")
    updates = drive(agent).stream({"messages": "1+2?"}, THREAD)
    assert [node for update in updates for node in update] == ["model", "tools", "model"]
    assert updates[-1]["model"]["messages"][0].name == "sums"
    tokens = [e for e in drive(agent).events({"messages": "sure?"}, THREAD) if isinstance(e, TokenEvent)]
    assert [(token.agent, token.text) for token in tokens] == [
        ("sums", "Yes "),
        ("sums", "it "),
        ("sums", "is"),
    ]
    assert agent.get_state(THREAD).values["messages"][-1].id == tokens[0].message_id


def test_the_config_picks_the_model_and_bound_tools_stay_on_offer(drive):
    other = ScriptedModel(["other"])
    node = drive(LLMNode(ScriptedModel(["own"]).bind_tools([add])))
    assert texts(node.invoke({"messages": "hi"}, {"configurable": {"model": other}})["messages"]) == ["other"]
    assert texts(node.invoke(["hi"], {"configurable": {"model": {"someone": other}}})) == ["own"]
    assert other.requests[0].tools == (add.spec,)


def test_without_a_model_the_message_stays_and_the_run_can_go_on(drive):
    agent = drive(create_agent(checkpointer=InMemorySaver(), name="bare"))
    with pytest.raises(ConfigError, match="'bare' has no model"):
        agent.invoke({"messages": "hi"}, THREAD)
    state = agent.invoke(None, {"thread_id": "t", "model": ScriptedModel(["hello"])})
    assert texts(state["messages"]) == ["hi", "hello"]


async def async_prompt(state, runtime):
    return SystemMessage(f"For {runtime.context}")


@pytest.mark.parametrize(
    "prompt",
    [
        lambda state: f"For {state['user']}",
        lambda state, config: f"For {config['configurable']['user']}",
        lambda s, c: f"For {c['configurable']['user']}",
        async_prompt,
    ],
)
def test_the_prompt_can_be_a_function(drive, prompt):
    agent, model = scripted(["hi"], system_prompt=prompt, state_schema=DictState)
    drive(agent).invoke({"messages": "hi", "user": "ann"}, {"thread_id": "t", "user": "ann"}, context="ann")
    assert model.requests[0][0] == SystemMessage("For ann")


def test_a_history_that_changes_during_a_run_is_read_again(drive):
    model = ScriptedModel([ADD, "done"])
    builder = StateGraph(MessagesState).add_node(LLMNode(model)).add_edge(START, "llm")
    builder.add_node("tools", lambda state: {"messages": [RemoveMessage(state["messages"][0].id)]})
    builder.add_edge("tools", "llm").add_conditional_edges("llm", tools_condition)
    drive(builder.compile()).invoke({"messages": ["old", "new"]})
    assert [(each.type, each.text[:3]) for each in model.requests[1]] == [
        ("human", "new"),
        ("ai", ""),
        ("tool", "Thi"),
    ]


@pytest.mark.parametrize(("goto", "ending"), [(END, ["Stopped."]), ("model", ["Stopped.", "Going on."])])
def test_a_tools_jump_counts_for_its_own_step_only(drive, goto, ending):
    @tool
    def stop() -> list:
        """Stop."""
        return ["Stopped.", Command(goto=goto)]

    agent, _ = scripted([calling(("stop", {})), *ending[1:], ADD, "It is 3"], [stop, add])
    assert texts(drive(agent).invoke({"messages": "Stop"}, THREAD)["messages"]) == ["Stop", "", *ending]
    assert agent.get_state(THREAD).next == ()
    assert texts(drive(agent).invoke({"messages": "1+2?"}, THREAD)["messages"])[-2:] == ["3", "It is 3"]


def test_a_node_that_skips_an_edge_still_takes_its_other_ways(drive, saver):
    class Skipping(FlowNode):
        def flow(self, state, task):
            yield from ()
            if not state["messages"][1:]:
                task.skip_edge("edged")
            return Command(update={"messages": "skipper"}, goto="jumped")

    builder = StateGraph(MessagesState).add_node("skipper", Skipping()).add_edge(START, "skipper")
    for name in ("edged", "routed", "jumped"):
        builder.add_node(name, lambda state, name=name: {"messages": name})
    builder.add_edge("skipper", "edged").add_conditional_edges("skipper", lambda state: "routed")
    graph = drive(builder.compile(saver))
    assert texts(graph.invoke({"messages": "1"}, THREAD)["messages"]) == ["1", "skipper", "jumped", "routed"]
    assert texts(graph.invoke({"messages": "2"}, THREAD)["messages"])[-3:] == ["edged", "jumped", "routed"]


def test_return_direct_ends_the_run_unless_the_call_failed(drive):
    direct = tool("add", return_direct=True)(add.func)
    agent, model = scripted([calling(("add", {})), ADD], [direct])
    assert drive(agent).invoke({"messages": "go"}, THREAD)["messages"][-1].text == "3"
    assert len(model.requests) == 2


@pytest.mark.parametrize("schema", [None, DictState, ModelState, DataState])
def test_a_typed_response_is_asked_for_again_and_read_back_as_its_type(drive, schema, tmp_path):
    def agent(replies):
        saver = SqliteSaver(tmp_path / "threads.db")
        return drive(
            scripted(replies, [add], response_format=Verdict, state_schema=schema, checkpointer=saver)[0]
        )

    state = agent([ADD, '{"score": "high"}', '{"score": 3}']).invoke({"messages": "rate"}, THREAD)
    assert state["structured_response"] == Verdict(score=3)
    assert texts(state["messages"]) == ["rate", "", "3", '{"score": 3}']
    assert agent([]).get_state(THREAD).values["structured_response"] == Verdict(score=3)


def test_an_old_typed_response_does_not_pass_for_a_new_one(drive):
    agent, _ = scripted(['{"score": 1}', ADD, "no", "no", "no"], [add], response_format=Verdict)
    drive(agent).invoke({"messages": "rate"}, THREAD)
    with pytest.raises(ModelError, match="no valid Verdict"):
        drive(agent).invoke({"messages": "again"}, THREAD)
    assert agent.get_state(THREAD).values["structured_response"] is None


def test_a_fallback_gets_the_tools(drive):
    spare = ScriptedModel(["spare"])
    agent = create_agent(ScriptedModel([ModelError("down")]).with_fallbacks([spare]), [add])
    assert drive(agent).invoke({"messages": "hi"})["messages"][-1].text == "spare"
    assert spare.requests[0].tools == (add.spec,)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": [add]}, ConfigError, "A model is"),
        ({"prompt": "hi"}, TypeError, "Did you mean 'system_prompt'"),
        ({"system_prompt": 5}, ConfigError, "system prompt"),
        ({"summarize": True}, ConfigError, "max_context_tokens"),
        ({"max_context_tokens": 0}, ConfigError, "above 0"),
        ({"budget": 5}, ConfigError, "must be a Budget"),
        ({"middleware": [print]}, ConfigError, "is not middleware"),
        ({"state_schema": TypedDict("Bare", {"messages": list})}, GraphDefinitionError, "add_messages"),
    ],
)
def test_wrong_options_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        create_agent(**options)
