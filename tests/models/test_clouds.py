"""Azure, Bedrock, Vertex and Gemini through the SDKs' own clients, and keys and headers in general."""

import json
import traceback

import pytest

from tests.support.fake_provider import KEY, Raw, Reply, error
from tests.support.provider_wire import aws_frame
from treadle import ConfigError, ModelError, ToolMessage, init_chat_model

TOKEN = "token-of-a-cloud"
SIGNED_TOKEN = "eyJhbGciOiJub25lIn0.e30.fake"


def on_cloud(cloud, url, kind=""):
    import anthropic
    import openai

    if cloud == "gemini":
        return init_chat_model("openai-chat:gemini-3-pro", base_url=f"{url}/v1beta/openai/", api_key=TOKEN)
    if cloud == "bedrock":
        client = getattr(anthropic, f"{kind}AnthropicBedrock")(aws_region="x", api_key=TOKEN, base_url=url)
        return init_chat_model("anthropic:us.anthropic.claude-sonnet-5-6", client=client)
    if cloud == "vertex":
        options = {"region": "global", "project_id": "p", "access_token": TOKEN, "base_url": f"{url}/v1"}
        client = getattr(anthropic, f"{kind}AnthropicVertex")(**options)
        return init_chat_model("anthropic:claude-sonnet-5-6", client=client)
    options = {"azure_endpoint": url, "api_version": "2025-04-01-preview"}
    client = getattr(openai, f"{kind}AzureOpenAI")(**options, azure_ad_token_provider=lambda: SIGNED_TOKEN)
    return init_chat_model(f"{cloud.replace('azure', 'openai')}:mine", client=client)


PATHS = {
    "azure": "/openai/responses",
    "azure-chat": "/openai/deployments/mine/chat/completions",
    "bedrock": "/model/us.anthropic.claude-sonnet-5-6/invoke",
    "vertex": "/v1/projects/p/locations/global/publishers/anthropic/models/claude-sonnet-5-6:",
    "gemini": "/v1beta/openai/chat/completions",
}


@pytest.mark.parametrize("kind", ["", "Async"])
@pytest.mark.parametrize("cloud", PATHS)
def test_a_tool_turn_on_a_cloud(fake, runner, cloud, kind):
    model = on_cloud(cloud, fake.url, kind).bind_tools([{"name": "look"}])
    fake.script(Reply("Looking now.", [("look", {"at": "sky"})], reasoning="Hmm"))

    async def streamed():
        return [chunk async for chunk in model.astream([("system", "Be brief."), "Look"])]

    first, *rest = runner.run(streamed())
    reply = sum(rest, first)
    assert (reply.text, reply.tool_calls[0].args, reply.usage.total_tokens) == (
        "Looking now.",
        {"at": "sky"},
        15,
    )
    assert model.invoke(["Look", reply, ToolMessage("Blue", reply.tool_calls[0].id)]).text == "You said: Blue"
    assert not fake.refusals
    token = SIGNED_TOKEN if cloud.startswith("azure") else TOKEN
    for request in fake.requests:
        assert request.path.startswith(PATHS[cloud]) and request.headers["authorization"] == f"Bearer {token}"
        assert ("cache_control" in json.dumps(request.body)) == (cloud in ("bedrock", "vertex"))

    fake.script(error(401, f"Bad token {token}"))
    with pytest.raises(ModelError, match=r"Bad token \[key\]"):
        model.invoke("Hi")


def test_bedrocks_passing_faults_in_a_stream_are_retried(fake):
    faults = {
        "throttlingException": "Too many tokens, please wait before trying again.",
        "serviceUnavailableException": "Unable to process your request.",
        "modelStreamErrorException": "The stream broke.",
    }
    start = aws_frame({"type": "message_start", "message": {"usage": {}}})
    fake.script(*(Raw(start + aws_frame({"message": words}, name)) for name, words in faults.items()))
    model = on_cloud("bedrock", fake.url)
    assert "".join(chunk.text for chunk in model.stream("Hi")) == "You said: Hi"
    fake.script(Raw(aws_frame({"message": "Malformed"}, "validationException")))
    with pytest.raises(ModelError, match="Malformed"):
        list(model.stream("Hi"))


