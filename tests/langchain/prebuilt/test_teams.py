"""Supervisors, swarms, and graphs on a server as their members."""

from uuid import uuid4

import pytest
from langchain_core.tools import tool

from tests.support.langchain import Scripted, calling, one_node
from tests.support.server import serving
from treadle.errors import ConfigError
from treadle.langchain import (
    Command,
    InMemorySaver,
    MessagesState,
    RemoteException,
    RemoteGraph,
    create_react_agent,
    interrupt,
    supervisor,
    swarm,
)


@tool
def confirm() -> str:
    """Ask the user."""
    return interrupt("Sure?")


def worker(name=None):
    return create_react_agent(Scripted(replies=["Done."]), [], name=name)


def lead(agents, **options):
    return supervisor.create_supervisor(agents, model=Scripted(replies=[]), **options)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: lead([worker()]), "name= of their own"),
        (lambda: lead([worker("a"), worker("a")]), "name= of their own"),
        (lambda: lead([worker("a")], output_mode="all"), "output_mode"),
        (
            lambda: lead([worker("a"), worker("b")], tools=[supervisor.create_handoff_tool(agent_name="a")]),
            "to b",
        ),
        (lambda: swarm.create_swarm([worker("alice")], default_active_agent="alise"), "'alice'"),
        (
            lambda: swarm.create_swarm([worker("a")], default_active_agent="a", state_schema=MessagesState),
            "active_",
        ),
    ],
)
def test_a_team_that_cannot_work_is_refused(make, problem):
    with pytest.raises(ConfigError, match=problem):
        make()


def test_a_workers_last_results_come_back_with_their_call():
    @tool(return_direct=True)
    def look(at: int) -> int:
        """Look."""
        return at

    looker = create_react_agent(
        Scripted(replies=[calling(("look", {"at": 1}), ("look", {"at": 2}))]), [look], name="a"
    )
    model = Scripted(replies=[calling(("transfer_to_a", {})), "Done."])
    team = supervisor.create_supervisor([looker], model=model, add_handoff_back_messages=False).compile()
    kinds = [message.type for message in team.invoke({"messages": "Look."})["messages"]]
    assert kinds == ["human", "ai", "tool", "ai", "tool", "tool", "ai"]


def test_two_handoffs_in_one_reply_both_take_place(drive):
    model = Scripted(replies=[calling(("transfer_to_a", {}), ("transfer_to_b", {})), "Both."])
    team = supervisor.create_supervisor(
        [worker("a"), worker("b")], model=model, add_handoff_back_messages=False
    )
    messages = drive(team.compile()).invoke({"messages": "Go."})["messages"]
    assert [message.name for message in messages] == [None, "a", "b", "supervisor"]


def test_a_supervisors_structured_response_is_in_the_result():
    model = Scripted(replies=["Done.", calling(("Verdict", {"fine": True}))])
    shape = {
        "title": "Verdict",
        "description": "",
        "type": "object",
        "properties": {"fine": {"type": "boolean"}},
    }
    team = supervisor.create_supervisor([worker("a")], model=model, response_format=shape).compile()
    assert team.invoke({"messages": "Go."})["structured_response"] == {"fine": True}


class Asking(Scripted):
    def _next(self, messages, options):
        self.replies = ["Confirmed."] if messages[-1].text == "yes" else [calling(("confirm", {}))]
        return super()._next(messages, options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    graphs = {
        "asker": create_react_agent(Asking(replies=[]), [confirm]),
        "broken": one_node(lambda state: 1 / 0),
    }
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(graphs, db=tmp_path_factory.mktemp("db") / "db") as server,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        yield server


def new_thread():
    return {"configurable": {"thread_id": str(uuid4())}}


def test_a_remote_graph_streams_pauses_and_resumes(server, drive):
    thread = new_thread()
    paused = drive(RemoteGraph("asker", url=server.url)).stream({"messages": "Go."}, thread)
    assert [*paused[0]] == ["agent"] and paused[-1]["__interrupt__"][0].value == "Sure?"
    result = drive(RemoteGraph("asker", url=server.url)).invoke(Command(resume="yes"), thread)
    assert [message["content"] for message in result["messages"]] == ["Go.", "", "yes", "Confirmed."]


def test_a_remote_failure_is_raised(server, drive):
    for method in ("invoke", "stream"):
        with pytest.raises(RemoteException, match="ZeroDivisionError"):
            getattr(drive(RemoteGraph("broken", url=server.url)), method)({"messages": "Go."})


def test_a_remote_workers_question_pauses_the_team_and_its_input_is_sent_once(server):
    model = Scripted(replies=[calling(("transfer_to_asker", {})), "Done."])
    team = supervisor.create_supervisor(
        [RemoteGraph("asker", url=server.url)], model=model, output_mode="full_history"
    )
    team, thread = team.compile(InMemorySaver()), new_thread()
    assert team.invoke({"messages": "Go."}, thread)["__interrupt__"][0].value == "Sure?"
    said = [message.text for message in team.invoke(Command(resume="yes"), thread)["messages"]]
    assert said[3:6] == ["", "yes", "Confirmed."] and said[-1] == "Done."
