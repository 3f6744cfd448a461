"""What a person's edit of a state's JSON does to the state."""

from datetime import date
from decimal import Decimal

import pytest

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
