import json
import re
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from pydantic import BaseModel

from tests.support.agents import THREAD, calling, member, results, scripted, texts
from treadle import (
    START,
    CodeMode,
    Command,
    GraphDefinitionError,
    InvalidUpdateError,
    LLMNode,
    MessagesState,
    StateGraph,
    Summary,
    ToolNode,
    ToolRuntime,
    Workspace,
    WorkspaceState,
    add_messages,
    create_agent,
    create_supervisor,
    create_swarm,
    handoff,
    tool,
    tools_condition,
)
from treadle.testing import ScriptedModel


def write(path, text):
    return "write_file", {"path": path, "text": text}


def edit(path, old, new, **more):
    return "edit_file", {"path": path, "old_text": old, "new_text": new, **more}


def read(path, **more):
    return "read_file", {"path": path, **more}


def run(files, *calls, **options):
    agent, _ = scripted([calling(*calls), "Done."], middleware=[Workspace()], **options)
    return agent.invoke({"messages": "Go", "files": files}, THREAD)


def worker(name, *replies, tools=()):
    return member(name, [*replies, "Done."], tools, middleware=[Workspace()])


def tasks(*names):
    return calling(*((name, {"task": "Go"}) for name in names))


@tool(needs_approval=True)
def publish():
    """Publish."""
    return "Published."


def test_the_calls_of_one_reply_apply_in_order(drive):
    calls = [write("a.txt", "0"), *(edit("./a.txt", str(n), str(n + 1)) for n in range(9)), read("/a.txt")]
    agent, _ = scripted([calling(*calls), "Done."], middleware=[Workspace()])
    state = drive(agent).invoke({"messages": "Go"}, THREAD)
    assert state["files"] == {"a.txt": "9"}
    assert results(state)[-1].text == "9"


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (edit("a", "z", "y"), "missing"),
        (edit("a", "x  x", "y"), "other spaces"),
        (edit("a", "x", "y"), "ambiguous: it occurs 3 times, first on lines 1 and 2"),
        (edit("d/b", "oo", "y"), "ambiguous"),
        (edit("a", "", "y"), "empty"),
        (edit("b", "x", "y"), "There is no 'b'"),
        (write("../a", ""), "outside"),
        (write("d", ""), "is a folder"),
        (write("", ""), "is a folder"),
        (write("new/", ""), "names a folder"),
        (write("a/b", ""), "is a file"),
        (write("a\0", ""), "control characters"),
        (read("d"), "is a folder"),
        (("delete_file", {"path": "b"}), "There is no 'b'"),
    ],
)
def test_a_call_that_does_not_fit_says_why_and_changes_nothing(call, said):
    files = {"a": "x\nx\nx", "d/b": "ooo"}
    state = run(files, call)
    (result,) = results(state)
    assert result.status == "error" and said in result.text
    assert state["files"] == files


def test_listing_searching_deleting_and_replacing_all():
    state = run(
        {"a": "x x", "d/b": "Tea\r\ncake\r\n", "d/e/f": ""},
        "list_files",
        ("list_files", {"path": "d"}),
        ("search_files", {"text": "TEA"}),
        ("delete_file", {"path": "d/e/f"}),
        edit("a", "x", "xx", replace_all=True),
        edit("d/b", "Tea\ncake", "Tea\nand\ncake"),
    )
    assert texts(results(state))[:3] == ["a (3 characters)\nd/", "d/b (11 characters)\nd/e/", "d/b:1: Tea"]
    assert state["files"] == {"a": "xx xx", "d/b": "Tea\r\nand\r\ncake\r\n"}


@pytest.mark.parametrize("files", [["a"], {"a": 1}, {"../a": ""}, {1: ""}, {"a": [{"old": 1}]}])
def test_input_that_is_no_files_is_refused(files):
    with pytest.raises(InvalidUpdateError, match="`files`"):
        run(files, "list_files")


