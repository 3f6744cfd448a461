"""Prices follow the tier, the cache's lifetime, searches and the seller. The rates are the listed ones."""

import pytest

from tests.support.fake_provider import Raw, Reply, events
from treadle import Usage, init_chat_model, price_of

TOKENS = 100_000


def price_of_call(model):
    reply = model.invoke("Hi")
    return price_of(reply.model, reply.usage)


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
@pytest.mark.parametrize(("tier", "dollars"), [("auto", 0.2), ("priority", 0.4), ("fast", 0.4)])
def test_openais_tiers(fake, api, tier, dollars):
    fake.script(Reply("Hi", usage=(TOKENS, 0, 0)))
    assert price_of_call(init_chat_model(f"{api}:gpt-6.2-sol", service_tier=tier)) == pytest.approx(dollars)


@pytest.mark.parametrize(("asked", "served"), [("priority", "default"), (None, "priority")])
def test_the_tier_that_served_counts_and_not_the_one_asked_for(fake, asked, served):
    chunk = {"choices": [{"delta": {}, "finish_reason": "stop"}], "service_tier": served}
    fake.script(events(chunk, {"choices": [], "usage": {"prompt_tokens": 1}}))
    *_, last = init_chat_model("openai-chat:m", service_tier=asked).stream("Hi")
    assert last.usage.tier == (None if served == "default" else served)


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        ({"input_tokens": TOKENS}, 0.4),
        ({"input_tokens": TOKENS, "speed": "fast"}, 0.8),
        ({"cache_creation_input_tokens": TOKENS}, 0.5),
        (
            {"cache_creation_input_tokens": TOKENS, "cache_creation": {"ephemeral_1h_input_tokens": TOKENS}},
            0.8,
        ),
        ({"input_tokens": TOKENS, "server_tool_use": {"web_search_requests": 3}}, 0.43),
    ],
)
def test_anthropics_prices(fake, usage, dollars):
    fake.script(Raw({"content": [], "usage": usage}))
    assert price_of_call(init_chat_model("anthropic:claude-opus-5-6")) == pytest.approx(dollars)


def test_a_dearer_tier_that_is_not_listed_has_no_price():
    assert price_of("anthropic:claude-haiku-4-5", Usage(TOKENS, tier="fast")) is None
    assert price_of("openai:gpt-4o", Usage(TOKENS, tier="mixed")) is None
    assert price_of("openai:gpt-5", Usage(TOKENS, tier="flex")) < price_of("openai:gpt-5", Usage(TOKENS))


@pytest.mark.parametrize(
    ("name", "dollars"),
    [
        ("anthropic:us.anthropic.claude-sonnet-4-6", 0.33),
        ("anthropic:claude-haiku-4-5@20251001", 0.1),
        ("openai-chat:models/gemini-2.5-flash", 0.03),
        ("ollama:qwen3", 0),
        ("ollama:unlisted-cloud", None),
    ],
)
def test_a_name_shows_its_seller(name, dollars):
    assert price_of(name, Usage(TOKENS)) == pytest.approx(dollars)
