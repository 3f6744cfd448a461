"""`create_agent` and users' middleware, where a comparison with LangChain would show nothing."""

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from pydantic import BaseModel

import treadle
from tests.support.langchain import THREAD, Scripted, calling
from treadle.errors import BudgetExceededError, ConfigError, InvalidUpdateError
from treadle.langchain import InMemorySaver, SqliteSaver
from treadle.langchain.agents import (
    MultipleStructuredOutputsError,
    ProviderStrategy,
    StructuredOutputValidationError,
    ToolStrategy,
    create_agent,
)
from treadle.langchain.middleware import (
    AgentMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    after_agent,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)

ASKED = {"messages": "Well?"}


@tool
def ping() -> str:
    """Answer."""
    return "pong"


class Score(BaseModel):
    points: int


def pinging():
    return Scripted(replies=[calling(("ping", {})), "Done."])


def test_plain_and_async_hooks_mix_in_any_run(drive):
    seen = []

    class Plain(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            seen.append("plain model")
            return handler(request)

        def wrap_tool_call(self, request, handler):
            seen.append("plain tool")
            return handler(request)

    class Awaited(AgentMiddleware):
        async def abefore_agent(self, state, runtime):
            seen.append("start")

        async def awrap_model_call(self, request, handler):
            seen.append("async model")
            return await handler(request)

        async def awrap_tool_call(self, request, handler):
            seen.append("async tool")
            return await handler(request)

    result = drive(create_agent(pinging(), [ping], middleware=[Plain(), Awaited()])).invoke(ASKED)
    model = ["plain model", "async model"]
    assert seen == ["start", *model, "plain tool", "async tool", *model]
    assert [message.text for message in result["messages"]] == ["Well?", "", "pong", "Done."]


def test_a_budget_counts_the_calls_and_is_neither_retried_nor_fallen_back_from(drive):
    model, spare = pinging(), pinging()
    middleware = [ModelFallbackMiddleware(spare), ModelRetryMiddleware(), treadle.Budget(model_calls=1)]
    with pytest.raises(BudgetExceededError):
        drive(create_agent(model, [ping], middleware=middleware)).invoke(ASKED)
    assert (len(model.asked), len(spare.asked)) == (1, 0)


def test_a_closing_hook_that_jumps_to_the_end_ends():
    stop = after_agent(lambda state, runtime: {"jump_to": "end"}, can_jump_to=["end"])
    assert (
        create_agent(Scripted(replies=["Done."]), middleware=[stop]).invoke(ASKED)["messages"][-1].text
        == "Done."
    )


def test_a_jump_at_one_turn_is_forgotten_by_the_next(drive):
    @before_model(can_jump_to=["end"])
    def guard(state, runtime):
        return {"jump_to": "end"} if state["messages"][-1].text == "stop" else None

    agent = drive(create_agent(Scripted(replies=["Done."]), middleware=[guard], checkpointer=InMemorySaver()))
    turns = [agent.invoke({"messages": text}, THREAD)["messages"][-1].text for text in ("stop", "go")]
    assert turns == ["stop", "Done."]


def test_a_call_with_unreadable_arguments_is_closed_in_the_next_request():
    broken = AIMessage("", invalid_tool_calls=[{"name": "ping", "args": "{", "id": "cut"}])
    model = Scripted(replies=[broken, "Done."])
    agent = create_agent(model, [ping], checkpointer=InMemorySaver())
    agent.invoke(ASKED, THREAD)
    agent.invoke(ASKED, THREAD)
    assert model.asked[1][0][2].tool_call_id == "cut"


def test_a_structured_response_of_a_local_class_comes_back_from_storage(tmp_path):
    class Verdict(BaseModel):
        fine: bool

    def agent(saver):
        model = Scripted(replies=[calling(("Verdict", {"fine": True}))])
        return create_agent(model, response_format=Verdict | Score, checkpointer=saver)

    with SqliteSaver(tmp_path / "db") as saver:
        agent(saver).invoke(ASKED, THREAD)
    with SqliteSaver(tmp_path / "db") as saver:
        assert agent(saver).get_state(THREAD).values["structured_response"] == Verdict(fine=True)


def test_a_tool_called_beside_the_answer_still_runs():
    model = Scripted(replies=[calling(("ping", {}), ("Score", {"points": 1}))])
    result = create_agent(model, [ping], response_format=Score).invoke(ASKED)
    assert (result["structured_response"], result["messages"][-1].text) == (Score(points=1), "pong")


@pytest.mark.parametrize(
    ("strategy", "reply", "error"),
    [
        (ProviderStrategy(Score), "Nine.", StructuredOutputValidationError),
        (ToolStrategy(Score, handle_errors=False), calling(("Score", {})), StructuredOutputValidationError),
        (
            ToolStrategy(Score, handle_errors=StructuredOutputValidationError),
            calling(("Score", {"points": 1}), ("Score", {"points": 2})),
            MultipleStructuredOutputsError,
        ),
    ],
)
def test_a_bad_answer_that_is_not_handled_is_raised_with_its_reply(strategy, reply, error):
    with pytest.raises(error) as raised:
        create_agent(Scripted(replies=[reply]), response_format=strategy).invoke(ASKED)
    assert isinstance(raised.value.ai_message, AIMessage)


@pytest.mark.parametrize(
    ("middleware", "error", "problem"),
    [
        ([AgentMiddleware], ConfigError, "is not middleware"),
        ([AgentMiddleware(), AgentMiddleware()], ConfigError, "Two middleware are named"),
        ([before_model(lambda state, runtime: {"jump_to": "end"})], InvalidUpdateError, "can_jump_to"),
        ([wrap_model_call(lambda request, handler: None)], InvalidUpdateError, "returned None"),
        ([wrap_model_call(lambda r, handler: handler(r.override(tools=[ping])))], ConfigError, "cannot run"),
        ([wrap_model_call(lambda r, handler: r.override(prompt=""))], TypeError, "has no 'prompt'"),
        ([wrap_tool_call(lambda request, handler: "text")], InvalidUpdateError, "not a ToolMessage"),
    ],
)
def test_a_middlewares_mistake_is_named(middleware, error, problem):
    with pytest.raises(error, match=problem):
        create_agent(pinging(), middleware=middleware).invoke(ASKED)


def test_middleware_that_was_not_ported_runs_as_it_is(drive, tmp_path):
    from langchain.agents import middleware as theirs

    (tmp_path / "notes.txt").write_text("kept")
    plan = [{"content": "Look", "status": "pending"}]
    replies = [calling(("write_todos", {"todos": plan}), ("grep_search", {"pattern": "kept"}))]
    middleware = [
        theirs.TodoListMiddleware(),
        theirs.FilesystemFileSearchMiddleware(root_path=tmp_path, use_ripgrep=False),
        theirs.ModelCallLimitMiddleware(run_limit=1),
    ]
    agent = create_agent(Scripted(replies=replies), middleware=middleware, checkpointer=InMemorySaver())
    result = drive(agent).invoke(ASKED, THREAD)
    assert result.keys() == {"messages", "todos"} and result["todos"] == plan
    assert result["messages"][-2].text == "/notes.txt" and "limit" in result["messages"][-1].text


@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.filterwarnings("error::UserWarning")
def test_langchains_shell_and_tool_search_run_as_they_are(tmp_path):
    from langchain.agents import middleware as theirs

    replies = [calling(("shell", {"command": "X=kept"}), ("tool_search", {"query": "ping"}))]
    model = Scripted(replies=[*replies, calling(("shell", {"command": "echo $X"})), "Done."])
    middleware = [theirs.ShellToolMiddleware(tmp_path), theirs.ToolSearchMiddleware(searchable_tools=[ping])]
    result = create_agent(model, [ping], middleware=middleware, checkpointer=InMemorySaver()).invoke(
        ASKED, THREAD
    )
    assert result["messages"][-2].text.strip() == "kept"
    assert ["ping" in str(options["tools"][2:]) for _, options in model.asked] == [False, True, True]
