import asyncio
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.fake_provider import KEY, Raw, Reply, events
from treadle import (
    AIMessage,
    FilePart,
    HumanMessage,
    ImagePart,
    SystemMessage,
    ToolCall,
    ToolMessage,
    Usage,
    init_chat_model,
    price_of,
)
from treadle.models.base import resolve_model

IMAGE = ImagePart.from_bytes(b"pixels")


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def results(reply):
    return [ToolMessage("3", call.id) for call in reply.tool_calls]


def test_a_reply_with_reasoning_and_parallel_calls_goes_back_intact(fake, model, ask):
    calls = [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": "é"})]
    fake.script(Reply("Let me add.", calls, reasoning="Two sums here.", usage=(100, 20, 60)))
    model = model.bind_tools([add])
    reply = ask(model, [SystemMessage("Be brief."), "Add"])
    assert (reply.text, reply.reasoning) == ("Let me add.", "Two sums here.")
    assert [(call.name, call.args) for call in reply.tool_calls] == calls
    assert (reply.usage, reply.stop_reason, reply.model) == (Usage(100, 20, 60), "tool_calls", model.name)

    assert ask(model, ["Add", reply, *results(reply)]).text == "You said: 3"
    assert "Two sums here." in json.dumps(fake.requests[-1].body)
    assert not fake.refusals


@pytest.mark.parametrize("other", ["openai", "openai-chat", "anthropic"])
def test_a_thread_can_change_provider(fake, model, other):
    fake.script(Reply(calls=[("add", {}, "functions.add:0")], reasoning="private thought"))
    reply = model.invoke("Add")
    init_chat_model(f"{other}:test-model").invoke(["Add", reply, *results(reply)])
    assert ("private thought" in json.dumps(fake.requests[-1].body)) == model.name.startswith(f"{other}:")
    assert not fake.refusals


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_reasoning_that_the_provider_no_longer_accepts_is_left_out(fake, api):
    model = init_chat_model(f"{api}:m")
    fake.script(Reply("Hi", reasoning="Hmm"))
    reply = model.invoke("Hello")
    stale = reply.replace(provider_data=reply.provider_data.replace("signed-", "expired-"))
    assert model.invoke(["Hello", stale, "More"]).text == "You said: More"
    assert len(fake.refusals) == 1


def test_an_edited_reply_is_sent_as_edited(fake, model):
    fake.script(Reply("Old text", [("add", {"a": 1})], reasoning="Hmm"))
    reply = model.invoke("Hello")
    for text in ("Old text", "Other words"):
        edited = reply.replace(content=text, tool_calls=[ToolCall("add", {"a": 777}, "c")])
        model.invoke(["Hello", edited, *results(edited)])
        assert "777" in (sent := json.dumps(fake.requests[-1].body)) and text in sent
    assert not fake.refusals


_ids = st.sampled_from(["a", "b", "bad id!", "x" * 50, "call_at_2"])
_texts = st.sampled_from(["", " ", "hi", "\udc80"])
_calls = st.builds(
    ToolCall, st.sampled_from(["add", "a.b", ""]), st.sampled_from(["{}", '{"a": ', "[]"]), _ids
)
_messages = st.one_of(
    st.builds(HumanMessage, _texts | st.just([]) | st.just(["", IMAGE])),
    st.builds(SystemMessage, _texts),
    st.builds(AIMessage, _texts, tool_calls=st.lists(_calls, max_size=3)),
    st.builds(ToolMessage, _texts | st.just([IMAGE]), _ids),
)


@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(before=st.lists(_messages, max_size=6), after=st.lists(_messages, max_size=3))
def test_no_history_is_refused(fake, model, before, after):
    model.invoke([*before, "Hello", *after])
    assert not fake.refusals


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("responses", {"input": [{"type": "function_call", "call_id": "a", "name": "f"}]}),
        ("chat/completions", {"messages": [{"role": "tool", "tool_call_id": "a", "content": ""}]}),
        ("messages", {"max_tokens": 1, "messages": [{"role": "user", "content": " "}]}),
    ],
)
def test_the_fake_provider_does_refuse_bad_histories(provider, path, body):
    assert provider.answer(f"/v1/{path}", {}, json.dumps({"model": "m", **body}))[0] == 400


@pytest.mark.parametrize("arguments", ['{"path": "reports/', "", '{"path": "reports/"}'])
def test_a_call_cut_off_by_the_token_limit_cannot_run(fake, model, ask, arguments):
    fake.script(Reply(calls=[("add", {"a": 1}), ("delete", arguments)], out_of_tokens=True))
    reply = ask(model, "Go")
    whole, cut = reply.tool_calls
    assert reply.stop_reason == "length"
    assert whole.args == {"a": 1}
    assert cut.error and list(cut.args) == ["INVALID_JSON"]
    assert ask(model, ["Go", reply, "Again"]).text == "You said: Again"