def test_geminis_signature_goes_back_and_its_errors_are_read(fake):
    signed = {"google": {"thought_signature": "its-own"}}
    calls = [{"id": id, "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    message = {"tool_calls": [{**calls[0], "extra_content": signed}, calls[1]]}
    fake.script(Raw({"choices": [{"message": message, "finish_reason": "tool_calls"}]}))
    model = on_cloud("gemini", fake.url)
    model.invoke(["Look", model.invoke("Look")])
    assert [call.get("extra_content") for call in fake.requests[1].body["messages"][1]["tool_calls"]] == [
        signed,
        None,
    ]
    fake.script(Raw([{"error": {"code": 400, "message": "No such region"}}], 400))
    with pytest.raises(ModelError, match=r"HTTP 400: No such region\."):
        model.invoke("Hi")


def test_a_client_of_the_other_sdk_is_refused():
    import openai

    with pytest.raises(ConfigError, match="client of the anthropic package"):
        init_chat_model("anthropic:m", client=openai.OpenAI(api_key=KEY))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_key_function_is_asked_before_each_attempt(fake, model, ask, is_async):
    keys = (f"fresh-key-{number}" for number in range(9))

    async def fetch():
        return next(keys)

    model = init_chat_model(model.name, api_key=fetch if is_async else lambda: next(keys))
    fake.script(error(500), "Fine", error(401, "fresh-key-2 has expired"))
    assert ask(model, "Hi").text == "Fine"
    with pytest.raises(ModelError) as caught:
        ask(model, "Hi")
    assert "fresh-key-2" not in "".join(traceback.format_exception(caught.value))
    sent = [each.headers.get("x-api-key") or each.headers["authorization"][7:] for each in fake.requests]
    assert sent == ["fresh-key-0", "fresh-key-1", "fresh-key-2"]


def test_a_key_function_that_gives_no_key(fake, model):
    with pytest.raises(ModelError, match="gave no key"):
        init_chat_model(model.name, api_key=lambda: None).invoke("Hi")


def test_headers_and_extra_parameters_add_up(fake, model):
    options = {
        "default_headers": {"X-A": "1", "X-B": "1"},
        "extra_body": {"a": 1},
        "extra_headers": {"X-C": "1"},
    }
    init_chat_model(model.name, **options).invoke("Hi", extra_headers={"x-b": "2"}, extra_body={"b": 2})
    [request] = fake.requests
    assert request.headers.items() >= {"x-a": "1", "x-b": "2", "x-c": "1"}.items()
    assert request.body.items() >= {"a": 1, "b": 2}.items() and "extra_headers" not in request.body


def test_betas_add_up(fake):
    import anthropic

    client = anthropic.Anthropic(default_headers={"anthropic-beta": "a"})
    model = init_chat_model("anthropic:claude-sonnet-5-6", client=client, betas=["b"])
    model.invoke("Hi", extra_headers={"Anthropic-Beta": "c"})
    betas = set(fake.requests[0].headers["anthropic-beta"].split(","))
    assert betas == {"a", "b", "c", "thinking-binding-controls-2026-08-01"}


def test_the_server_has_the_last_word_on_retrying(fake, model):
    fake.script(error(400, x_should_retry="true"), error(503, "Gone", x_should_retry="false"))
    with pytest.raises(ModelError, match="Gone"):
        model.invoke("Hi")
    assert len(fake.requests) == 2


@pytest.mark.parametrize(
    ("settings", "streamed"),
    [
        ({}, False),
        ({"max_tokens": 21_333}, False),
        ({"max_tokens": 21_334}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 30_000}}, True),
    ],
)
def test_a_reply_that_may_be_long_is_streamed(fake, settings, streamed):
    fake.script(*[Reply("Cut", ends_early=True)] * streamed, "Whole")
    assert init_chat_model("anthropic:m", **settings).invoke("Hi").text == "Whole"
    assert fake.requests[-1].body.get("stream", False) == streamed
