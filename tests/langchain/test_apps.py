"""Each app under `apps` runs on LangGraph, is ported, and runs again with no LangGraph to import.

The apps use the real langchain-openai and langchain-anthropic. Set TREADLE_APPS to run only some.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.port import port_folder

APPS = Path(__file__).with_name("apps")
NAMES = os.environ.get("TREADLE_APPS", "").split() or [
    p.parent.name for p in sorted(APPS.glob("*/scenario.py"))
]


def start(folder, *options):
    command = [sys.executable, "-m", "tests.langchain.run_apps", str(folder), *options, *NAMES]
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("LANGSMITH", "LANGCHAIN"))
    }
    return subprocess.Popen(command, cwd=APPS.parents[2], env=env, stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    copy = tmp_path_factory.mktemp("ported") / "apps"
    for name in NAMES:
        shutil.copytree(APPS / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    with start(APPS) as original:
        assert [file.leftovers for file in port_folder(copy, write=True) if file.leftovers] == []
        with start(copy, "--ported") as ported:
            return [json.loads(each.communicate()[0].splitlines()[-1]) for each in (original, ported)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.timeout(300)
def test_a_ported_app_gives_the_same_results_and_sends_the_same_requests(outcomes, name):
    original, ported = (each[name] for each in outcomes)
    for outcome in (original, ported):
        assert "error" not in outcome, outcome["error"]
        assert outcome["requests"] and not outcome["refusals"]
    assert differences(original["result"], ported["result"], "result") == []
    # Parallel nodes ask in any order.
    theirs, ours = (sorted(each["requests"], key=json.dumps) for each in (original, ported))
    assert differences(theirs, ours, "requests") == []


def differences(theirs, ours, path):
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys():
        return [found for key in theirs for found in differences(theirs[key], ours[key], f"{path}.{key}")]
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return differences(dict(enumerate(theirs)), dict(enumerate(ours)), path)
    return [] if theirs == ours else [f"{path}: LangGraph {theirs!r:.1500}, Treadle {ours!r:.1500}"]
