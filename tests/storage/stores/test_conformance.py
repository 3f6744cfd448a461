"""The store contract: the built-in back ends and the one in the docs keep it, and broken ones are caught."""

import inspect
import re
import typing
from pathlib import Path

import pytest

from treadle.storage import savers, stores
from treadle.storage.stores.conformance import StoreConformance

PAGE = Path(__file__).parents[3] / "docs" / "extending.md"


def documented_backend():
    [code] = [
        block
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
        if "(StoreBackend)" in block
    ]
    names = {}
    exec(code, names)
    return names["DictBackend"]


class TestBuiltIn(StoreConformance):
    @pytest.fixture
    def backend(self, store):
        return store.backend


class TestDocumented(StoreConformance):
    @pytest.fixture
    def backend(self):
        return documented_backend()()


@pytest.mark.parametrize(
    ("method", "mistake", "check"),
    [
        (
            "put",
            lambda self, item: self.items.update({item[:2]: item}),
            "an_item_is_added_replaced_and_deleted",
        ),
        ("get", lambda self, *address: self.items.get(address), "an_expired_item_is_absent"),
        (
            "scan",
            lambda self, prefix: [*self.items.values()],
            "namespaces_and_keys_never_run_into_each_other",
        ),
        ("refresh", lambda self, items: None, "reading_an_item_renews_its_life_and_nothing_else"),
        ("refresh", lambda self, items: [*map(self.put, items)], "a_late_refresh_undoes_no_write"),
    ],
)
def test_a_mistake_is_caught(method, mistake, check):
    broken = type("Broken", (documented_backend(),), {method: mistake})
    with pytest.raises(AssertionError):
        getattr(StoreConformance(), f"test_{check}")(broken())


@pytest.mark.parametrize("package", [savers, stores])
def test_every_public_callable_has_hints_that_resolve(package):
    for public in (getattr(package, name) for name in package.__all__):
        typing.get_type_hints(public)
        for name, method in inspect.getmembers(public, inspect.isroutine) if inspect.isclass(public) else ():
            is_ours = (getattr(method, "__module__", None) or "").startswith("treadle")
            if is_ours and (name == "__init__" or not name.startswith("_")):
                assert "return" in typing.get_type_hints(method), (public, name)
