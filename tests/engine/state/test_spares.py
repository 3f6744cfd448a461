"""A copy is lent again only if nobody could tell it from a new one."""

import copy
import enum
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import pydantic
import pytest

from treadle import register_type
from treadle.engine.program.state import lending, owned, spares


@pytest.fixture(autouse=True)
def empty_shelf():
    spares.shelf.clear()


def plain_copy(original):
    """Copies are kept from the second time that they are made."""
    if not spares.shelf.by_twin:
        lending.plain_copy(original)
    return lending.plain_copy(original)


class Word(enum.StrEnum):
    DONE = "done"


@dataclass
class Note:
    tags: list
    votes: int = 1


@dataclass(slots=True)
class Slim:
    tags: list


class Model(pydantic.BaseModel, extra="allow"):
    tags: list
    _hidden: int = 1


class Pair(NamedTuple):
    tags: list


def item():
    return {
        "count": 1,
        "zero": 0.0,
        "status": "done",
        "flags": {"a": True, "b": True},
        "text": {"text": "x"},
        "todo": ["a"],
        "done": ["b"],
        "set": {1},
        "queue": deque([1]),
        "note": Note([]),
        "slim": Slim([]),
        "model": Model(tags=[]),
        "pair": Pair([]),
        "flat": (1, 2),
    }


def turn_key_into_value(item):
    [(key, value)] = item["text"].items()
    item["text"].clear()
    item["text"].update(content=value, type=key)


CHANGES = [
    lambda item: item.update(count=True),
    lambda item: item.update(count=1.0),
    lambda item: item.update(zero=-0.0),
    lambda item: item.update(status=Word.DONE),
    lambda item: item["flags"].update(a=item["flags"].pop("a")),
    lambda item: item["flags"].update(c=item["flags"].pop("b")),
    turn_key_into_value,
    lambda item: item["done"].append(item["todo"].pop()),
    lambda item: item["todo"].insert(0, item["done"].pop()),
    lambda item: item["set"].add(2),
    lambda item: item["queue"].append(2),
    lambda item: setattr(item["note"], "votes", True),
    lambda item: setattr(item["note"], "more", 1),
    lambda item: item["note"].tags.append(1),
    lambda item: item["slim"].tags.append(1),
    lambda item: item["model"].tags.append(1),
    lambda item: setattr(item["model"], "more", 1),
    lambda item: setattr(item["model"], "_hidden", 2),
    lambda item: item["pair"].tags.append(1),
]


def exactly(items):
    return repr([(each, vars(each["note"]), each["model"]._hidden) for each in copy.deepcopy(items)])


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_noticed_on_the_way_back_and_before_the_next_loan(change):
    original, changed = owned([item() for _ in range(70)]), [item() for _ in range(70)]
    before = exactly(original)
    given = plain_copy(original)
    change(given[7])
    change(changed[7])
    written = owned(given)
    assert [place for place in range(70) if written[place] is not original[place]] == [7]
    assert exactly(written) == exactly(changed) != before
    del given
    assert exactly(plain_copy(original)) == exactly(original) == before


def test_a_value_that_moves_to_another_attribute_is_noticed():
    original = owned([Note([]) for _ in range(70)])
    given = plain_copy(original)
    given[7].more = given[7].votes
    del given[7].votes, given
    assert vars(plain_copy(original)[7]) == {"tags": [], "votes": 1}


def copies_of(original):
    """Which copies a reader gets. Kept ones stay alive, so their ids are theirs alone."""
    given = plain_copy(original)
    return [*map(id, given.values() if isinstance(given, dict) else given)]


@pytest.mark.parametrize("kind", [list, tuple, deque, lambda items: dict(enumerate(items))])
def test_copies_that_nobody_holds_are_lent_again(kind):
    original = owned(kind([item() for _ in range(70)]))
    first = copies_of(original)
    assert {*first} == spares.shelf.by_twin.keys() and copies_of(original) == first


@pytest.mark.parametrize(
    "part",
    [
        lambda item: item,
        lambda item: item["todo"],
        lambda item: item["flags"].keys(),
        lambda item: item["pair"],
        lambda item: item["model"].__dict__,
        lambda item: item["slim"].tags.append,
        lambda item: weakref.ref(item["note"]),
    ],
)
def test_a_copy_of_which_any_part_is_held_is_not_lent_again(part):
    original = owned([item() for _ in range(70)])
    given = plain_copy(original)
    first, held = id(given[7]), part(given[7])
    del given
    assert copies_of(original)[7] != first and held is not None


