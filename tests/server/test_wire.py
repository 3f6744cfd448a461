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


def test_an_integer_keeps_every_digit_on_each_protocol(api):
    huge = 2**70 + 1
    given = {"name": "a", "log": [huge, -huge]}
    mcp = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    for path, body in [
        ("/runs/wait", {"assistant_id": "job", "input": given}),
        ("/runs/stream", {"assistant_id": "job", "input": given}),
        ("/ag-ui/job", {"threadId": api.new_thread(), "runId": "1", "messages": [], "state": given}),
        ("/mcp", {**mcp, "params": {"name": "counter", "arguments": {"count": -huge}}}),
    ]:
        text = api.http.post(path, json=body).text
        assert str(-huge) in text and "e+21" not in text and "e21" not in text, path
    saved = api.http.post("/assistants", json={"graph_id": "job", "context": {"id": huge}}).json()
    assert api.http.get(f"/assistants/{saved['assistant_id']}").json()["context"] == {"id": huge}
    api.client.assistants.delete(saved["assistant_id"])
    api.http.put("/store/items", json={"namespace": ["numbers"], "key": "huge", "value": {"id": huge}})
    assert api.http.get("/store/items?namespace=numbers&key=huge").json()["value"] == {"id": huge}
    api.client.store.delete_item(["numbers"], "huge")
    for path in ("/threads", "/threads/search", "/assistants/search"):
        assert api.http.post(path, json={"metadata": {"id": huge}}).status_code == 422, path
