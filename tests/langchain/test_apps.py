"""Each app under `apps` runs on LangGraph, is ported, and runs again with no LangGraph to import.

The apps use the real langchain-openai and langchain-anthropic. The teams run twice after the port: on
Treadle's own supervisor and swarm, and on ported copies of the two packages.
Set TREADLE_APPS to run only some.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from treadle.port import port_folder

APPS = Path(__file__).with_name("apps")
CHOSEN = tuple(os.environ.get("TREADLE_APPS", "").split()) or ""
STORIES = [f"{path.parent.name}.scenario.run" for path in sorted(APPS.glob("*/scenario.py"))] + [
    f"{path.stem}.{name}"
    for path in sorted(APPS.glob("*.py"))
    for name in re.findall(r"def (story_\w+)", path.read_text())
]
STORIES = [story for story in STORIES if story.startswith(CHOSEN)]
ON_COPIES = [story.replace("teams.", "teams_on_copies.") for story in STORIES if story.startswith("teams.")]

PROMPTS = {
    "step": ("A single todo", "One step of"),
    "emulate": ("You are emulating", "Stand in for a tool"),
    "pick": ("Tools to use", "Their names, the most useful", "Use to select", "The tools to offer"),
    "forward": ("Forwards the latest", "Give the user an agent's"),
}
"""How the built-in prompts begin that each library words in its own way."""


def start(folder, side, stories):
    command = [sys.executable, "-m", "tests.langchain.run_apps", str(folder), side, *stories]
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("LANGSMITH", "LANGCHAIN"))
    }
    return subprocess.Popen(command, cwd=APPS.parents[2], env=env, stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    copy, trial = tmp_path_factory.mktemp("ported") / "apps", tmp_path_factory.mktemp("trial")
    with start(APPS, "original", STORIES) as original:
        shutil.copytree(APPS, copy, ignore=shutil.ignore_patterns("__pycache__"))
        for package in ("langgraph_supervisor", "langgraph_swarm"):
            shutil.copytree(Path(find_spec(package).origin).parent, trial / package)
        shutil.copy(APPS / "teams.py", trial / "teams_on_copies.py")
        files = [file for folder in (copy, trial) for file in port_folder(folder, write=True)]
        assert [file.leftovers for file in files if file.leftovers] == []
        shutil.copytree(trial, copy, dirs_exist_ok=True)
        with start(copy, "ported", STORIES + ON_COPIES) as ported:
            return [json.loads(each.communicate()[0].splitlines()[-1]) for each in (original, ported)]


@pytest.mark.parametrize("story", STORIES + ON_COPIES)
@pytest.mark.timeout(300)
def test_a_ported_app_gives_the_same_results_and_sends_the_same_requests(told, story):
    prompts = {} if story in ON_COPIES else PROMPTS
    theirs = comparable(told[0][story.replace("_on_copies", "")], prompts)
    assert differences(theirs, comparable(told[1][story], prompts), story) == []


def comparable(told, prompts):
    assert "error" not in told, told["error"]
    assert told["requests"]
    for request in told["requests"]:  # langgraph-supervisor lists its handoff tools in the order of a set.
        if "transfer_to_booker" in str(request.get("tools")):
            request["tools"].sort(key=lambda tool: tool.get("function", tool)["name"])
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}", "ID", json.dumps(told))
    for label, openings in prompts.items():
        text = re.sub(rf'(?<=[">])(?:{"|".join(openings)})(?:[^"\\<]|\\.)*', f"({label})", text)
    told = json.loads(text)
    told["requests"].sort(key=lambda request: json.dumps(request, sort_keys=True))  # Nodes may run at once.
    return told


def differences(theirs, ours, path):
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys():
        return [found for key in theirs for found in differences(theirs[key], ours[key], f"{path}.{key}")]
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return differences(dict(enumerate(theirs)), dict(enumerate(ours)), path)
    return [] if theirs == ours else [f"{path}: LangGraph {theirs!r:.1500}, Treadle {ours!r:.1500}"]
