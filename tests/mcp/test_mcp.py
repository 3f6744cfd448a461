import asyncio
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from treadle import (
    AIMessage,
    Command,
    ConfigError,
    ImagePart,
    InMemorySaver,
    McpError,
    amcp_tools,
    create_agent,
    mcp_tools,
)
from treadle.mcp.servers import read_servers
from treadle.mcp.tools import _names
from treadle.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
STDIO = {"command": sys.executable, "args": ["-m", "tests.support.mcp_server"], "cwd": str(ROOT)}
KEY = {"Authorization": "Bearer open-sesame"}
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture(scope="module")
def http():
    command = [STDIO["command"], *STDIO["args"], "http"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        yield {"url": f"http://127.0.0.1:{process.stdout.readline().strip()}/mcp", "headers": KEY}
        process.kill()


@pytest.fixture(scope="module")
def both(http, tmp_path_factory):
    path = tmp_path_factory.mktemp("mcp") / "my servers.json"
    servers = {"near": {**STDIO, "env": {"WHO": "sk-very-secret"}}, "far": http, "off": {"disabled": True}}
    path.write_text(json.dumps({"mcpServers": servers}), "utf-8-sig")
    with mcp_tools(str(path)) as tools:
        yield {tool.name: tool for tool in tools}


def agent_calling(tools, *calls, **options):
    reply = AIMessage(tool_calls=[{"name": name, "args": args} for name, args in calls])
    return create_agent(ScriptedModel([reply, "done"]), list(tools), **options)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("server", ["near", "far"])
def test_results_reach_the_model(both, drive, server):
    calls = [
        ("add", {"a": 2, "b": 3}),
        ("add", {"a": "x"}),
        ("refuse", {}),
        ("media", {}),
        *[("meet", {})] * 2,
    ]
    agent = agent_calling(both.values(), *[(f"{server}_{name}", args) for name, args in calls])
    added, invalid, refused, media, *met = drive(agent).invoke({"messages": "go"})["messages"][2:-1]

    assert (added.content, added.status) == ("5", "success")
    assert invalid.status == "error" and "did not run" in invalid.text
    assert refused.status == "error" and "No such order." in refused.text
    assert media.content[1] == ImagePart.from_bytes(b"\x89PNG") and "audio/wav" in media.content[2].text
    assert [message.content for message in met] == ["met", "met"]


def test_a_tool_keeps_its_schema_and_can_be_called_directly(both):
    add = both["near_add"]
    assert (add.description, list(add.args)) == ("Add two numbers.", ["a", "b"])
    assert add(a=1, b=2) == "3"


def test_a_server_that_dies_is_reported_and_started_again(both):
    before = both["near_who_am_i"].invoke({})
    with pytest.raises(McpError, match=r"'near' was lost.*out of memory, with key \*\*\*"):
        both["near_die"].invoke({})
    assert both["near_who_am_i"].invoke({}) != before


def test_tools_open_and_close_in_async_code():
    async def main():
        async with await amcp_tools(
            shlex.join([sys.executable, "-P", f"{ROOT}/tests/support/mcp_server.py"])
        ) as tools:
            return tools, int((await tools[1].ainvoke({})).split()[1])

    tools, pid = asyncio.run(main())
    assert not is_running(pid)
    with pytest.raises(McpError, match="closed"):
        tools[1].invoke({})


def test_servers_stop_at_exit():
    program = f"import treadle; print(treadle.mcp_tools({STDIO!r})[1].invoke({{}}))"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ended.stderr == ""
    assert not is_running(int(ended.stdout.split()[1]))


@pytest.mark.parametrize("rule", [True, ["add"], lambda name, args: (name, args["a"]) == ("add", 1)])
def test_approval(http, rule):
    with mcp_tools(http, needs_approval=rule) as tools:
        agent = agent_calling(tools, ("add", {"a": 1, "b": 1}), checkpointer=InMemorySaver())
        assert agent.invoke({"messages": "go"}, THREAD)["__interrupt__"][0].value["tool"] == "add"
        assert agent.invoke(Command(resume=True), THREAD)["messages"][2].content == "2"


def test_a_misspelt_approval_is_refused(http):
    with pytest.raises(ConfigError, match="Did you mean 'refuse'"):
        mcp_tools(http, needs_approval=["refuze"])


def test_a_server_that_does_not_start_says_why(http):
    python = [sys.executable, "-c"]
    for server, message in [
        ("no-such-program --key sk-very-secret", "there is no 'no-such-program'"),
        ([*python, "raise SystemExit('API_KEY is not set')"], "API_KEY is not set"),
        (http["url"] + "?key=sk-very-secret", "HTTP 401"),
        ({**http, "url": http["url"] + "x"}, "HTTP 404"),
    ]:
        with pytest.raises(McpError, match=message) as caught:
            mcp_tools(server)
        assert "sk-very-secret" not in str(caught.value)
    with pytest.raises(McpError, match="raise startup_timeout"):
        mcp_tools([*python, "import sys; sys.stdin.read()"], startup_timeout=0.2)


def test_names_are_made_legal_and_distinct():
    offers = [("a", "read.file"), ("a", "read/file"), ("b c", "read.file"), ("b c", "own")]
    assert _names(offers) == ["a_read_file", "a_read_file_2", "b_c_read_file", "own"]


def test_the_forms_of_a_config(monkeypatch):
    monkeypatch.setenv("TOKEN", "t0")
    entry = {"command": "run", "args": ["${TOKEN}", 80], "env": {"A": "${env:TOKEN}", "B": "${UNSET_:-b}"}}
    for config in (entry, {"mcpServers": {"run": entry}}, {"servers": {"run": entry}}, {"run": entry}):
        (server,) = read_servers(config)
        assert (server.name, server.command, server.env) == (
            "run",
            ("run", "t0", "80"),
            {"A": "t0", "B": "b"},
        )
    assert read_servers("run --config 'my c.json'")[0].command == ("run", "--config", "my c.json")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("missing.json", "Cannot read"),
        (Path(__file__), "is not JSON"),
        ("", "empty"),
        ({}, "should look like"),
        ({"mcpServers": []}, "should look like"),
        ({"mcpServers": {"a": {}}}, "'a' needs either"),
        ({"command": "run", "args": "-v"}, "as a list"),
        ({"command": "${UNSET_}"}, "UNSET_, which is not set"),
        ({"url": "localhost/mcp"}, "http://"),
    ],
)
def test_a_bad_config_is_explained(config, message):
    with pytest.raises(ConfigError, match=message):
        mcp_tools(config)
