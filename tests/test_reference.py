"""docs/reference/ describes every public name, as it is today."""

import re
from functools import cache
from importlib import import_module
from pkgutil import resolve_name

import pytest

from scripts.make_reference import FOLDER, ROOT, Reference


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


def indexed_names(files):
    """The pairs of a module and a name that the reference's index has."""
    lists = re.findall(r"^From `([\w.]+)`: (.*)", files[FOLDER / "README.md"], re.MULTILINE)
    return {(module, name) for module, links in lists for name in re.findall(r"\[`(\w+)`\]", links)}


@cache
def manual():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)


def test_the_index_has_every_name_that_the_manual_imports(files):
    imports = re.findall(r"^\+?from (treadle[\w.]*) import (\([^)]*\)|.*)", manual(), re.MULTILINE)
    imported = {
        (module, name) for module, names in imports for name in re.findall(r"(\w+)(?: as \w+)?", names)
    }
    assert imported - indexed_names(files) == set()


def test_the_index_has_every_export_of_each_module_that_the_manual_names(files):
    indexed = indexed_names(files)
    covered = {module for module, _ in indexed}
    named = set(re.findall(r"`(treadle(?:_agents|_tools)?(?:\.\w+)*)`", manual()))
    missing = []
    for path in sorted(named | covered):
        module, _, name = path.rpartition(".")
        if path in covered:
            exports = getattr(import_module(path), "__all__", ())
            missing += [f"{path}.{export}" for export in exports if (path, export) not in indexed]
        elif (module, name) not in indexed and is_importable(path):
            missing.append(path)
    assert missing == []


def is_importable(path):
    """Some dotted names in the manual are not Python's, such as the attributes of spans."""
    try:
        resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True
