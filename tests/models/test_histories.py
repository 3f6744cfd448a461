"""No history blocks a thread, and what a provider put in a reply goes back to it rightly."""

import json

import pytest

from tests.support.fake_provider import Raw, Reply, error
from treadle import (
    FilePart,
    HumanMessage,
    ImagePart,
    ModelError,
    ToolMessage,
    init_chat_model,
    message_to_dict,
    to_message,
)

PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0"
PAGE = "https://example.com/page"
SEARCH = {
    "anthropic": {"type": "web_search_20250305", "name": "web_search", "max_uses": 2},
    "openai": {"type": "web_search", "search_context_size": "low"},
}


def last_sent(fake):
    return json.dumps(fake.requests[-1].body)


@pytest.mark.parametrize("name", ["claude-sonnet-5-6", "claude-sonnet-5-6 behind a proxy"])
@pytest.mark.parametrize("change", ["system prompt", "tools", "trimmed", "edited"])
def test_thinking_that_is_bound_to_another_conversation_blocks_nothing(fake, name, change):
    known = name == "claude-sonnet-5-6"
    model = init_chat_model(f"anthropic:{name}", profile={} if known else {"binds_thinking": False})
    fake.default = Reply("Yes", reasoning="Hmm")
    history = [("system", "Be brief."), "One", ("ai", "Fine"), "Two"]
    history.append(model.invoke(history))
    model.invoke([*history, "Unchanged"])
    assert not fake.refusals and "Hmm" in last_sent(fake)

    model = model.bind_tools([{"name": "look"}]) if change == "tools" else model
    starts = {"system prompt": [("system", "Be long."), *history[1:3]], "trimmed": history[:1]}
    history[:3] = [history[0], "Uno", history[2]] if change == "edited" else starts.get(change, history[:3])
    for question in ("Three", "Four", "Five"):
        history += [question, model.invoke([*history, question])]
    assert len(fake.refusals) == (0 if known else 1)
    assert last_sent(fake).count("Hmm") == (3 if known else 2)


def test_reasoning_that_a_server_writes_but_will_not_read_is_left_out(fake):
    fake.quirks = {"no_reasoning"}
    fake.script(Reply("Yes", reasoning="Hmm"))
    model = init_chat_model("openai-chat:m")
    assert model.invoke(["One", model.invoke("One"), "Two"]).text == "You said: Two"


@pytest.mark.parametrize("place", range(3))
def test_a_refused_image_is_left_out_and_the_others_stay(fake, model, place):
    fake.quirks = {"reads_media"}
    images = [ImagePart.from_bytes(PNG + bytes(size)) for size in (3, 300)]
    images.insert(place, ImagePart.from_bytes(PNG + b"broken"))
    history = [HumanMessage(["See", image], id=str(number)) for number, image in enumerate(images)]
    model.invoke(history)
    refused = len(fake.refusals)
    assert model.invoke([*history, "And?"]).text == "You said: And?"
    assert len(fake.refusals) == refused
    assert [image.inline[1] in last_sent(fake) for image in images] == [each != place for each in range(3)]
    assert "An image is left out here" in last_sent(fake)


def test_a_nine_megabyte_image_blocks_nothing(fake):
    photo = HumanMessage(["See", ImagePart.from_bytes(JPEG + bytes(9_000_000))])
    model = init_chat_model("anthropic:m")
    model.invoke([photo])
    assert model.invoke([photo, ("ai", "I cannot."), "Then talk"]).text == "You said: Then talk"
    assert len(last_sent(fake)) < 1000 and len(fake.refusals) <= 1


def test_a_server_that_does_not_say_why_it_refuses_a_tools_image(fake, model):
    fake.quirks = {"no_media"}
    fake.script(Reply(calls=[("shot", {}, "a")]))
    history = ["Look", model.invoke("Look"), ToolMessage(["Taken", ImagePart.from_bytes(PNG)], "a")]
    model.invoke(history)
    assert "Taken" in last_sent(fake) and "left out" in last_sent(fake)


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Timeout while downloading the URL."),
        Raw("<html>Too large</html>", 413),
        error(404, "No image input"),
    ],
    ids=range(3),
)
def test_other_refusals_of_media(fake, model, refusal):
    fake.default = lambda request: refusal if PAGE in json.dumps(request.body) else "Fine"
    assert model.invoke([HumanMessage([ImagePart(PAGE)])]).text == "Fine"


def test_an_image_is_not_blamed_for_another_fault(fake, model):
    message = HumanMessage([ImagePart(PAGE)], id="a")
    fake.script(*[error(400, "No such voice")] * 2)
    with pytest.raises(ModelError, match="No such voice"):
        model.invoke([message])
    model.invoke([message])
    assert PAGE in last_sent(fake)


