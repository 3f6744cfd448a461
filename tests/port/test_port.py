import importlib
import json
import os
from textwrap import dedent

import pytest

import treadle
from tests.support.terminal import run
from treadle.port import names, port_folder


@pytest.fixture
def port(tmp_path):
    """Ports one file, checks that a second run changes nothing, and gives its text and what is left."""

    def port(source, name="app.py"):
        path = tmp_path / name
        path.write_bytes(source if isinstance(source, bytes) else dedent(source).encode())
        left = [each for file in port_folder(tmp_path, write=True) for each in file.leftovers]
        assert not any(file.changed for file in port_folder(tmp_path))
        return path.read_bytes() if isinstance(source, bytes) else path.read_text(), left

    return port


REWRITES = [
    (
        "from langgraph.graph import END, StateGraph as G  # why",
        "from treadle.langchain import END, StateGraph as G  # why",
    ),
    (
        "def f():\n\tfrom langgraph.constants import Send\n",
        "def f():\n\tfrom treadle.langchain import Send\n",
    ),
    ("if x: from langgraph.pregel import Pregel; y = 1", "if x: from treadle.langchain import Pregel; y = 1"),
    (
        "from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver",
        "from treadle.langchain import AsyncSqliteSaver",
    ),
    ("from langchain.messages import AIMessage", "from langchain_core.messages import AIMessage"),
    ("from langchain.messages import *", "from langchain_core.messages import *"),
    (
        "from langchain.tools import ToolRuntime, tool  # noqa: F401\n",
        "from treadle.langchain import ToolRuntime  # noqa: F401\n"
        "from langchain_core.tools import tool  # noqa: F401\n",
    ),
    (
        "from langchain.tools import (\n    tool,  # a\n    InjectedState,  # b\n    BaseTool,\n)\n",
        "from langchain_core.tools import (\n    tool,  # a\n    BaseTool,\n)\n"
        "from treadle.langchain import (\n    InjectedState,  # b\n)\n",
    ),
    ("import os, langgraph.graph as lg\nlg.END", "import os, treadle.langchain as lg\nlg.END"),
    ("from langgraph import types\ntypes.Send", "from treadle import langchain as types\ntypes.Send"),
    (
        "import langgraph.graph\nlanggraph.graph.StateGraph(S, input=I).compile()",
        "import treadle.langchain\ntreadle.langchain.StateGraph(S, input_schema=I).compile()",
    ),
    (
        "from langgraph.graph import *\nfrom langgraph.types import *\ndef task(): return END, task\n",
        "from treadle.langchain import END\ndef task(): return END, task\n",
    ),
    (
        "from langgraph.graph import StateGraph as G\nb = G(S, config_schema = C,\n  output=O)\n"
        "b.add_node('a', f, retry=r).add_node('b', f, input=I)\nnx.add_node(1, input=2)\nf(input=1)",
        "from treadle.langchain import StateGraph as G\nb = G(S, context_schema = C,\n  output_schema=O)\n"
        "b.add_node('a', f, retry_policy=r).add_node('b', f, input_schema=I)\n"
        "nx.add_node(1, input=2)\nf(input=1)",
    ),
    (
        "from langgraph.func import task\n@task(retry=r)\ndef f(): ...",
        "from treadle.langchain import task\n@task(retry_policy=r)\ndef f(): ...",
    ),
]


@pytest.mark.parametrize(("before", "after"), REWRITES)
def test_imports_and_old_keywords_are_rewritten_and_nothing_else(port, before, after):
    assert port(before) == (after, [])


def test_an_import_of_a_middlewares_private_names_stays_whole(tmp_path):
    source = "from langchain.agents.middleware.summarization import _DEFAULT, SummarizationMiddleware\n"
    (tmp_path / "app.py").write_text(source)
    [file] = port_folder(tmp_path, write=True)
    assert (tmp_path / "app.py").read_text() == source
    assert "Keep the langchain package" in file.leftovers[0].advice


def test_the_programs_own_langchain_and_the_client_are_left_alone(port):
    source = '''
        """from langgraph.graph import END. SELECT * FROM checkpoints."""
        from langchain_core.messages import AIMessage
        from langchain_openai import ChatOpenAI
        from langgraph_sdk import get_client
        from .langgraph import helpers
        NOTE = "Select a book from store shelves; see langgraph.json"
    '''
    assert port(source) == (dedent(source), [])


def test_encoding_line_ends_and_mode_are_kept(port, tmp_path):
    source = b"# coding: latin-1\r\nfrom langgraph.graph import END  # caf\xe9\r\n"
    (tmp_path / "app.py").touch(0o750)
    assert port(source)[0] == source.replace(b"langgraph.graph", b"treadle.langchain")
    assert (tmp_path / "app.py").stat().st_mode & 0o700 == 0o700
    assert (
        port(b"\xef\xbb\xbffrom langgraph.graph import END")[0]
        == b"\xef\xbb\xbffrom treadle.langchain import END"
    )


