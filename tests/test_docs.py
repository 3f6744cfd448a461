"""The code in the docs and the examples runs, and their links lead somewhere.

A page's `python` blocks run as one script. Its `py` blocks are clients, and run against a server.
The quick start's blocks go into the files that their first lines name. The pages that open with a `sh` block
have a test each, which runs its commands.
"""

import os
import re
import runpy
import shlex
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from tests.support.fake_provider import FakeProvider, Reply
from tests.support.fleet import working
from tests.support.forking import as_script, forking_with
from tests.support.server import serving
from treadle import create_agent
from treadle.testing import ScriptedModel

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_START = ROOT / "docs" / "quickstart.md"
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
DOCUMENTED_URL = "http://127.0.0.1:8123"
SHELL_PAGES = {"from-langgraph.md", "inspector.md"}


def blocks_in(page, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def code_in(page, fence="python"):
    return "\n".join(blocks_in(page, fence))


def first_commands(page):
    return [shlex.split(line, comments=True) for line in blocks_in(page, "sh")[0].splitlines()]


def topics():
    contents = (ROOT / "docs" / "README.md").read_text().partition("## Topics")[2].partition("\n## ")[0]
    return [ROOT / "docs" / name for name in re.findall(r"\]\(([\w-]+\.md)\)", contents)]


def test_every_page_is_a_topic_but_for_the_start_and_the_insides():
    others = {page.stem for page in PAGES} - {page.stem for page in topics()}
    assert others == {"README", "quickstart", "reliability", "performance", "architecture", "storage-format"}


@pytest.mark.parametrize("page", topics(), ids=lambda page: page.name)
def test_a_topic_opens_with_its_purpose_and_an_example_that_is_run(page):
    opening = page.read_text().partition("\n## ")[0]
    title, purpose, *_ = opening.split("\n\n")
    assert title.startswith("# ")
    assert re.match(r"(?!```)[A-Z`\[].{40,}?[.:](\s|$)", purpose, re.DOTALL), "Say what it is for."
    fences = ["sh"] if page.name in SHELL_PAGES else ["python", "py"]
    assert any(f"\n```{fence}\n" in opening for fence in fences), "Put an example before the first heading."


@pytest.fixture
def run(tmp_path, tmp_path_factory, request):
    # Asked for only here, so that the workers that run other tests need not load the SDKs twice.
    processes = forking_with("anthropic", "openai", "treadle.agents", "treadle.server", "treadle.testing")

    def run(script, *replies):
        with FakeProvider(*replies).serve() as provider:
            # Anything that is not for loopback goes to the fake provider as a proxy, which refuses it.
            env = os.environ | provider.env | {"HTTPS_PROXY": provider.url, "NO_PROXY": "127.0.0.1,localhost"}
            env |= {"TREADLE_DB": str(tmp_path / "default.db")}
            if "TREADLE_DATABASE_URL" in script.read_text():
                env["TREADLE_DATABASE_URL"] = request.getfixturevalue("postgres_url")
            output, errors = (tmp_path_factory.mktemp("printed") / "text" for _ in range(2))
            process = processes.Process(target=as_script, args=(script, tmp_path, env, output, errors))
            process.start()
            try:
                process.join()
            finally:
                process.kill()
        assert process.exitcode == 0, errors.read_text()
        assert not provider.refusals
        return output.read_text()

    return run


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_in(page) and page != QUICK_START], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(run, tmp_path, page):
    (tmp_path / "page.py").write_text(code_in(page))
    run(tmp_path / "page.py")


def test_the_quick_start_pays_its_refund_only_once_it_is_approved(run, tmp_path):
    _, *names_and_code = re.split(r"^# (\w+\.py)\n", code_in(QUICK_START), flags=re.MULTILINE)
    for name, code in zip(names_and_code[::2], names_and_code[1::2], strict=True):
        with (tmp_path / name).open("a") as file:
            file.write(code)

    def calls(name, **args):
        return Reply(calls=[(name, args)])

    look_up = calls("find_order", number=1042)
    assert run(tmp_path / "ask.py", look_up, "Delivered.", "80 dollars.") == "80 dollars.\n"
    finding = [calls("orders", task="What did 1042 cost?"), look_up, "80 dollars."]
    refunding = [calls("refunds", task="Refund 1042."), calls("refund", number=1042, dollars=80)]
    assert run(tmp_path / "complain.py", "Which order?") == "No refund yet: Which order?\n"
    assert run(tmp_path / "complain.py", *finding, *refunding) == code_in(QUICK_START, "text")
    paid = "Paid 80 dollars for order 1042.\n"
    assert run(tmp_path / "approve.py", "Done.", "Sorry!") == f"{paid}Sorry!\n"
    assert run(tmp_path / "test_shop.py") == paid


