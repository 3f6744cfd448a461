"""`treadle serve`, `chat` and `draw` in a folder that has a langgraph.json."""

import json
import subprocess
from textwrap import dedent

import pytest

from tests.support.server import Endpoint
from tests.support.terminal import COMMAND, environment, run
from treadle.cli.targets import load_targets
from treadle.errors import ConfigError

FILES = {
    "settings/dev.env": "GREETING=Hello",
    "src/shop/words.py": "def embed(texts): return [[text.count('a'), 1] for text in texts]",
    "src/shop/graph.py": """
        import os
        from contextlib import asynccontextmanager
        from shop import words
        from treadle import MessagesState, StateGraph
        from .words import embed

        assert embed is words.embed and __name__ == "shop.graph"
        opened = []

        def saying(text):
            builder = StateGraph(MessagesState).add_node("say", lambda state: {"messages": ("ai", text())})
            return builder.add_entry("say")

        graph = saying(lambda: os.environ["GREETING"]).compile(name="Shop")

        def for_plan(config):
            return saying(lambda: config["configurable"].get("plan", "free")).compile()

        @asynccontextmanager
        async def connected():
            opened.append(1)
            yield saying(lambda: f"{len(opened)} open")
            opened.pop()
    """,
}
PROJECT = {
    "dependencies": ["."],
    "graphs": {
        "shop": "./src/shop/graph.py:graph",
        "plans": {"path": "shop.graph:for_plan", "description": "By plan"},
        "connected": "./src/shop/graph.py:connected",
    },
    "env": "./settings/dev.env",
    "store": {"index": {"embed": "./src/shop/words.py:embed", "dims": 2, "fields": ["text"]}},
    "auth": {"path": "./auth.py:auth"},
}


@pytest.fixture
def project(tmp_path):
    for name, text in {**FILES, "langgraph.json": json.dumps(PROJECT)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(dedent(text))
    return tmp_path


def test_serve_takes_the_graphs_factories_environment_and_store(project):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*COMMAND, "serve", "--port", "0"], cwd=project, env=environment(project), **pipes
    ) as process:
        try:
            banner = process.stdout.readline()
            assert banner.startswith("Serving shop, plans, connected at"), process.stderr.read()
            assert "'auth' is not applied" in process.stderr.readline()
            server = Endpoint(banner.split()[-1])

            def ask(graph, **options):
                result = server.client.runs.wait(
                    server.new_thread(), graph, input={"messages": "hi"}, **options
                )
                return result["messages"][-1]["content"]

            assert (ask("shop"), ask("plans")) == ("Hello", "free")
            assert ask("plans", config={"configurable": {"plan": "gold"}}) == "gold"
            assert [ask("connected"), ask("connected")] == ["2 open"] * 2
            for key in ("banana", "fig"):
                server.client.store.put_item(["fruit"], key, {"text": key})
            found = server.client.store.search_items(["fruit"], query="aaaa")["items"]
            assert [item["key"] for item in found] == ["banana", "fig"]
            server.http.close()
        finally:
            process.kill()


def test_chat_takes_the_first_graph_or_a_name(project):
    assert run(project, "chat", "-m", "hi").stdout == "Hello\n"
    for target in (["connected"], []):
        assert run(project, "chat", *target, "--thread", "1", "-m", "hi").stdout == "1 open\n"


@pytest.mark.parametrize(
    ("text", "problem"),
    [("{", "langgraph.json is not valid"), ('{"graphs": []}', "at 'graphs'"), ("{}", "Name a TARGET")],
)
def test_a_bad_file_is_explained(tmp_path, monkeypatch, text, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "langgraph.json").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        load_targets(None, "threads.db")