def test_what_cannot_be_ported_is_listed_by_its_line_on_disk(tmp_path):
    (tmp_path / "app.py").write_text(
        dedent('''\
            from langgraph.prebuilt import ToolNode, ValidationNode
            from langgraph.checkpoint.mongodb import MongoDBSaver
            from langgraph.checkpoint.base import BaseCheckpointSaver
            from langmem import create_manage_memory_tool
            class Mine(BaseCheckpointSaver): ...
            db.execute(f"""SELECT DISTINCT thread_id
                FROM checkpoints WHERE x = {x}""")
            patch("langgraph.config.get_store")
        ''')
    )
    words = [
        "Use ToolNode",
        "PostgresSaver",
        "langmem is built",
        "extending.md",
        "'checkpoints'",
        "get_store",
    ]
    for write, lines in [(False, [1, 2, 4, 5, 7, 8]), (True, [2, 3, 5, 6, 8, 9])]:
        [file] = port_folder(tmp_path, write=write)
        assert [each.line for each in file.leftovers] == lines
        assert all(word in each.advice for word, each in zip(words, file.leftovers, strict=True))
    assert "from langgraph.prebuilt import ValidationNode\n" in (tmp_path / "app.py").read_text()


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("requirements.txt", "langchain-core\nlanggraph>=1\nlanggraph-sdk\nlangchain==1.2\n", [2, 4]),
        ("pyproject.toml", 'dependencies = [\n"langgraph-cli[inmem]",\n"langchain-openai>=1"]', [2]),
        ("clean.sql", "-- Old rows\nDELETE FROM public.checkpoint_blobs;", [2]),
        ("broken.py", "from langgraph.graph import END\ndef f(:\n", [2]),
        ("other.py", "print 'hello'\n", [1]),
        ("deep.py", "import langgraph\nx = " + "+".join("1" * 1500), [1]),
        ("empty.ipynb", "[]", [1]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 17 else "",
)
def test_other_files_are_named_and_left_as_they_are(port, name, text, lines):
    after, left = port(text, name)
    assert (after, [each.line for each in left]) == (text, lines)


def test_a_notebook_is_ported_across_its_cells(port):
    def notebook(*cells):
        cells = [{"cell_type": kind, "source": text.splitlines(keepends=True)} for kind, text in cells]
        return json.dumps({"cells": cells, "nbformat": 4}, indent=1, ensure_ascii=False) + "\n"

    prose, last = ("markdown", "from langgraph.graph import é"), ("code", "x = 1\nfrom langgraph.x import Y")
    after, left = port(
        notebook(
            prose,
            ("code", "%pip install x\nfrom langgraph.graph import StateGraph"),
            ("code", "StateGraph(S, output=O)\n"),
            last,
        ),
        "lesson.ipynb",
    )
    assert after == notebook(
        prose,
        ("code", "%pip install x\nfrom treadle.langchain import StateGraph"),
        ("code", "StateGraph(S, output_schema=O)\n"),
        last,
    )
    assert [(each.cell, each.line) for each in left] == [(4, 2)]


def test_environments_hidden_folders_and_links_are_passed_over(tmp_path):
    app, outside = tmp_path / "app", tmp_path / "outside.py"
    for path in (app / "env/lib/a.py", app / ".git/a.py", app / "src/a.py", outside):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("from langgraph.graph import END")
    (app / "env/pyvenv.cfg").touch()
    os.symlink(outside, app / "link.py")
    assert [file.path for file in port_folder(app, write=True)] == [app / "src/a.py"]


def test_the_command_shows_a_diff_and_writes_only_when_told(tmp_path):
    path = tmp_path / "app.py"
    path.write_text(source := "from langgraph.prebuilt import ToolNode, ValidationNode  # \x1b[2J\n")
    shown = run(tmp_path, "port", ".").stdout
    assert (
        "+from treadle.langchain import ToolNode" in shown and "app.py:1: langgraph.prebuilt.Valid" in shown
    )
    assert "\x1b" not in shown and path.read_text() == source
    assert "Changed 1 file." in run(tmp_path, "port", "--write", ".").stdout
    assert path.read_text() != source


@pytest.mark.parametrize("module", ["messages", "tools", "rate_limiters", "chat_models", "embeddings"])
def test_each_of_langchains_names_is_where_the_port_sends_it(module):
    original = importlib.import_module(f"langchain.{module}")
    for name in original.__all__:
        home = names.home_of(original.__name__, name)
        ported = getattr(importlib.import_module(home), name)
        assert home == names.ADAPTER or ported is getattr(original, name)


def test_every_name_that_langgraph_and_treadle_share_can_be_ported():
    modules = "graph types errors func runtime config managed channels prebuilt constants store.base"
    exported = (getattr(importlib.import_module(f"langgraph.{m}"), "__all__", ()) for m in modules.split())
    shared = {name for each in exported for name in each} & {*treadle.__all__}
    assert shared - names.exports(names.ADAPTER) == set()
