"""What a person's edit of a state's JSON does to the state."""

import json
from collections import deque
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from http import HTTPStatus

import pytest
from langchain_core import messages as ported
from pydantic import BaseModel, Field

from tests.support.browsing import start
from treadle import AIMessage
from treadle.server.inspector.edits import changes, editable, overwriting
from treadle.server.service import InvalidRequestError

STATE = {
    "order": {"due": date(2030, 1, 2), "price": Decimal("3.10"), "ids": {7: (1, 2)}, "count": 1},
    "messages": [AIMessage("Hello.", id="a"), AIMessage("Bye.", id="b")],
    "rate": 1.0,
}


def update_after(edit):
    typed = editable(STATE)
    edit(typed)
    return {key: value["__overwrite__"] for key, value in overwriting(STATE, changes(STATE, typed)).items()}


def test_what_was_left_alone_keeps_its_type():
    assert update_after(lambda typed: None) == {}
    assert update_after(lambda typed: typed["order"].update(count=2)) == {
        "order": STATE["order"] | {"count": 2}
    }
    assert update_after(lambda typed: typed["messages"].pop(0)) == {"messages": STATE["messages"][1:]}
    assert repr(update_after(lambda typed: typed.update(rate=1))) == "{'rate': 1}"


def test_a_key_cannot_be_removed():
    with pytest.raises(InvalidRequestError, match="Put 'rate' back"):
        update_after(lambda typed: typed.pop("rate"))


@dataclass(frozen=True)
class Stay:
    start: date
    nights: int


class Booking(BaseModel):
    stay: Stay
    guest: str = Field(alias="name")
    note: str = Field("", exclude=True)


DAY, NEXT_DAY = date(2030, 1, 2), date(2030, 1, 3)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (DAY, NEXT_DAY),
        (DAY, None),
        (Decimal("3.10"), Decimal("4.20")),
        (HTTPStatus.OK, HTTPStatus.GONE),
        (b"old", b"new"),
        ((DAY, 1), (DAY, 2)),
        ({DAY}, {NEXT_DAY}),
        (deque([1], 5), deque([1, 2], 5)),
        ([DAY, str(DAY), 1], [DAY, str(DAY), 2]),
        ([Stay(DAY, 1), Stay(DAY, 2), Stay(DAY, 3)], [Stay(DAY, 1), Stay(DAY, 9)]),
        tuple(Booking(stay=Stay(DAY, n), name="Ada", note="unseen") for n in (1, 2)),
        tuple({"id": 1, "type": "page", "content": text, "tags": []} for text in "ab"),
        tuple(AIMessage(text, id="a", tool_calls=[{"name": "f", "args": {}, "id": "c"}]) for text in "ab"),
        tuple(ported.ToolMessage(text, tool_call_id="c", id="a", artifact=DAY) for text in "ab"),
    ],
)
def test_what_was_changed_keeps_its_type(old, new):
    made = overwriting({"key": old}, {"key": editable(new)})["key"]["__overwrite__"]
    assert (made, repr(made)) == (new, repr(new))


def test_a_value_that_does_not_fit_its_type_is_refused_by_its_key():
    with pytest.raises(InvalidRequestError, match=r"order does not fit.*date"):
        update_after(lambda typed: typed["order"].update(due="soon"))
    booking = Booking(stay=Stay(DAY, 1), name="Ada")
    with pytest.raises(InvalidRequestError, match="Booking has no field 'gust'"):
        overwriting({"key": booking}, {"key": editable(booking) | {"gust": "Bo"}})


def test_a_copy_with_values_that_are_refused_leaves_no_branch(server):
    thread = start(server, "orders", {"count": 3, "size": "small", "due": str(DAY), "to": {"town": "Oslo"}})
    here = f"/inspector/threads/{thread}"
    before = server.http.get(here).json()
    edit = {"checkpoint_id": before["checkpoint_id"], "state": json.dumps(before["state"] | {"count": 1})}
    refusal = server.http.post(f"{here}/forks", json={"graph": "orders", "keeps_next": True, **edit})
    assert "greater than 2" in refusal.json()["detail"]
    assert server.http.get(here).json()["version"] == before["version"]
