import asyncio
from operator import itemgetter
from typing import Literal
from unittest.mock import MagicMock

import pytest
from langchain_core.callbacks import AsyncCallbackHandler, dispatch_custom_event
from langchain_core.messages import HumanMessage
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import tool
from langchain_core.tracers import LangChainTracer
from langchain_core.tracers.context import collect_runs
from langsmith import Client, traceable, tracing_context

import treadle
from tests.support.langchain import THREAD, Scripted, calling, one_node, tool_loop
from treadle.langchain import (
    START,
    Command,
    CompiledStateGraph,
    InMemorySaver,
    MessageGraph,
    MessagesState,
    RunnableCallable,
    StateGraph,
    get_config,
    interrupt,
    to_langchain,
)


def tree(run):
    return {run.name: [*map(tree, run.child_runs)]} if run.child_runs else run.name


def test_a_tracer_sees_graph_node_model_and_tool_through_subgraphs(drive):
    helper = one_node(lambda state: {"messages": Scripted(replies=["Hi."]).invoke("x")}, name="helper")

    @tool
    def ask() -> str:
        """Ask the helper."""
        return helper.invoke({"messages": "hi"})["messages"][-1].text

    agent = tool_loop(Scripted(replies=[calling(("ask", {})), "Done."]), [ask], name="agent")
    with collect_runs() as runs:
        drive(one_node(agent, checkpointer=InMemorySaver())).invoke(
            {"messages": "go"}, {**THREAD, "run_name": "top"}
        )
    model, tools = {"model": ["Scripted"]}, {"tools": [{"ask": [{"helper": [{"node": ["Scripted"]}]}]}]}
    assert [*map(tree, runs.traced_runs)] == [{"top": [{"node": [{"agent": [model, tools, model]}]}]}]


class Ends(AsyncCallbackHandler):
    def __init__(self):
        self.seen = []

    async def on_chain_end(self, outputs, **more):
        self.seen.append("end")

    async def on_chain_error(self, error, **more):
        self.seen.append(type(error).__name__)


def test_the_graphs_own_handlers_and_the_calls_both_hear_ends_errors_and_pauses(drive):
    own, given = Ends(), Ends()
    graph = one_node(lambda state: 1 / interrupt("By?") and None, checkpointer=InMemorySaver())
    graph, config = drive(graph.with_config(callbacks=[own])), {**THREAD, "callbacks": [given]}
    graph.stream({"messages": "go"}, config)
    with pytest.raises(ZeroDivisionError):
        graph.stream(Command(resume=0), config)
    assert own.seen == given.seen == ["Pause", "end", "ZeroDivisionError", "ZeroDivisionError"]


@pytest.mark.parametrize("kind", [StateGraph, treadle.StateGraph])
def test_a_chain_is_a_node_and_a_graph_is_a_link(kind, drive):
    prompt = ChatPromptTemplate([MessagesPlaceholder("messages")])
    reply = prompt | Scripted(replies=["Hello."]) | (lambda message: {"messages": message})
    graph = to_langchain(
        kind(MessagesState).add_node("reply", reply).add_edge(START, "reply").compile(InMemorySaver())
    )
    chain = (lambda text: {"messages": text}) | graph.with_retry() | itemgetter("messages") | len
    assert [drive(chain).invoke("hi", THREAD) for _ in range(2)] == [2, 4]


def test_a_graph_inside_a_runnable_takes_its_config():
    graph = one_node(lambda state, config: {"messages": config["configurable"]["plan"]})
    result = RunnableLambda(lambda text: graph.invoke({"messages": text})).invoke("hi", {"plan": "gold"})
    assert result["messages"][-1].text == "gold"


def test_astream_events_has_no_limit_of_25_steps_and_loses_no_chunk():
    def step(state) -> Command[Literal["node"]]:
        dispatch_custom_event("tick", len(state["messages"]))
        return Command(update={"messages": "x"}, goto="node" if len(state["messages"]) < 30 else ())

    async def main():
        return [event async for event in graph.astream_events({"messages": "go"}, version="v2")]

    graph = one_node(step)
    assert ("node", "node") in {(edge.source, edge.target) for edge in graph.get_graph().edges}
    assert len(graph.invoke({"messages": "go"})["messages"]) == 31
    events = asyncio.run(main())
    assert [event["data"] for event in events if event["name"] == "tick"] == list(range(1, 31))
    outermost = [event["event"] for event in events if not event["parent_ids"]]
    assert outermost == ["on_chain_start", *["on_chain_stream"] * 30, "on_chain_end"]


def test_a_turn_goes_on_without_its_context():
    graph = one_node(
        lambda state, runtime: {"messages": f"{interrupt('?')} {runtime.context}"},
        checkpointer=InMemorySaver(),
    )
    graph.invoke({"messages": []}, THREAD, context="ctx")
    assert graph.invoke(Command(resume="Yes"), THREAD)["messages"][0].text == "Yes None"


