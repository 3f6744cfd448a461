"""Finding the first place where two stored values differ in more than their ids."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import compress, count, zip_longest
from operator import ne

from treadle.agents.tool_node import keyed_calls
from treadle.graph import ABSENT
from treadle.storage.codec.decoding import decode
from treadle.storage.codec.plain import plain
from treadle.storage.codec.trees import LONG, Tree, shared_prefix

_HAVE_IDS = frozenset(("human", "ai", "ai_chunk", "system", "tool", "remove", "call", "Interrupt"))
_IDS = ("id", "tool_call_id", "usage_metadata")
"""The last is no id, but another library marks in it that a reply was not paid for."""
_SHOWN = 200


class Comparison:
    """It learns which of today's ids stands for which recorded one, in case a node keeps one in the state."""

    def __init__(self) -> None:
        self._recorded_ids: dict[str, Tree] = {}
        self._alike: dict[str, tuple[list[Tree], list[Tree]]] = {}
        """By path, the long lists that last agreed. At the next step, only their new items are compared."""

    def recorded_key(self, key: str) -> str:
        """The key that one of today's recorded calls had. Some are made of the id of a message or a call."""
        return re.sub("[0-9a-f]{16,}", lambda found: self._recorded_ids.get(found[0]) or found[0], key)

    def of_keys(self, recorded: dict[str, Tree], today: dict[str, Tree], skip: Collection[str]) -> str | None:
        keys = [key for key in recorded | today if key not in skip]
        for _ in range(2):  # An id may come before the message that has it.
            found = [self.of(recorded.get(key, ABSENT), today.get(key, ABSENT), key) for key in keys]
            if not any(found):
                return None
        return next(filter(None, found))

    def of(self, recorded: Tree, today: Tree, path: str) -> str | None:
        """A sentence on the first difference, if there is one."""
        if isinstance(recorded, list) and isinstance(today, list):
            return self._of_lists(recorded, today, path)
        if recorded is today or recorded == today:
            return None
        if isinstance(today, str) and self._recorded_ids.get(today, today) == recorded:
            return None
        if isinstance(recorded, dict) and isinstance(today, dict) and _kind(recorded) == _kind(today):
            if "$" not in today:
                keys = recorded | today
                return _first(
                    self.of(recorded.get(k, ABSENT), today.get(k, ABSENT), f"{path}.{k}") for k in keys
                )
            if today["$"] in ("object", "tuple", "dict"):
                return self.of(*self._contents(recorded, today), path)
        return contrast(path, _show(recorded), _show(today))

    def _of_lists(self, recorded: list[Tree], today: list[Tree], path: str) -> str | None:
        was, now = self._alike.get(path, ([], []))
        same = min(shared_prefix(was, recorded), shared_prefix(now, today))
        found = None
        if (olds := recorded[same:]) != (news := today[same:]):
            start = shared_prefix(olds, news)
            pairs = enumerate(zip_longest(olds[start:], news[start:], fillvalue=ABSENT), same + start)
            found = _first(self.of(old, new, f"{path}[{place}]") for place, (old, new) in pairs)
        if found is None and len(today) >= LONG:
            self._alike[path] = recorded.copy(), today.copy()
        return found

    def _contents(self, recorded: Tree, today: Tree) -> tuple[Tree, Tree]:
        """What to compare of two objects of one class. Their ids are noted, and left out."""
        old, new = recorded["v"], today["v"]
        is_foreign = isinstance(new, dict) and isinstance(old, dict) and _is_foreign_message(new)
        if not (is_foreign or today.get("class") in _HAVE_IDS):
            return old, new
        if "id" in new:
            self._recorded_ids[new["id"]] = old.get("id")
        if today["class"] == "call":
            (new_key,), (old_key,) = keyed_calls([decode(today)]), keyed_calls([decode(recorded)])
            self._recorded_ids[new_key] = old_key
        return _without_ids(old), _without_ids(new)


def _first(differences: Iterable[str | None]) -> str | None:
    return next(filter(None, differences), None)


def _is_foreign_message(fields: dict[str, Tree]) -> bool:
    """Another library's message is stored with its type among its fields."""
    return fields.keys() >= {"type", "content", "id"} and str(fields["type"]) in _HAVE_IDS


def contrast(what: str, recorded: str, today: str) -> str:
    """Long texts are shown from just before the place where they part."""
    shared = next(compress(count(), map(ne, recorded, today)), min(len(recorded), len(today)))
    start = max(0, shared - _SHOWN // 2)
    old, new = (
        "…" * (start > 0) + text[start : start + _SHOWN] + "…" * (len(text) > start + _SHOWN)
        for text in (recorded, today)
    )
    return f"{what}\n  recorded: {old}\n  today:    {new}"


def _kind(tree: dict[str, Tree]) -> tuple[str | None, str]:
    """A class may have been in `__main__`, or in another module, when the thread was recorded."""
    return (tree["$"], tree.get("class", "").rpartition(":")[2]) if "$" in tree else (None, "")


def _without_ids(fields: dict[str, Tree]) -> dict[str, Tree]:
    return {name: value for name, value in fields.items() if name not in _IDS}


def _show(tree: Tree) -> str:
    return "nothing" if tree is ABSENT else json.dumps(plain(tree), ensure_ascii=False)
