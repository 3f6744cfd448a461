"""Programs on the prebuilt agents give the same results and make the same requests after the port.

The teams run twice after it: on Treadle's own supervisor and swarm, and on ported copies of the two packages.
"""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from treadle.port.folder import port_folder

APPS = Path(__file__).with_name("apps")
PROGRAMS = sorted(APPS.glob("*.py"))
STORIES = [
    f"{path.stem}.{name}" for path in PROGRAMS for name in re.findall(r"def (story_\w+)", path.read_text())
]

WORDED = {
    "out of steps": ("Sorry, need more", "I need more steps"),
    "answer taken": ("Returning structured", "The final answer is"),
    "rejected": ("User rejected", "The user rejected"),
    "model limit": ("Model call limits", "Stopped at the limit on model"),
    "call refused": ("Tool call limit exceeded", "This call is past the limit"),
    "call stopped": ("Execution stopped", "This call did not run, because another"),
    "tool limit": ("'order' tool call limit", "Stopped at the limit on calls of order"),
    "plan set": ("Updated todo", "The list is now"),
    "step": ("A single todo", "One step of"),
    "risky": ("The tool call `refund` was blocked", "This call did not run: a check"),
    "emulate": ("You are emulating", "Stand in for a tool"),
    "pick": ("Tools to use", "Their names, the most useful", "Use to select", "The tools to offer"),
    "handoff": ("Ask agent", "Hand the conversation"),
    "forward": ("Forwards the latest", "Give the user an agent's"),
    "handed": ("Successfully transferred", r"\w+ has taken over"),
    "handing back": ("Transferring back", "I am handing back"),
    "summary": ("Here is a summary[^:]*:$", "A summary of[^:]*:$"),
}
"""How the texts begin that each library words in its own way."""


def run(side, programs):
    command = [sys.executable, "-m", "tests.langchain.prebuilt.runner", side, *programs]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    apps, trial = tmp_path_factory.mktemp("apps"), tmp_path_factory.mktemp("trial")
    with run("original", PROGRAMS) as original:
        for package in ("langgraph_supervisor", "langgraph_swarm"):
            shutil.copytree(Path(find_spec(package).origin).parent, trial / package)
        shutil.copy(APPS / "teams.py", trial / "teams_on_copies.py")
        shutil.copytree(APPS, apps, dirs_exist_ok=True)
        files = [file for folder in (apps, trial) for file in port_folder(folder, write=True)]
        with run("ported", [*apps.glob("*.py"), trial / "teams_on_copies.py"]) as ported:
            after, before = json.load(ported.stdout), json.load(original.stdout)
    return SimpleNamespace(
        before=before, after=after, left=[each for file in files for each in file.leftovers]
    )


def comparable(told, wordings):
    assert "error" not in told, told["error"]
    assert told["requests"]
    for request in told["requests"]:  # langgraph-supervisor lists its handoff tools in the order of a set.
        if "transfer_to_booker" in str(request.get("tools")):
            request["tools"].sort(key=lambda tool: tool.get("function", tool)["name"])
    text, seen = json.dumps(told, sort_keys=True), {}
    random_id = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    text = re.sub(random_id, lambda match: f"id{seen.setdefault(match[0], len(seen))}", text)
    for label, openings in wordings.items():
        for opening in openings:
            rest = "" if opening.endswith("$") else r'(?:[^"\\<]|\\.)*'
            text = re.sub(f'(?<=[">]){opening.removesuffix("$")}{rest}', f"({label})", text)
    return json.loads(text)


def test_the_port_leaves_nothing_to_do(runs):
    assert runs.left == []


@pytest.mark.parametrize("story", STORIES)
def test_a_ported_program_does_the_same(runs, story):
    assert comparable(runs.after[story], WORDED) == comparable(runs.before[story], WORDED)


@pytest.mark.parametrize("story", [story for story in STORIES if story.startswith("teams.")])
def test_ported_copies_of_the_team_packages_do_the_same_word_for_word(runs, story):
    on_copies = runs.after[story.replace("teams.", "teams_on_copies.")]
    assert comparable(on_copies, {}) == comparable(runs.before[story], {})
