import ast
import threading
from pathlib import Path

import pytest

import treadle
import treadle_agents
import treadle_tools
from treadle import AIMessage, Command, InMemorySaver, InMemoryStore, ToolRuntime
from treadle.testing import ScriptedModel
from treadle_agents import create_analyst, create_assistant, create_researcher, create_support, default_model
from treadle_tools import Shop


def calling(name, **args):
    return AIMessage(tool_calls=[{"name": name, "args": args}])


def echo(request):
    return request.messages[-1].text


def on(thread_id, **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def test_the_assistant_recalls_in_another_thread_and_only_for_the_same_user():
    facts = ["Ada drinks green tea.", "ada drinks green tea.", "Ada lives in Oslo."]
    saves = [calling("remember", fact=fact) for fact in facts]
    recalls = [
        reply for topic in ("drink", "beverage", "drink") for reply in (calling("recall", topic=topic), echo)
    ]
    agent = create_assistant(ScriptedModel([*saves, "Noted.", *recalls]))
    agent = agent.with_storage(InMemorySaver(), InMemoryStore())

    def ask(config):
        return agent.invoke({"messages": "Hello"}, config)["messages"][-1].text

    ask(on("1"))
    assert ask(on("2")).partition(": ")[2] == "ada drinks green tea."
    assert "Nothing has those words" in (newest := ask(on("3"))) and "green tea" in newest
    assert ask(on("4", user_id="ben")) == "Nothing has been saved."


def test_the_analyst_answers_from_the_file(tmp_path):
    (tmp_path / "sales.csv").write_text("item;price\nKettle;12,5\nMug;4\n")
    query = calling("query_data", path="sales.csv", sql="SELECT sum(price) AS total FROM data")
    model = ScriptedModel([calling("describe_data", path="sales.csv"), query, echo])
    messages = create_analyst(model, folder=tmp_path).invoke({"messages": "Total?"})["messages"]
    assert '"price" REAL' in messages[2].text and messages[-1].text == "total\n16.5"


def test_the_researchers_readers_run_together_and_the_report_waits_for_approval(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.md").write_text(f"Fact {name}")
    together = threading.Barrier(2, timeout=30)

    def respond(request):
        tools, last = {tool.name for tool in request.tools}, request.messages[-1]
        if "reader" in tools and last.type == "human":
            return AIMessage(tool_calls=[{"name": "reader", "args": {"task": f"{name}.md"}} for name in "ab"])
        if last.name == "reader":
            return calling("writer", task=" ".join(each.text for each in request.messages[-2:]))
        if last.type == "tool":
            return last.text
        if "write_report" in tools:
            return calling("write_report", path="report.md", text=last.text)
        together.wait()
        return calling("read_file", path=last.text)

    team = create_researcher(ScriptedModel(respond), folder=tmp_path).with_storage(InMemorySaver())
    (question,) = team.invoke({"messages": "Report"}, on("1"))["__interrupt__"]
    assert question.value["agent"] == "writer" and not (tmp_path / "report.md").exists()
    assert team.invoke(Command(resume=True), on("1"))["messages"][-1].text == "Saved report.md."
    assert (tmp_path / "report.md").read_text() == "Fact a Fact b"


def test_support_refunds_only_after_approval_and_stays_with_the_last_agent(tmp_path):
    refund = calling("refund", order_id=1006, amount=32.95, reason="lost")
    model = ScriptedModel([calling("transfer_to_refunds"), refund, echo, "You are welcome."])
    team = create_support(model, database=tmp_path / "shop.db").with_storage(InMemorySaver())
    shop = Shop(tmp_path / "shop.db")

    team.invoke({"messages": "Order 1006 never came"}, on("1"))
    assert "$32.95 | $0.00" in shop.get_order(1006)
    team.invoke(Command(resume=True), on("1"))
    assert "$32.95 | $32.95" in shop.get_order(1006)
    assert team.invoke({"messages": "Thanks"}, on("1"))["messages"][-1].name == "refunds"


def test_a_refund_that_runs_again_after_a_crash_pays_once(tmp_path):
    shop, runtime = Shop(tmp_path / "shop.db"), ToolRuntime(config={}, tool_call_id="c", idempotency_key="k")
    assert shop.refund(1001, 30, "dented", runtime) == shop.refund(1001, 30, "dented", runtime)
    assert "$49.00 | $30.00" in shop.get_order(1001)


@pytest.mark.parametrize(
    ("env", "model"),
    [
        ({"OPENAI_API_KEY": " "}, "local:"),
        ({"OPENAI_API_KEY": "k"}, "openai:"),
        ({"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "k"}, "anthropic:"),
        ({"OPENAI_API_KEY": "k", "TREADLE_MODEL": "ollama:qwen"}, "ollama:qwen"),
    ],
)
def test_the_default_model_follows_the_environment(monkeypatch, env, model):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "TREADLE_MODEL"):
        monkeypatch.setenv(name, env.get(name, ""))
    assert default_model().startswith(model)


def test_they_use_only_the_public_api():
    paths = [
        path for each in (treadle_agents, treadle_tools) for path in Path(each.__file__).parent.rglob("*.py")
    ]
    used = {
        f"{node.module}.{alias.name}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "treadle"
        for alias in node.names
    }
    assert used and used <= {f"treadle.{name}" for name in treadle.__all__}
