from collections import deque
from dataclasses import dataclass
from decimal import Decimal

import orjson
import pytest
from pydantic import BaseModel, SecretStr

from treadle import AIMessage, HumanMessage, ImagePart, ToolMessage
from treadle.messages import to_message
from treadle.server.service.wire import dumps


class Account(BaseModel):
    key: SecretStr
    last: HumanMessage | None = None


@dataclass
class Point:
    x: float


class Client:
    def __repr__(self):
        return "Client(sk-secret)"


def test_any_value_becomes_json():
    cycle = []
    cycle.append(cycle)
    for value, shown in [
        ([{1}, deque([Point(float("nan"))]), b"hi", Decimal("1.5")], [[1], [{"x": None}], "aGk=", "1.5"]),
        ([Account(key="sk-secret"), Client()], [{"key": "**********", "last": None}, "<Client>"]),
        ({(1, 2): Point(2**70), "text": "\ud800"}, {"(1, 2)": {"x": 2**70}, "text": "\ufffd"}),
        (cycle, ["..."]),
    ]:
        assert orjson.loads(dumps(value)) == shown


@pytest.mark.parametrize(
    "message",
    [
        HumanMessage(["Look:", ImagePart.from_bytes(b"png")], id="1", additional_kwargs={"a": 1}),
        AIMessage(
            "", tool_calls=[{"name": "f", "args": {"a": 1}}], reasoning="hm", provider_data='{"signed":1}'
        ),
        AIMessage("hi", usage={"input_tokens": 5, "output_tokens": 2, "cache_read_tokens": 3}, model="a:b"),
        ToolMessage("no", "call", status="error", artifact=[1]),
    ],
)
def test_a_message_that_a_client_sends_back_is_unchanged(message):
    assert to_message(orjson.loads(dumps(message))) == message
