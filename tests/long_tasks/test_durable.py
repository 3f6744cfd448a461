"""Each feature through a pause, a restart and a fork. The reliability scenarios add real kills."""

from tests.long_tasks.test_plan import plan
from tests.long_tasks.test_skills import read, saved
from tests.long_tasks.test_thread_files import edit, tasks, worker, write
from tests.long_tasks.test_tool_search import TOOLS, search, use
from tests.support.agents import THREAD, calling, results, short_lived_saver
from treadle import Command, Plan, Skills, ToolSearch, Workspace, create_agent
from treadle.testing import ScriptedModel, assert_replays, export_thread

KEYS = ("files", "plan", "loaded_skills", "loaded_tools")


def export():
    """Export."""
    return "row\n" * 20_000


def test_a_pause_a_restart_and_a_fork(db, tmp_path, drive):
    def restarted(saver, *replies):
        helper = worker("helper", calling(edit("a", "two", "two three")))
        middleware = [Workspace(), Plan(), Skills(tmp_path / "skills"), ToolSearch(TOOLS)]
        return create_agent(
            ScriptedModel(replies), [helper, export], middleware=middleware, checkpointer=saver
        )

    saved(tmp_path / "skills")
    saved(tmp_path / "skills", "---\nname: other\ndescription: Other.\n---\nOther.", "other")
    first = calling(write("a", "one"), plan(dig="pending"), read(), search("money"))
    second = calling(
        edit("a", "one", "one two"),
        plan(dig="done"),
        read(name="other"),
        search("tenki"),
        "export",
        use("refund_order", order=7),
    )
    with short_lived_saver(db) as saver:
        agent = restarted(saver, first, "Ready.", second)
        early = drive(agent).invoke({"messages": "Start"}, THREAD)
        fork = agent.get_state(THREAD).config
        assert drive(agent).invoke({"messages": "Go on"}, THREAD)["__interrupt__"]
    with short_lived_saver(db) as saver:
        late = drive(restarted(saver, tasks("helper"), "Done.")).invoke(Command(resume=True), THREAD)
        end = restarted(saver).get_state(THREAD).config
    assert {each.status for each in results(late)} == {"success"}
    assert list(late["files"].values()) == ["one two three", export()]
    assert late["plan"] == [{"text": "dig", "status": "done"}]
    assert (late["loaded_skills"], late["loaded_tools"]) == (
        ["tea-making", "other"],
        ["refund_order", "tenki"],
    )
    with short_lived_saver(db) as saver:
        agent = restarted(saver, calling(edit("a", "one", "uno")), "Done.")
        forked = drive(agent).invoke({"messages": "Otherwise"}, fork)
        assert [forked[key] for key in KEYS] == [{"a": "uno"}, *(early[key] for key in KEYS[1:])]
        assert [agent.get_state(end).values[key] for key in KEYS] == [late[key] for key in KEYS]
        assert_replays(agent, export_thread(saver, "t"))


def test_a_fork_leaves_a_real_folder_as_it_is_and_asks_about_what_is_there(db, tmp_path):
    def restarted(saver, *replies):
        return create_agent(ScriptedModel(replies), middleware=[Workspace(root)], checkpointer=saver)

    (root := tmp_path / "root").mkdir()
    (root / "a").write_text("one\n")
    with short_lived_saver(db) as saver:
        agent = restarted(saver, "Ready.", calling(write("a", "two\n")))
        agent.invoke({"messages": "Start"}, THREAD)
        fork = agent.get_state(THREAD).config
        agent.invoke({"messages": "Go on"}, THREAD)
    with short_lived_saver(db) as saver:
        agent = restarted(saver, "Done.", calling(write("a", "three\n")), "Done.")
        agent.invoke(Command(resume=True), THREAD)
        (question,) = agent.invoke({"messages": "Otherwise"}, fork)["__interrupt__"]
        assert question.value["diff"].endswith("-two\n+three") and (root / "a").read_text() == "two\n"
        agent.invoke(Command(resume=True), THREAD)
    assert (root / "a").read_text() == "three\n"
