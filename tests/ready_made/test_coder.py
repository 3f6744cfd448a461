from tests.long_tasks.test_plan import plan
from tests.long_tasks.test_skills import read, saved
from tests.long_tasks.test_thread_files import edit
from tests.long_tasks.test_tool_search import named, search, use
from tests.support.agents import THREAD, calling, results
from treadle import Command, InMemorySaver
from treadle.testing import ScriptedModel
from treadle_agents import create_coder


def test_the_coder_uses_a_plan_a_skill_a_found_tool_code_and_a_helper(tmp_path):
    saved(tmp_path / ".agents" / "skills")
    for name in "abc":
        (tmp_path / name).write_text("old\n")
    code = "for name in 'ab':\n    write_file(path=name, text=read_file(path=name).replace('old', 'new'))"
    model = ScriptedModel(
        [
            calling(plan(rename="in_progress"), read(), search("tool_7")),
            calling(use("tool_7"), ("run_code", {"code": code})),
            calling(("helper", {"task": "Mend c"})),
            calling(edit("c", "old", "new")),
            "Mended.",
            "Done.",
        ]
    )
    tools = [named(f"tool_{n}", "A tool.") for n in range(21)]
    coder = create_coder(model, tools, folder=tmp_path).with_storage(InMemorySaver())
    state, diffs = coder.invoke({"messages": "Rename"}, THREAD), []
    while questions := state.get("__interrupt__"):
        diffs += [question.value["diff"] for question in questions]
        state = coder.invoke(Command(resume=True), THREAD)
    assert diffs == [f"--- a/{name}\n+++ b/{name}\n@@ -1,1 +1,1 @@\n-old\n+new" for name in "abc"]
    assert [(tmp_path / name).read_text() for name in "abc"] == ["new\n"] * 3
    assert {each.status for each in results(state)} == {"success"}
    listed = {each.name for each in model.requests[0].tools}
    assert {"edit_file", "run_code", "helper"} <= listed and "tool_7" not in listed
