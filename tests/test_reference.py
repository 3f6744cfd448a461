"""docs/reference/ describes every public name, as it is today."""

import re

import pytest

import treadle
from scripts.make_reference import FOLDER, Reference


@pytest.fixture(scope="module")
def reference():
    return Reference()


@pytest.fixture(scope="module")
def files(reference):
    return reference.files()


def test_the_reference_is_up_to_date(files):
    stored = {path: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.md")}
    stale = sorted(path.name for path in stored | files if stored.get(path) != files.get(path))
    assert stale == [], "Run: python scripts/make_reference.py"


def test_every_public_name_and_method_has_a_docstring(reference, files):
    assert reference.undocumented == []


def test_the_index_has_every_name_that_treadle_exports(files):
    assert set(treadle.__all__) <= set(re.findall(r"\[`(\w+)`\]", files[FOLDER / "README.md"]))