def test_other_kinds_of_state_and_graph():
    @dataclass
    class Data:
        messages: Annotated[list, add_messages] = field(default_factory=list)

    class Model(BaseModel):
        messages: Annotated[list, add_messages] = []

    class Own(MessagesState, WorkspaceState): ...

    class Clashing(MessagesState):
        files: dict

    for schema in (Data, Model):
        assert run({"a": "x"}, edit("a", "x", "y"), state_schema=schema)["files"] == {"a": "y"}
    with pytest.raises(GraphDefinitionError, match="inherit from WorkspaceState"):
        run({"a": "x"}, edit("a", "x", "y"), state_schema=Clashing)
    builder = StateGraph(Own).add_node(LLMNode(ScriptedModel([calling(write("a", "x")), "Done."])))
    builder.add_node(ToolNode([])).add_edge(START, "llm").add_edge("tools", "llm")
    graph = builder.add_conditional_edges("llm", tools_condition).compile(middleware=[Workspace()])
    assert graph.invoke({"messages": "Go"})["files"] == {"a": "x"}


def test_odd_names_and_letters_are_stored_as_they_are(saver):
    text = "\0\ud800\u2028😀 and a line of text\n" * 100 + "END"
    helper = worker("helper", calling(edit("$", "END", "é\u2028"), edit("$", "é", "é!")))
    agent, _ = scripted([tasks("helper"), "Done."], [helper], middleware=[Workspace()], checkpointer=saver)
    agent.invoke({"messages": "Go", "files": {"$": text}}, THREAD)
    saver.thread_cache.forget("t")
    assert agent.get_state(THREAD).values["files"] == {"$": text.replace("END", "é!\u2028")}


def test_an_edit_costs_its_own_size_in_storage(saver):
    text = "".join(f"This is line {n} of a long document.\n" for n in range(5000))
    edits = [
        calling(edit("a", f"line {n} ", "top "), edit("a", f"line {4999 - n} ", "end ")) for n in range(10)
    ]
    helper = worker("helper", calling(edit("a", "line 2500 ", "middle ")))
    model = ScriptedModel(["Seen.", *edits, tasks("helper"), "Done."])
    agent = create_agent(model, [helper], middleware=[Workspace()], checkpointer=saver)
    agent.invoke({"messages": "Look", "files": {"a": text}}, THREAD)
    before = sum(len(record.body) for record in saver.read("t"))
    final = agent.invoke({"messages": "Edit"}, THREAD)["files"]["a"]
    assert (final.count("top "), final.count("end "), final.count("middle ")) == (10, 10, 1)
    assert sum(len(record.body) for record in saver.read("t")) - before < len(text) / 4
    saver.thread_cache.forget("t")
    assert agent.get_state(THREAD).values["files"]["a"] == final


@pytest.mark.parametrize("team", [create_agent, create_supervisor])
def test_subagents_in_parallel_lose_no_edit(drive, team):
    workers = [
        worker(
            name,
            calling(edit("log", "END", f"{name} END"), edit("line", name, name.upper()), write(name, "")),
        )
        for name in "abc"
    ]
    model = ScriptedModel([tasks("a", "b", "c"), "Done."])
    lead = team(model, workers, middleware=[Workspace()])
    state = drive(lead).invoke({"messages": "Go", "files": {"log": "END", "line": "a b c"}})
    assert state["files"] == {"log": "a b c END", "line": "A B C", "a": "", "b": "", "c": ""}


def test_changes_that_cross_are_kept_beside_the_file_and_the_model_is_told():
    first = worker("first", calling(edit("a", "tea", "milk"), write("b", "one"), edit("c", "x", "y")))
    second = worker(
        "second", calling(edit("a", "tea", "juice"), write("b", "two"), ("delete_file", {"path": "c"}))
    )
    agent, model = scripted([tasks("first", "second"), "Done."], [first, second], middleware=[Workspace()])
    files = agent.invoke({"messages": "Go", "files": {"a": "tea", "c": "x"}}, THREAD)["files"]
    assert (files["a"], files["b"], files["c"]) == ("milk", "one", "y")
    assert "juice" in files["a.rejected"] and "two" in files["b.rejected"] and "delete" in files["c.rejected"]
    assert "name ends in .rejected" in model.requests[-1].messages[1].text


def test_sharing_reaches_any_depth_but_not_an_agent_without_a_workspace():
    inner = worker("inner", calling(edit("a", "1", "2")))
    middle = worker(
        "middle", calling(edit("a", "0", "1")), tasks("inner"), calling("list_files"), tools=[inner]
    )
    plain = member("plain", ["Done."])
    agent, _ = scripted([tasks("middle", "plain"), "Done."], [middle, plain], middleware=[Workspace()])
    assert agent.invoke({"messages": "Go", "files": {"a": "0"}}, THREAD)["files"] == {"a": "2"}