def test_images_and_files_reach_the_model_from_users_and_tools(fake, model):
    pdf, notes = FilePart.from_bytes(b"%PDF"), FilePart.from_bytes(b"plain words", "text/plain")
    calls = AIMessage(tool_calls=[ToolCall("shot", id="a"), ToolCall("shot", id="b")])
    shot = ImagePart.from_bytes(b"screen")
    model.invoke(
        [HumanMessage(["See", IMAGE, pdf, notes]), calls, ToolMessage(shot, "a"), ToolMessage("", "b")]
    )
    sent = json.dumps(fake.requests[0].body)
    assert all(part.inline[1] in sent for part in (IMAGE, pdf, shot)) and "plain words" in sent
    assert not fake.refusals


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        (
            "openai",
            {
                "max_output_tokens": 9,
                "reasoning": {"effort": "low"},
                "store": False,
                "instructions": "Be brief.",
                "tool_choice": {"type": "function", "name": "add"},
            },
        ),
        ("openai-chat", {"max_tokens": 9, "reasoning_effort": "low"}),
        ("ollama", {"max_tokens": 9, "tool_choice": {"type": "function", "function": {"name": "add"}}}),
        (
            "anthropic",
            {
                "max_tokens": 9,
                "output_config": {"effort": "low"},
                "cache_control": {"type": "ephemeral"},
                "system": "Be brief.",
                "tool_choice": {"type": "tool", "name": "add"},
            },
        ),
    ],
)
def test_settings_take_each_apis_spelling(fake, api, expected):
    model = init_chat_model(f"{api}:m:1b", max_tokens=9, reasoning_effort="low", default_headers={"x-a": "b"})
    model.bind_tools([add], tool_choice="add").invoke([("system", "Be brief."), "Hi"], top_p=0.5)
    [request] = fake.requests
    assert request.body.items() >= {**expected, "model": "m:1b", "top_p": 0.5}.items()
    assert request.headers["x-a"] == "b"
    assert (KEY in str(request.headers)) == (api != "ollama")


def test_anthropic_drops_temperature_and_can_turn_caching_off(fake):
    with pytest.warns(UserWarning, match="temperature"):
        init_chat_model("anthropic:m", temperature=0, cache_control=None).invoke("Hi")
    assert "cache_control" not in fake.requests[0].body


def test_anthropic_resends_a_paused_turn_and_runs_no_unenforced_call(fake):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    usage = {"input_tokens": 1, "output_tokens": 2}
    content = [{"type": "text", "text": "Searching. "}, search]
    fake.script(Raw({"content": content, "stop_reason": "pause_turn", "usage": usage}), "Found.")
    reply = init_chat_model("anthropic:m").invoke("Look")
    assert (reply.text, reply.usage, reply.stop_reason) == ("Searching. Found.", Usage(11, 7), "stop")
    assert fake.requests[1].body["messages"][-1] == {"role": "assistant", "content": content}

    call = {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}}
    fake.script(Raw({"content": [call], "stop_reason": "schema_enforcement_failed"}))
    assert init_chat_model("anthropic:m").invoke("Add").tool_calls[0].error


def fragment(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "fragments",
    [
        [fragment(None, "1", "f", '{"a"'), fragment(arguments=":1}"), fragment(None, "2", "g", "{}")],
        [fragment(0, "1", "f", '{"a":1}'), fragment(0, "2", "g", "{}")],
        [fragment(0, "1", "f", '{"a"'), fragment(0, "1", "f", ":1}"), fragment(1, "2", "g")],
        [fragment(0, None, "f", '{"a":1}'), fragment(0, None, "g", "{}")],
        [fragment(0, "1", "f"), fragment(1, "2", "g"), fragment(0, arguments={"a": 1})],
        [fragment(0, None, "f", '{"a":1}'), fragment(0, None, "f", ""), fragment(1, None, "g")],
    ],
    ids=["no index", "one index", "repeated name", "no ids", "interleaved", "trailing name"],
)
def test_compatible_servers_odd_call_chunks(fake, fragments):
    chunks = [{"choices": [{"delta": {"tool_calls": [each]}}]} for each in fragments]
    fake.script(events(*chunks, {"choices": [{"delta": {}, "finish_reason": "stop"}]}))
    *_, last = init_chat_model("openai-chat:m").stream("Go")
    assert [(call.name, call.args) for call in last.tool_calls] == [("f", {"a": 1}), ("g", {})]
    assert len({call.id for call in last.tool_calls}) == 2


def test_a_named_model_follows_the_environment(fake, monkeypatch):
    resolve_model("openai:m").invoke("Hi")
    monkeypatch.setenv("OPENAI_API_KEY", " another-key\n")
    resolve_model("openai:m").invoke("Hi")
    assert [each.headers["authorization"] for each in fake.requests] == [
        f"Bearer {KEY}",
        "Bearer another-key",
    ]


@pytest.mark.parametrize("kind", ["OpenAI", "AsyncOpenAI"])
def test_a_users_own_client_works_under_both_drivers(fake, runner, kind):
    import openai

    model = init_chat_model("openai:m", client=getattr(openai, kind)(api_key="mine"))
    assert model.invoke("a").text == runner.run(model.ainvoke("a")).text == "You said: a"
    assert fake.requests[0].headers["authorization"] == "Bearer mine"


def test_over_a_socket_each_loop_has_its_client_and_leaving_a_stream_hangs_up(served):
    model = init_chat_model("anthropic:m")
    assert [asyncio.run(model.ainvoke(text)).text for text in "ab"] == ["You said: a", "You said: b"]
    served.script(Reply("word " * 5000, delay=0.005))
    stream = model.stream("Talk")
    assert next(stream).text == "word "
    stream.close()
    assert served.hung_up.wait(20)


def test_prices():
    usage = Usage(1_000_000, 0)
    assert price_of("openai:gpt-4o", usage) == 2.5
    assert price_of("openai:gpt-4o", Usage(1_000_000, 0, 1_000_000)) == 1.25
    assert price_of("local:any", usage) == 0
    assert price_of("openai:not-yet-listed", usage) is None
    assert price_of("openai:gpt-4o", None) is None
