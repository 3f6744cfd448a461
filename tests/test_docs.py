"""The code in the docs and the examples runs, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fake_provider import FakeProvider

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.fixture
def run(tmp_path, request):
    def run(script):
        with FakeProvider().serve() as provider:
            # Anything that is not for loopback goes to the fake provider as a proxy, which refuses it.
            env = os.environ | provider.env | {"HTTPS_PROXY": provider.url, "NO_PROXY": "127.0.0.1,localhost"}
            env |= {"TREADLE_DB": str(tmp_path / "default.db")}
            if "TREADLE_DATABASE_URL" in script.read_text():
                env["TREADLE_DATABASE_URL"] = request.getfixturevalue("postgres_url")
            done = subprocess.run(
                [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True
            )
        assert done.returncode == 0, done.stderr
        assert not provider.refusals
        return done.stdout

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(run, tmp_path, page):
    (tmp_path / "page.py").write_text(code_in(page))
    run(tmp_path / "page.py")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_runs_and_prints(run, example):
    assert run(example).strip()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
