from treadle import AIMessage, HumanMessage, ImagePart, ModelRequest, ToolSpec
from treadle.models.notes import Fingerprint


def history_of(*messages):
    return Fingerprint.of(ModelRequest(messages)).history


def test_a_checksum_does_not_depend_on_what_was_asked_before():
    a, b, c, x = map(HumanMessage, "abcx")
    for messages in [(a, b), (a, b, c), (a, x, c), (a,), (a, b, c)]:
        assert history_of(*messages) == history_of(*(HumanMessage(each.text, id="new") for each in messages))
    assert history_of(a, b, c) != history_of(a, x, c)


def test_roles_calls_and_images_count():
    messages = [
        HumanMessage("a"),
        AIMessage("a"),
        *(AIMessage("a", tool_calls=[{"name": "f", "args": {"n": n}}]) for n in (1, 2)),
        *(HumanMessage([ImagePart.from_bytes(bytes(99) + end)]) for end in (b"1", b"2")),
    ]
    assert len(set(map(history_of, messages))) == len(messages)


def test_short_lived_tool_lists_never_share_a_checksum():
    def checksum(number):
        return Fingerprint.of(ModelRequest(tools=(ToolSpec(f"tool_{number}"),))).tools

    first = list(map(checksum, range(200)))
    assert len(set(first)) == 200 and list(map(checksum, range(200))) == first
