"""OpenAI's chat API, through the real openai client."""

import openai
import pytest


@pytest.fixture(scope="module")
def client(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="unused") as made:
        yield made


def ask(client, model, text, **options):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, temperature=0, **options)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_graphs_that_chat_are_the_models(client):
    assert [model.id for model in client.models.list()] == ["chat", "nested", "plain"]
    assert client.models.retrieve("chat").owned_by == "treadle"


def test_a_whole_reply_is_the_last_message_with_all_usage(client):
    reply = ask(client, "chat", "weather")
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("The tool said rain in Oslo", "stop")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("chat", 300, 330)


def test_a_stream_has_what_the_agent_says_but_not_what_its_tools_do(client):
    chunks = list(ask(client, "nested", "weather", stream=True, stream_options={"include_usage": True}))
    assert text_of(chunks) == "One moment.\n\nThe tool said rain in Oslo"
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens) == ("stop", 330)
    assert text_of(ask(client, "plain", "hi", stream=True)) == "No model wrote this."


def test_a_pause_names_a_thread_that_can_be_answered(api, client):
    text = ask(client, "chat", "refund").choices[0].message.content
    thread = text.partition("thread ")[2].partition(".")[0]
    output = api.client.runs.wait(thread, "chat", command={"resume": True})
    assert output["messages"][-1]["content"] == "The tool said refunded Oslo"


def test_errors_are_openais_and_a_failed_run_is_not_repeated(client):
    with pytest.raises(openai.NotFoundError, match="Did you mean 'chat'"):
        ask(client, "chta", "hi")
    with pytest.raises(openai.UnprocessableEntityError, match="cannot chat"):
        ask(client, "job", "hi")
    with pytest.raises(openai.UnprocessableEntityError, match="own tools"):
        ask(client, "chat", "hi", tools=[{"type": "function", "function": {"name": "mine"}}])
    with pytest.raises(openai.InternalServerError, match="the model is down") as failure:
        ask(client, "chat", "fail")
    assert failure.value.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.APIError, match="the model is down"):
        list(ask(client, "chat", "fail", stream=True))