def test_a_swarm_shares_its_files_also_as_a_tool():
    first = worker(
        "first", calling(edit("a", "0", "01")), calling("transfer_to_second"), tools=[handoff("second")]
    )
    swarm = create_swarm([first, worker("second", calling(edit("a", "1", "12")))])
    agent, _ = scripted([tasks("swarm"), "Done."], [swarm], middleware=[Workspace()])
    assert agent.invoke({"messages": "Go", "files": {"a": "0"}}, THREAD)["files"] == {"a": "012"}


@pytest.mark.parametrize(
    "answer", [Command(resume=True), {"messages": "Never mind"}], ids=["answer", "message"]
)
@pytest.mark.parametrize("team", [create_agent, create_supervisor])
def test_a_paused_subagents_edits_are_made_once(saver, team, answer):
    slow = worker("slow", calling(edit("a", "END", "slow END")), calling("publish"), tools=[publish])
    quick = worker("quick", calling(edit("a", "END", "quick END")))
    model = ScriptedModel([tasks("slow", "quick"), "Done."])
    lead = team(model, [slow, quick], middleware=[Workspace()], checkpointer=saver)
    assert lead.invoke({"messages": "Go", "files": {"a": "END"}}, THREAD)["__interrupt__"]
    saver.thread_cache.forget("t")
    assert lead.invoke(answer, THREAD)["files"] == {"a": "slow quick END"}


@pytest.mark.parametrize("window", [None, "option", "summary"])
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_large_result_goes_to_a_file_that_pages_whole(tmp_path, window, in_folder):
    rows = [f"row {n}" for n in range(800 if window else 6000)]
    pages = []

    def export():
        """Export."""
        return "\n".join(rows)

    def reply(request):
        last = request[-1]
        if last.type == "human":
            return calling("export")
        if last.name == "export":
            reply.path = re.search(r"in the file (\S+)", last.text)[1]
            return calling(read(reply.path))
        pages.extend(line for line in last.text.splitlines() if line.startswith("row"))
        onward = re.search(r"start_line=(\d+)", last.text)
        return calling(read(reply.path, start_line=int(onward[1]))) if onward else "Done."

    workspace = Workspace(tmp_path if in_folder else None)
    summary = [Summary(2000, ScriptedModel(lambda request: "Rows."))] if window == "summary" else []
    limit = 2000 if window == "option" else None
    agent, _ = scripted(reply, [export], middleware=[workspace, *summary], max_context_tokens=limit)
    assert len(results(agent.invoke({"messages": "Go"}, THREAD))[0].text) < 2500
    assert pages == rows
    assert not list(tmp_path.iterdir())


def test_code_reads_whole_files_and_shares_them_with_subagents():
    text = "A line of text.\r\n" * 5000
    code = (
        "write_file(path='a', text=read_file(path='a') + 'END')\nhelper(task='Go')\nread_file(path='a')[-4:]"
    )
    helper = worker("helper", calling(edit("a", "END", "end\n")))
    replies = [calling(("run_code", {"code": code})), "Done."]
    agent, _ = scripted(replies, [helper], middleware=[Workspace(), CodeMode()])
    state = agent.invoke({"messages": "Go", "files": {"a": text}}, THREAD)
    assert state["files"] == {"a": text + "end\r\n"} and "end" in results(state)[0].text


def test_a_tool_that_calls_tools_gets_whole_results_and_sees_its_own_edits():
    def export():
        """Export."""
        return list(range(20_000))

    def total(runtime: ToolRuntime):
        """Add up."""
        runtime.call_tool(*write("sum", str(sum(json.loads(runtime.call_tool("export", {}).text)))))
        return runtime.call_tool(*read("sum")).text

    state = run({}, "total", tools=[export, total])
    assert state["files"] == {"sum": "199990000"} and results(state)[0].text == "199990000"


def test_results_that_overflow_the_window_only_together_go_to_files():
    def rows(n: int):
        """Get rows."""
        return f"{n} 12 345\n" * 400

    replies = [calling(*(("rows", {"n": n}) for n in range(8))), "Done."]
    agent, model = scripted(replies, [rows], middleware=[Workspace()], max_context_tokens=8000)
    state = agent.invoke({"messages": "Go"}, THREAD)
    assert sorted(state["files"].values()) == [rows(n) for n in range(8)]
    assert not any("truncated" in each.text for each in model.requests[1])
