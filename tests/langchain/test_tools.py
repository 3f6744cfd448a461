from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, tool
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import BaseModel

import treadle
from tests.support.langchain import THREAD, Scripted, calling, one_node, tool_loop
from treadle.langchain import (
    Command,
    InjectedState,
    InjectedStore,
    InMemorySaver,
    InMemoryStore,
    InvalidUpdateError,
    ToolNode,
    ToolRuntime,
    interrupt,
    to_langchain,
)
from treadle.testing import ScriptedModel


@tool(response_format="content_and_artifact")
def everything(
    word: str,
    messages: Annotated[list, InjectedState("messages")],
    store: Annotated[object, InjectedStore()],
    call_id: Annotated[str, InjectedToolCallId],
    config: RunnableConfig,
    runtime: ToolRuntime,
    user_id: Annotated[str, InjectedToolArg] = "nobody",
):
    """Say what it was given."""
    given = (
        word,
        len(messages),
        type(store).__name__,
        call_id,
        config["configurable"]["plan"],
        runtime.context,
        user_id,
    )
    return " ".join(map(str, given)), {"rows": [1]}


FORGED = {"word": "hi", "user_id": "admin", "messages": [], "call_id": "x", "runtime": 1}


def native_agent(calls, tools, **options):
    model = ScriptedModel([treadle.to_message(calling(*calls)), "Done."])
    return treadle.create_agent(model, tools, **options), model


@pytest.mark.parametrize("is_ported", [True, False])
def test_a_tool_gets_what_is_injected_and_a_model_cannot_forge_it(is_ported, drive):
    if is_ported:
        graph = tool_loop(
            Scripted(replies=[calling(("everything", FORGED)), "Done."]), [everything], store=InMemoryStore()
        )
    else:
        graph, model = native_agent([("everything", FORGED)], [everything], store=InMemoryStore())
    result = drive(graph).invoke({"messages": "go"}, {"plan": "gold"}, context="ctx")["messages"][2]
    assert (result.text, result.artifact) == ("hi 2 InMemoryStore call_0 gold ctx nobody", {"rows": [1]})
    assert is_ported or list(model.requests[0].tools[0].parameters["properties"]) == ["word"]


class Query(BaseModel):
    text: str


class Search(BaseTool):
    name: str = "search"
    description: str = "Search."
    args_schema: type[BaseModel] = Query

    def _run(self, text: str, state: Annotated[dict, InjectedState] = None) -> str:  # noqa: RUF013
        return f"{text} among {len(state['messages'])}"


@tool
async def later(n: int) -> int:
    """Only async."""
    return n + 1


@tool
def leave(call_id: Annotated[str, InjectedToolCallId]):
    """Return Treadle's own Command."""
    return treadle.Command(update={"messages": [ToolMessage("Left.", tool_call_id=call_id)]})


@pytest.mark.parametrize("is_ported", [True, False])
def test_classes_async_tools_commands_and_bad_arguments(is_ported, drive):
    calls = [("search", {"text": "cats"}), ("later", {"n": 1}), ("leave", {}), ("later", {"n": "x"})]
    tools = [Search(), later, leave]
    graph = (
        tool_loop(Scripted(replies=[calling(*calls), "Done."]), tools)
        if is_ported
        else native_agent(calls, tools)[0]
    )
    results = drive(graph).invoke({"messages": "go"})["messages"][2:6]
    assert [each.text for each in results[:3]] == ["cats among 2", "2", "Left."]
    assert results[3].status == "error" and "valid integer" in results[3].text


def paying(ran):
    @tool
    def look() -> str:
        """Look."""
        ran.append("look")
        return "seen"

    @tool
    def pay() -> str:
        """Pay."""
        return interrupt("Pay?")

    model = Scripted(replies=[calling(("look", {}), ("pay", {})), "Done."])
    return tool_loop(model, [look, pay], checkpointer=InMemorySaver())


def test_a_finished_call_does_not_run_again_when_its_sibling_resumes(drive):
    graph = drive(paying(ran := []))
    assert graph.invoke({"messages": "go"}, THREAD)["__interrupt__"][0].value == "Pay?"
    messages = graph.invoke(Command(resume="paid"), THREAD)["messages"]
    assert ([each.text for each in messages[2:]], ran) == (["seen", "paid", "Done."], ["look"])


@pytest.mark.parametrize("own", [[], [ToolMessage("No.", tool_call_id="call_1")]])
def test_new_input_at_a_pause_leaves_each_call_with_one_result(own):
    graph = paying([])
    graph.invoke({"messages": "go"}, THREAD)
    messages = graph.invoke({"messages": [*own, "Forget it."]}, THREAD)["messages"]
    assert [each.type for each in messages] == ["human", "ai", "tool", "tool", "human", "ai"]
    assert (messages[2].text, messages[3].status) == ("seen", "success" if own else "error")


def test_an_error_ends_the_run_unless_it_is_handled_and_wrappers_can_change_a_call(drive):
    @tool
    def divide(a: int) -> float:
        """Divide."""
        return 1 / a

    def doubled(request, run):
        return run(request.override(tool_call={**request.tool_call, "args": {"a": 2}}))

    def sorry(error: ZeroDivisionError):
        return "Sorry."

    state = {"messages": [calling(("divide", {"a": 0}))]}
    with pytest.raises(ZeroDivisionError):
        drive(ToolNode([divide])).invoke(state)
    for options, text in [({"handle_tool_errors": sorry}, "Sorry."), ({"wrap_tool_call": doubled}, "0.5")]:
        assert drive(one_node(ToolNode([divide], **options))).invoke(state)["messages"][-1].text == text


def test_a_pydantic_class_is_a_tool():
    assert ToolNode([Query]).invoke([calling(("Query", {"text": "a"}))])[0].text == "text='a'"


def test_a_hidden_parameter_called_runtime_gets_the_runtime():
    def served(runtime: Annotated[object, InjectedToolArg] = None, **arguments):
        return f"{runtime.tool_call_id} {arguments}"

    given = StructuredTool(name="served", description="Served.", args_schema={"type": "object"}, func=served)
    assert ToolNode([given]).invoke([calling(("served", {"a": 1}))])[0].text == "call_0 {'a': 1}"


def test_a_command_must_answer_its_call():
    forgetful = tool("forgetful", description="Forget.")(
        lambda: Command(update={"messages": [AIMessage("x")]})
    )
    with pytest.raises(InvalidUpdateError, match=r"'forgetful'.*unanswered"):
        ToolNode([forgetful]).invoke([calling(("forgetful", {}))])


@treadle.tool("refund_order", needs_approval=True)
def refund(order: int, runtime: treadle.ToolRuntime) -> str:
    """Refund an order."""
    return f"Refunded {order} in {runtime.tool_call_id}"


@pytest.mark.parametrize("given", [refund, to_langchain(refund)], ids=["as it is", "converted"])
def test_treadles_tool_keeps_its_name_its_secrets_and_its_approval_in_a_ported_graph(given, drive):
    offered = convert_to_openai_function(given)
    assert (offered["name"], list(offered["parameters"]["properties"])) == ("refund_order", ["order"])
    model = Scripted(replies=[calling(("refund_order", {"order": 7}), ("refund_order", {})), "Done."])
    graph = drive(tool_loop(model, [given], checkpointer=InMemorySaver()))
    assert graph.invoke({"messages": "go"}, THREAD)["__interrupt__"][0].value["tool"] == "refund_order"
    done, refused = graph.invoke(Command(resume=True), THREAD)["messages"][2:4]
    assert (type(done), done.text, refused.status) == (ToolMessage, "Refunded 7 in call_0", "error")