def test_a_subgraphs_node_ends_with_its_state():
    with collect_runs() as runs:
        one_node(one_node(lambda state: {"messages": "b"})).invoke({"messages": "a"})
    assert [each.text for each in runs.traced_runs[0].child_runs[0].outputs["messages"]] == ["a", "b"]


def test_a_write_to_an_unknown_key_is_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="'mesages'.*ignored.*Did you mean"):
        assert one_node(lambda state: {"mesages": "b"}).invoke({"messages": []}) == {"messages": []}


def test_an_unknown_route_is_dropped_and_a_question_needs_no_saver():
    with pytest.warns(UserWarning, match="'end', which is not a node"):
        assert one_node(lambda state: Command(goto="end")).invoke({"messages": []}) == {"messages": []}
    assert (
        one_node(lambda state: interrupt("Why?")).invoke({"messages": []})["__interrupt__"][0].value == "Why?"
    )


def test_ids_reach_a_checkpoints_metadata_and_other_settings_do_not():
    graph = one_node(lambda state: None, checkpointer=InMemorySaver())
    graph.invoke({"messages": []}, {"thread_id": "1", "user_id": "ana", "aws_access_key_id": "x", "pin": "x"})
    assert graph.get_state(THREAD).metadata.keys() & {"user_id", "aws_access_key_id", "pin"} == {"user_id"}


def test_a_stored_graph_can_be_called_with_a_tools_config():
    inner = one_node(lambda state: {"messages": "inner"})

    @tool
    def ask(config: RunnableConfig) -> str:
        """Ask."""
        return inner.invoke({"messages": []}, config)["messages"][0].text

    graph = tool_loop(Scripted(replies=[calling(("ask", {})), "Done."]), [ask], checkpointer=InMemorySaver())
    assert graph.invoke({"messages": "go"}, THREAD)["messages"][2].text == "inner"


def test_a_model_in_the_state_is_shared_and_a_node_may_yield():
    def node(state):
        yield {"said": state["model"].invoke("hi").text}

    model = Scripted(replies=["Hello."])
    assert one_node(node, dict).invoke({"model": model}) == {"said": "Hello."} and model.asked


def test_a_message_graph_and_a_node_invoked_by_itself():
    graph = (
        MessageGraph()
        .add_node("echo", lambda messages: ("ai", messages[-1].text))
        .add_entry("echo")
        .compile()
    )
    assert [(each.type, each.text) for each in graph.invoke("hi")] == [("human", "hi"), ("ai", "hi")]
    assert graph.nodes["echo"].invoke([HumanMessage("alone")]) == ("ai", "alone")


def test_the_config_is_found_in_any_runnable_and_outside_one_a_runtime_error_is_raised():
    assert RunnableLambda(lambda _: get_config()["configurable"]).invoke(0, {"plan": "gold"}) == {
        "plan": "gold"
    }
    with pytest.raises(RuntimeError, match="only while a graph runs"):
        get_config()


def test_a_runnable_callable_uses_the_form_that_suits_the_driver():
    async def awaited(state, config):
        return {"messages": f"async {config['metadata']['langgraph_node']}"}

    graph = one_node(RunnableCallable(lambda state: {"messages": "sync"}, awaited))
    assert graph.invoke({"messages": []})["messages"][0].text == "sync"
    assert asyncio.run(graph.ainvoke({"messages": []}))["messages"][0].text == "async node"


def test_treadles_agent_is_a_node_of_a_ported_graph():
    agent = treadle.create_agent(Scripted(replies=["Hello."]))
    asked, reply = one_node(agent).invoke({"messages": "hi"})["messages"]
    assert (type(asked), type(reply).__module__, reply.text) == (
        HumanMessage,
        "langchain_core.messages.ai",
        "Hello.",
    )


def test_the_classes_take_type_arguments_and_old_keywords():
    builder = StateGraph[MessagesState, None, MessagesState, MessagesState](MessagesState, config_schema=dict)
    graph: CompiledStateGraph[MessagesState] = (
        builder.add_node("a", len, retry=treadle.RetryPolicy()).add_entry("a").compile()
    )
    assert (
        isinstance(graph.with_config(tags=["x"]), CompiledStateGraph)
        and CompiledStateGraph[MessagesState, None]
    )
    assert graph.describe().context_schema is dict


def test_langsmiths_tracer_gets_a_traceable_function_under_its_node():
    client = MagicMock(spec=Client, tracing_queue=None, otel_exporter=None)
    graph = one_node(lambda state: traceable(name="inner", client=client)(lambda: None)())
    with tracing_context(enabled=True, client=client):
        graph.invoke({"messages": []}, {"callbacks": [LangChainTracer(client=client)]})
    runs = {call.kwargs["name"]: call.kwargs for call in client.create_run.call_args_list}
    assert runs["inner"]["parent_run_id"] == runs["node"]["id"]
    assert runs["node"]["parent_run_id"] == runs["LangGraph"]["id"]