def test_stored_media_go_as_what_they_are(fake):
    jpeg, pdf = ImagePart.from_bytes(JPEG).inline[1], FilePart.from_bytes(b"%PDF-1.7").inline[1]
    parts = [
        ImagePart(f"data:image/png;base64,{jpeg}"),
        FilePart(f"data:application/octet-stream;base64,{jpeg}"),
        ImagePart(f"data:image/png;base64,{pdf}"),
        ImagePart.from_bytes(b"II*\0"),
        FilePart.from_bytes(b"PK", "application/zip", "a.zip"),
    ]
    init_chat_model("anthropic:m").invoke([HumanMessage(parts)])
    [request] = fake.requests
    assert [
        b.get("text") or (b["type"], b["source"]["media_type"])
        for b in request.body["messages"][0]["content"]
    ] == [
        ("image", "image/jpeg"),
        ("image", "image/jpeg"),
        ("document", "application/pdf"),
        "[An image is left out here, because this model cannot read image/tiff.]",
        "[The file a.zip is left out here, because this model cannot read application/zip.]",
    ]


@pytest.mark.parametrize("api", SEARCH)
@pytest.mark.parametrize("reasoning", ["", "Hmm"])
def test_a_providers_own_tool(fake, ask, api, reasoning):
    model = init_chat_model(f"{api}:m").bind_tools([SEARCH[api], {"name": "look"}])
    fake.script(Reply("It rains.", reasoning=reasoning, source=PAGE))
    reply = to_message(message_to_dict(to_message(ask(model, "Weather?"))))
    assert fake.requests[0].body["tools"][0] == SEARCH[api]
    assert [(each["url"], reply.text[each["start"] : each["end"]]) for each in reply.citations] == [
        (PAGE, "It rains.")
    ]
    assert not reply.tool_calls and "search" in reply.provider_items[-1]["type"]

    model.invoke(["Weather?", reply, "Sure?"])
    assert all(json.dumps(item) in last_sent(fake) for item in reply.provider_items)
    assert reply.citations[0]["type"] in last_sent(fake)
    for other in {"openai", "openai-chat", "anthropic"} - {api}:
        init_chat_model(f"{other}:m").invoke(["Weather?", reply, "Sure?"])
        assert "It rains." in last_sent(fake) and "search" not in last_sent(fake)
    assert not fake.refusals


@pytest.mark.parametrize("api", SEARCH)
def test_a_search_outlives_stale_reasoning_and_is_dropped_only_if_refused(fake, api):
    model = init_chat_model(f"{api}:m")
    fake.script(Reply("It rains.", reasoning="Hmm", source=PAGE))
    reply = model.invoke("Weather?")
    history = ["Weather?", reply.replace(provider_data=reply.provider_data.replace("signed-", "x")), "Sure?"]
    model.invoke(history)
    assert "web_search" in last_sent(fake) and "Hmm" not in last_sent(fake)
    fake.script(error(400, "Invalid encrypted_content in search_result block"))
    model.invoke(history)
    assert "web_search" not in last_sent(fake) and "It rains." in last_sent(fake)


@pytest.mark.parametrize("stop_reason", ["max_tokens", "tool_use"])
def test_a_search_that_never_got_its_result_goes_back_only_while_it_can_finish(fake, stop_reason):
    content = [{"type": "text", "text": "Looking."}, {"type": "server_tool_use", "id": "s", "input": {}}]
    content += [{"type": "tool_use", "id": "a", "name": "f", "input": {}}] * (stop_reason == "tool_use")
    fake.script(Raw({"content": content, "stop_reason": stop_reason}))
    model = init_chat_model("anthropic:m")
    history = ["Look", model.invoke("Look"), ToolMessage("Done", "a")]
    model.invoke(history)
    assert ("server_tool_use" in last_sent(fake)) == (stop_reason == "tool_use")
    model.invoke([*history, "Never mind"])
    assert "server_tool_use" not in last_sent(fake) and not fake.refusals


def test_a_providers_tool_can_be_forced_and_an_item_that_awaits_output_is_not_replayed(fake):
    model = init_chat_model("openai:m").bind_tools([{"type": "local_shell"}], tool_choice="local_shell")
    fake.script(Raw({"output": [{"type": "local_shell_call", "id": "l", "call_id": "c", "action": {}}]}))
    reply = model.invoke("List")
    assert fake.requests[0].body["tool_choice"] == {"type": "local_shell"}
    assert reply.provider_items[0]["call_id"] == "c"
    model.invoke(["List", reply, "Never mind"])
    assert "local_shell_call" not in last_sent(fake)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_read_as_it_was_saved(fake, model, encoding):
    model.invoke([HumanMessage([FilePart.from_bytes("Café,£4".encode(encoding), "text/csv")])])
    assert fake.requests[0].last_text == "[File: unnamed]\nCafé,£4"


def test_several_oversized_images_leave_a_small_one_in(fake):
    fake.default = lambda request: (
        error(400, "image too large") if "AAAA" * 99 in str(request.body) else "Fine"
    )
    images = [ImagePart.from_bytes(PNG + bytes(size)) for size in (3, 900, 800)]
    init_chat_model("openai:m").invoke([HumanMessage(images)])
    assert images[0].url in last_sent(fake) and last_sent(fake).count("left out") == 2