def run_commands(run, folder, commands):
    assert {program for program, *_ in commands} == {"treadle"}
    script = folder / "commands.py"
    script.write_text(
        "from treadle.cli.app import app\n"
        f"for command in {commands}:\n"
        "    assert not app(command[1:], standalone_mode=False)\n"
    )
    return run(script, "Hello yourself.")


def test_the_first_commands_of_the_command_line_page_work_on_its_agent(run, tmp_path):
    page = ROOT / "docs" / "cli.md"
    (tmp_path / "app.py").write_text(code_in(page))
    printed = run_commands(run, tmp_path, first_commands(page))
    assert printed.startswith("Hello yourself.\n") and "model -.-> tools" in printed and "idle" in printed


def test_the_port_makes_the_change_that_its_page_shows(run, tmp_path, capsys):
    page = ROOT / "docs" / "from-langgraph.md"
    diff = code_in(page, "diff").splitlines()
    before, after = ("".join(f"{line[1:]}\n" for line in diff if line[:1] != other) for other in "+-")
    (tmp_path / "app.py").write_text(before)
    run_commands(run, tmp_path, first_commands(page))
    assert (tmp_path / "app.py").read_text() == after
    exec(after, {})
    assert capsys.readouterr().out == "Hello.\n"


def test_the_inspectors_demo_asks_to_approve_a_refund(tmp_path):
    page = ROOT / "docs" / "inspector.md"
    [[_, command, target]] = first_commands(page)
    file, name = target.split(":")
    message = re.search(r'send "(.*)"', page.read_text())[1]
    with serving({name: runpy.run_path(ROOT / file)[name]}, db=tmp_path / "db") as server:
        result = server.client.runs.wait(server.new_thread(), name, input={"messages": message})
    assert command == "serve" and result["__interrupt__"][0]["value"]["tool"] == "refund"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_runs_and_prints(run, example):
    assert run(example).strip()


@pytest.fixture
def run_client(monkeypatch):
    """In this process, which spares the clients' imports. Gives the names that the code defined."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(name, server):
        code, names = code_in(ROOT / "docs" / name, "py"), {}
        assert set(re.findall(r"https?://[^/\"']+", code)) == {DOCUMENTED_URL}
        exec(compile(code.replace(DOCUMENTED_URL, server.url), name, "exec"), names)
        return names

    return run


def echo():
    return {"graph": create_agent(ScriptedModel(lambda request: f"Echo: {request.messages[-1].text}"), [])}


def test_every_page_with_client_code_has_a_test_below():
    assert [page.name for page in PAGES if code_in(page, "py")] == ["clients.md", "deploy.md", "server.md"]


def test_the_client_on_the_server_page_gets_its_reply(run_client, tmp_path, capsys):
    with serving(echo(), db=tmp_path / "db") as server:
        thread = run_client("server.md", server)["thread"]
        messages = server.client.threads.get_state(thread)["values"]["messages"]
    assert [message["content"] for message in messages] == ["Hello", "Echo: Hello"]
    parts = capsys.readouterr().out.splitlines()
    assert list(dict.fromkeys(part.split()[0] for part in parts)) == ["metadata", "messages", "end"]


def test_the_openai_client_and_the_mcp_client_get_their_replies(run_client, tmp_path, capsys):
    with serving(echo(), db=tmp_path / "db") as server:
        run_client("clients.md", server)
    assert capsys.readouterr().out == "Echo: Hello\n" * 2


def test_the_client_on_the_deploy_page_streams_and_leaves_a_delayed_run_and_a_cron(
    run_client, postgres_url, capsys
):
    with serving(echo(), db=postgres_url, queue=True) as server, working(echo(), postgres_url):
        thread = run_client("deploy.md", server)["thread"]
        [delayed], [cron] = server.client.runs.list(thread), server.client.crons.search(thread_id=thread)
    assert delayed["status"] == "pending" and "Echo" in capsys.readouterr().out
    assert (cron["schedule"], cron["timezone"], cron["enabled"]) == ("30 9 * * 1-5", "Europe/Oslo", False)


@cache
def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {
        f"{slug}-{repeat}" if repeat else slug for slug, count in counts.items() for repeat in range(count)
    }


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("docs/reference/*.md")]:
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_pages_that_messages_in_the_source_name_exist():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("src/**/*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named and {name for name in named if not (ROOT / name).exists()} == set()


def test_the_contents_list_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs" / "README.md").read_text()))
    assert listed == {page.name for page in PAGES} - {"README.md"}
