import socket
import traceback

import httpx2
import pytest

from tests.support.fake_provider import KEY, Raw, Reply, error, events
from treadle import ModelError, init_chat_model
from treadle.flows import Sleep
from treadle.models.providers.faults import reported, retrying
from treadle.testing import ScriptedModel


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (error(401, f"Incorrect API key: {KEY}"), "_API_KEY"),
        (error(429, "You exceeded your quota.", "insufficient_quota"), "billing"),
        (error(429, retry_after=3600), "3600 seconds"),
        (error(400, "prompt is too long: 300000 tokens"), "max_context_tokens"),
        (error(404, "No such\nmodel\x1b[2J"), "model's name"),
        (Raw("<html>Sign in</html>"), "HTML page.*base URL"),
        (Raw({"hello": "world"}), "not a model's reply"),
        (Raw({"error": {"message": "No luck"}}), "No luck"),
    ],
    ids=range(8),
)
def test_a_lasting_fault_is_one_clear_error(fake, model, reply, advice):
    for call in (model.invoke, lambda text: list(model.stream(text))):
        fake.script(reply)
        with pytest.raises(ModelError, match=advice) as caught:
            call("Hi")
        assert str(caught.value).isprintable() and caught.value.__context__ is None
        assert KEY not in "".join(traceback.format_exception(caught.value))
    assert len(fake.requests) == 2


def test_passing_faults_are_retried(fake, model, ask):
    fake.script(error(429, retry_after_ms=1), error(529), Raw("<html>Bad gateway</html>", 502), "At last")
    assert ask(model, "Hi").text == "At last"
    fake.script(*[error(500)] * 5)
    with pytest.raises(ModelError, match=r"HTTP 500.*Try again later"):
        ask(model, "Hi")
    assert len(fake.requests) == 8


@pytest.mark.parametrize(
    ("headers", "seconds"), [({"retry-after": "7"}, 7), ({"retry-after-ms": "250"}, 0.25)]
)
def test_retry_after_is_honoured(headers, seconds):
    def attempt():
        raise reported("Slow down", 429, headers)

    pause = next(retrying(attempt, 1, lambda: True))
    assert isinstance(pause, Sleep) and pause.seconds == seconds


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
        ("openai", {"type": "response.failed", "response": {"error": {"code": "server_error"}}}),
        ("openai", {"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}),
        ("openai-chat", {"error": {"code": 502, "message": "Upstream"}}),
    ],
)
def test_an_error_inside_a_stream_is_retried(fake, api, event):
    fake.script(events(event), "Fine")
    assert "".join(chunk.text for chunk in init_chat_model(f"{api}:m").stream("Hi")) == "Fine"


def test_a_stream_that_stops_in_the_arguments_gives_no_call(fake, model):
    fake.script(*[Reply(calls=[("delete", '{"path": "reports/')], ends_early=True)] * 4)
    chunks = []
    with pytest.raises(ModelError, match="stream ended"):
        chunks.extend(model.stream("Go"))
    assert chunks == []


def test_a_direct_reader_is_never_given_text_twice(fake, model):
    fake.script(Reply("one two", ends_early=True))
    chunks = []
    with pytest.raises(ModelError, match="stream ended"):
        chunks.extend(model.with_fallbacks([ScriptedModel(["other"])]).stream("Go"))
    assert [chunk.text for chunk in chunks] == ["one ", "two"]


def test_a_server_that_is_down(provider):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        with pytest.raises(ModelError, match=f"http://{address}/v1.*server is running"):
            init_chat_model("ollama:m", base_url=f"http://me:hunter2@{address}").invoke("Hi")


def test_a_timeout(provider, httpx2_mock):
    route = httpx2_mock.post().mock(side_effect=httpx2.ReadTimeout("slow"))
    with pytest.raises(ModelError, match="timed out"):
        init_chat_model("openai-chat:m", base_url=provider.url, max_retries=1).invoke("Hi")
    assert route.call_count == 2


@pytest.mark.parametrize(
    ("api", "variable"), [("openai", "OPENAI_API_KEY"), ("anthropic", "ANTHROPIC_API_KEY")]
)
@pytest.mark.parametrize("key", ["", "“quoted-key”"])
def test_a_missing_or_mangled_key(fake, monkeypatch, tmp_path, api, variable, key):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, key)
    with pytest.raises(ModelError, match=variable):
        init_chat_model(f"{api}:m").invoke("Hi")
    assert not fake.requests


def test_bad_names_and_empty_input(fake):
    with pytest.raises(ModelError, match="Did you mean 'anthropic'"):
        init_chat_model("antropic:m")
    with pytest.raises(ModelError, match="no model"):
        init_chat_model("openai:")
    with pytest.raises(ModelError, match="no messages"):
        init_chat_model("openai:m").invoke([])
    with pytest.raises(ModelError, match="http://"):
        init_chat_model("openai:m", base_url="127.0.0.1:9").invoke("Hi")
    assert repr(init_chat_model("claude-x", api_key=KEY)) == "AnthropicModel('anthropic:claude-x')"


def test_fallbacks_get_the_tools_but_not_the_first_models_settings(fake, ask):
    first = init_chat_model("openai:a").bind(service_tier="flex")
    model = first.with_fallbacks(["anthropic:b"]).bind_tools([{"name": "look"}])
    fake.script(error(401), "Second")
    reply = ask(model, "Hi")
    assert (reply.text, reply.model) == ("Second", "anthropic:b")
    assert [("service_tier" in r.body, r.body["tools"][0]["name"]) for r in fake.requests] == [
        (True, "look"),
        (False, "look"),
    ]
    fake.script(error(401), error(404))
    with pytest.raises(ModelError, match=r"openai:a.*anthropic:b"):
        ask(model, "Hi")