class Buffer:
    def __init__(self, data):
        self.data = bytearray(data)


register_type(Buffer, name="test-buffer", encode=lambda buffer: bytes(buffer.data), decode=Buffer)


@pytest.mark.parametrize(("make", "data"), [(bytearray, lambda each: each), (Buffer, lambda each: each.data)])
def test_what_could_change_unseen_is_copied_each_time(make, data):
    original = owned([{"value": make(b"a")} for _ in range(200)])
    given = plain_copy(original)
    data(given[7]["value"])[0] = 0
    assert data(owned(given)[7]["value"]) == b"\0"
    del given
    assert data(plain_copy(original)[7]["value"]) == b"a"


def test_a_large_value_in_two_places_is_two_values_for_a_reader():
    large = [[number] for number in range(300)]
    given = plain_copy(owned([large, large]))
    given[0][0].append("mine")
    assert given[1] == large


@pytest.mark.parametrize("seed", range(4))
def test_a_list_that_is_reshaped_at_each_step_stays_what_a_deep_copy_would_be(seed):
    random, held = Random(seed), []
    steps = [
        lambda items, n: [*items, {"n": [n]}],
        lambda items, n: [{"n": [n]}, *items],
        lambda items, n: items[1:],
        lambda items, n: items[::-1],
        lambda items, n: [*items, copy.deepcopy(items[n]), {"n": [None]}],
        lambda items, n: items[n]["n"].append(n) or items,
    ]
    plain = [{"n": [n]} for n in range(300)]
    state = owned(plain)
    for _ in range(40):
        step, n = random.choice(steps), random.randrange(200)
        given = plain_copy(state)
        assert given == plain
        for each in held:
            each.append("late")
        state, plain = owned(step(given, n)), step(plain, n)
        given[-n]["n"].append("not returned")
        held = [*held[-1:], given[n]["n"]]
        del given
    assert state == plain


def test_a_list_that_is_read_once_is_not_kept_and_one_that_is_rewritten_is():
    state = owned([{"n": [n]} for n in range(300)])
    state = owned([{"n": []}, *lending.plain_copy(state)])
    assert not spares.shelf.by_twin
    for step in (lambda items: [*items, {"n": []}], lambda items: items[5:], lambda items: items):
        before, state = state, owned(step(lending.plain_copy(state)))
        assert len({*map(id, before)} & {*map(id, state)}) >= 297
    assert len(spares.shelf.by_twin) == len(state)


def test_without_ctypes_the_same_copies_are_lent_again(monkeypatch):
    original = owned([item() for _ in range(70)])
    first = copies_of(original)
    monkeypatch.setattr(spares, "_bytes_at", None)
    assert copies_of(original) == first


def test_threads_never_share_a_copy():
    original, wrong = owned([{"n": []} for _ in range(300)]), []

    def read(number):
        for turn in range(40):
            given: Any = plain_copy(original)
            given[turn]["n"].append(number)
            wrong.extend(each for each in plain_copy(original) if each["n"])
            wrong.extend([] if given[turn]["n"].pop() == number and given == original else [given])

    threads = [threading.Thread(target=read, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_the_shelf_is_bounded_and_makes_room_again(monkeypatch):
    monkeypatch.setattr(spares, "_MOST_BYTES", 200_000)
    sizes = []
    for _ in range(20):
        original = owned([{"n": ["x" * 100]} for _ in range(200)])
        lending.plain_copy(original)
        lending.plain_copy(original)
        sizes.append(spares.shelf.bytes)
    assert max(sizes) < 300_000 and min(sizes[4:]) < 150_000


def test_a_list_too_long_for_the_shelf_keeps_the_part_that_fits(monkeypatch):
    monkeypatch.setattr(spares, "_MOST_BYTES", 200_000)
    original = owned([{"n": ["x" * 100]} for _ in range(2000)])
    plain_copy(original)
    kept = {*spares.shelf.by_twin.values()}
    for _ in range(3):
        assert plain_copy(original) == original
    assert {*spares.shelf.by_twin.values()} == kept and 0 < len(spares.shelf.by_twin) < 2000
