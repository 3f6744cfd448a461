"""Messages and bytes as other libraries and tools hand them over."""

from base64 import b64encode

import pytest

from treadle import AIMessage, FilePart, HumanMessage, ImagePart, Usage, message_to_dict, to_message


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "image/jpeg"),
        (b"GIF89a\1\0\1\0", "image/gif"),
        (b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        (b"\0\0\0\x18ftypheic", "image/heic"),
        (b"unknown", "image/png"),
    ],
)
def test_bytes_get_the_type_that_they_have(tmp_path, data, media_type):
    (path := tmp_path / "shot.png").write_bytes(data)
    [from_dict] = HumanMessage([{"type": "image", "base64": b64encode(data).decode()}]).content
    parts = [ImagePart.from_bytes(data), ImagePart.from_path(path), FilePart.from_path(path), from_dict]
    assert {part.inline[0] for part in parts} == {media_type}


@pytest.mark.parametrize(
    "blocks",
    [
        [
            {"type": "thinking", "thinking": "Hmm", "signature": "s"},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}},
        ],
        [
            {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": "Hmm"}]},
            {"type": "function_call", "id": "fc", "call_id": "c", "name": "add", "arguments": '{"a": 1}'},
        ],
        [
            {"type": "reasoning", "reasoning": "Hmm"},
            {"type": "tool_call", "id": "c", "name": "add", "args": {"a": 1}},
        ],
    ],
)
@pytest.mark.parametrize("head", [{"type": "ai"}, {"type": "AIMessageChunk"}, {"role": "assistant"}])
def test_a_replys_blocks_go_to_their_fields(head, blocks):
    reply = to_message({**head, "content": [{"type": "text", "text": "Adding."}, *blocks]})
    assert (type(reply), reply.text, reply.reasoning) == (AIMessage, "Adding.", "Hmm")
    assert reply.tool_calls == [{"id": "c", "name": "add", "args": {"a": 1}}]


def test_langchains_rarer_messages_can_be_read():
    assert to_message({"type": "chat", "role": "critic", "content": "No"}) == HumanMessage("No")
    assert to_message({"type": "function", "name": "add", "content": "3"}).type == "tool"
    heard = to_message({"type": "human", "content": ["Hear ", {"type": "audio", "base64": "AAAA"}]})
    assert heard.text == "Hear [audio]"
    reply = to_message({"type": "ai", "content": [{"type": "refusal", "refusal": "No. "}, {"why": 1}]})
    assert reply.text == "No. {'why': 1}"


def test_usage_keeps_what_its_price_depends_on():
    fast = Usage(10, 5, cache_write_tokens=4, cache_write_1h_tokens=3, web_searches=2, tier="fast")
    assert to_message(message_to_dict(AIMessage("Hi", usage=fast))).usage == fast
    assert sum([Usage(), fast, fast]) == Usage(20, 10, 0, 8, 0, 6, 4, "fast")
    assert (fast + Usage(1, 1)).tier == "mixed"
    assert "tier" not in dict(Usage(1, 1))
