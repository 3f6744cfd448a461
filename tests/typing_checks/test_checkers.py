"""Users' programs under mypy and pyright: each line marked `# wrong` is an error, and no other line is."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = [*Path(__file__).with_name("programs").glob("*.py"), *(ROOT / "examples").glob("*.py")]


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments), *map(str, FILES)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    """With the project's own settings it shares the cache of `mypy`. Examples need no annotations."""
    found = re.findall(r"^(.+?):(\d+): error: (.*)", run("mypy"), re.MULTILINE)
    lenient = ("[no-untyped-def]", "[no-untyped-call]", "[type-arg]", "[no-any-return]")
    return {(ROOT / file, int(line)): text for file, line, text in found if not text.endswith(lenient)}


def pyright(folder):
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT / "src")]}))
    report = json.loads(run("pyright", "--outputjson", "--pythonpath", sys.executable, "--project", folder))
    errors = (each for each in report["generalDiagnostics"] if each["severity"] == "error")
    return {(Path(each["file"]), each["range"]["start"]["line"] + 1): each["message"] for each in errors}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_just_the_wrong_lines_are_errors(checker, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks PyPI for a newer release.
    lines = {(file, n): line for file in FILES for n, line in enumerate(file.read_text().splitlines(), 1)}
    wrong = {place for place, line in lines.items() if "# wrong" in line}
    errors = checker(tmp_path)
    mistaken = [
        f"{file}:{line}: {text}" for (file, line), text in errors.items() if (file, line) not in wrong
    ]
    missed = [lines[place] for place in wrong - errors.keys()]
    assert not mistaken + missed, "\n".join(mistaken + missed)
