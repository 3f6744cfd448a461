"""Servers' quirks: known from the table, avoided for all, or learned from a refusal."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, FilePath, HttpUrl, create_model

from tests.support.fake_provider import Raw, Reply, error
from treadle import (
    AIMessage,
    ConfigError,
    HumanMessage,
    ModelError,
    SystemMessage,
    ToolCall,
    ToolMessage,
    Usage,
    create_agent,
    init_chat_model,
)
from treadle.models import Profile, profiles, register_profile
from treadle.models.profiles import profile_for
from treadle.models.providers.think_tags import ThinkTags


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Sum(BaseModel):
    value: int


HISTORY = [
    SystemMessage("Be brief."),
    SystemMessage("Summary: none."),
    AIMessage("Welcome."),
    HumanMessage("Add", name="ann"),
    AIMessage(tool_calls=[ToolCall("add", {"a": 1, "b": 2}, "toolu_from_another_model")]),
    ToolMessage("", "toolu_from_another_model"),
    SystemMessage("Hurry."),
    HumanMessage("And"),
    HumanMessage("again"),
]
AVOIDED = ["only_max_tokens", "one_system_message", "no_format_with_tools"]
LEARNED = [
    *("only_max_completion_tokens", "no_system_role", "alternating", "no_names", "short_call_ids"),
    *("signed_calls", "needs_reasoning", "no_forced_choice", "no_tools_with_reasoning", "no_stream_options"),
    *("no_stream", "no_blank_text"),
]


@pytest.mark.parametrize(
    "quirks", [*([each] for each in AVOIDED + LEARNED), AVOIDED[1:] + LEARNED], ids="+".join
)
def test_an_unknown_server_refuses_at_most_once_for_each_quirk(fake, quirks):
    fake.quirks = set(quirks)
    model = init_chat_model("openai-chat:unknown", max_tokens=50).bind_tools([add], tool_choice="add")
    for _ in range(2):
        assert "".join(chunk.text for chunk in model.stream(HISTORY)).endswith("again")
    assert len(fake.refusals) <= len(set(quirks) & set(LEARNED))
    assert bool(fake.refusals) == (quirks[-1] in LEARNED)
    sent = fake.requests[-1].body
    assert all(words in json.dumps(sent) for words in ("Be brief.", "Summary: none.", "Hurry.", "Welcome."))
    assert sent.get("max_tokens", sent.get("max_completion_tokens")) == 50


@pytest.mark.filterwarnings("ignore:.* takes no")
@pytest.mark.parametrize(
    "name",
    [
        *("openai-chat:mistral-large", "openai-chat:gemini-3-pro", "openai-chat:qwen3", "ollama:gemma3"),
        *("openai-chat:o3", "openai:gpt-5-mini", "anthropic:claude-sonnet-5-6"),
    ],
)
def test_a_known_model_is_never_refused(fake, name):
    model = init_chat_model(name, max_completion_tokens=50, temperature=0, top_p=0.5, stop=["END"])
    model.bind_tools([add], tool_choice="required").invoke(HISTORY)
    assert len(fake.requests) == 1


@pytest.mark.parametrize(
    ("name", "server", "field", "value"),
    [
        ("openai-chat:deepseek-chat", "https://api.deepseek.com", "json_schema", False),
        ("openai-chat:any", "https://api.groq.com/openai/v1", "json_schema", False),
        ("openai-chat:any", "https://api.mistral.ai/v1", "call_id_length", 9),
        ("openai-chat:mine", "https://x.openai.azure.com/openai/v1", "output_cap", "max_completion_tokens"),
        ("openai-chat:gpt-6-luna", "https://api.openai.com/v1", "tools_with_reasoning", False),
        ("openai-chat:gpt-oss-20b", "http://localhost:8000/v1", "output_cap", "max_tokens"),
        ("openai:phi4", "http://localhost:11434/v1", "json_schema_with_tools", False),
        ("anthropic:claude-x", "https://bedrock-runtime.eu-west-1.amazonaws.com", "prompt_cache", "blocks"),
    ],
)
def test_a_server_is_known_by_its_address(name, server, field, value):
    assert getattr(profile_for(name, server), field) == value


def test_a_user_extends_the_table(fake, monkeypatch, request):
    monkeypatch.setattr(profiles, "RULES", list(profiles.RULES))
    request.addfinalizer(profile_for.cache_clear)
    fake.quirks = {"no_json_schema", "short_call_ids"}
    model = init_chat_model("openai-chat:house-7b", profile={"call_id_length": 9})
    assert model.profile.json_schema
    register_profile(model="^house-", server="127.0.0.1", json_schema=False)
    assert model.with_structured_output(Sum).invoke(HISTORY) == Sum(value=1)
    assert not fake.refusals


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"json_shema": False}, "Did you mean 'json_schema'"),
        ({"json_schema": "no"}, "json_schema is bool"),
        ({"refused_settings": "top_p"}, "refused_settings is"),
        ({"prompt_cache": "block"}, "prompt_cache is"),
        ({"model": "("}, "not a regular expression"),
    ],
)
def test_a_mistaken_rule_is_refused(facts, words):
    with pytest.raises(ConfigError, match=words):
        register_profile(**facts)


def test_a_refused_sampling_setting_is_dropped_but_a_mistake_is_not(fake):
    with pytest.warns(UserWarning, match="takes no temperature"):
        assert init_chat_model("openai:gpt-6-luna", temperature=0).invoke("Hi").text == "You said: Hi"
    for words in ("Invalid 'temperature': below the minimum.", "Unknown parameter: 'temprature'."):
        fake.script(error(400, words))
        with pytest.raises(ModelError, match=words):
            init_chat_model("openai:m", temperature=-1, temprature=0).invoke("Hi")


def test_a_concession_that_did_not_help_is_forgotten(fake):
    model = init_chat_model("openai-chat:m")
    fake.script(error(400, "response_format is not supported"), error(401))
    with pytest.raises(ModelError):
        model.with_structured_output(Sum).invoke("Hi")
    assert model.profile.json_schema


@pytest.mark.parametrize("name", ["openai:m", "openai-chat:m"])
def test_a_reply_ends_at_a_stop_sequence_that_its_server_does_not_take(fake, ask, name):
    fake.quirks = {"no_stop"}
    fake.script("one two END three")
    assert ask(init_chat_model(name, stop=["three", " END"]), "Count").text == "one two"


def test_newer_models_get_their_system_prompt_inside_the_cache(fake):
    init_chat_model("openai:gpt-6.2-sol").invoke([("system", "Be brief."), "Hi"])
    [request] = fake.requests
    assert "instructions" not in request.body
    assert request.body["input"][0] == {"role": "developer", "content": "Be brief."}


@pytest.mark.parametrize(("quirk", "marks"), [("no_top_level_cache", 2), ("no_cache", 0)])
def test_cache_marks_go_where_a_proxy_takes_them(fake, quirk, marks):
    fake.quirks = {quirk}
    init_chat_model("anthropic:m").invoke([("system", "Be brief."), "Hi"])
    assert json.dumps(fake.requests[-1].body).count("cache_control") == marks


@pytest.mark.parametrize("quirk", ["format_stops_tools", "no_json_schema", "think_tags"])
def test_an_agent_looks_before_it_gives_a_typed_answer(fake, quirk):
    fake.quirks = {quirk}
    fake.script(Reply(calls=[("add", {"a": 1, "b": 2})]), lambda request: f'{{"value": {request.last_text}}}')
    agent = create_agent("openai-chat:unknown", [add], response_format=Sum)
    assert agent.invoke({"messages": "Add"})["structured_response"] == Sum(value=3)


def test_the_last_attempt_at_a_typed_answer_gives_up_tools_for_enforcement(fake):
    fake.script("Three", "It is three")
    agent = create_agent("openai-chat:unknown", [add], response_format=Sum)
    agent.invoke({"messages": "Add"})
    assert [request.body.keys() & {"tools", "response_format"} for request in fake.requests] == [
        {"tools"},
        {"tools"},
        {"response_format"},
    ]


@pytest.mark.parametrize(
    "words",
    ["This response_format type is unavailable now", "json_schema is invalid", "Failed to parse grammar"],
)
def test_a_refused_schema_is_asked_for_in_the_prompt(fake, model, words):
    fake.script(error(400, words))
    assert model.with_structured_output(Sum).invoke("Add") == Sum(value=1)
    assert "json_schema" not in json.dumps(fake.requests[-1].body)


@pytest.mark.parametrize(
    "text",
    [
        '<think>{"value": 1}?</think>{"value": 3}',
        'The template opened the tag.</think>\n```json\n{"value": 3}\n```',
        'Here it is:\n```JSON\n{"value": 3}\n```\nAnything else?',
        '```{"value": 3}```',
        '<thought>{1}</thought> Sure! {"value": 3}',
        '[THINK]{1}[/THINK]{"value": 3}',
        '{"value": 3, "note": "</think> and ``` are text here"}',
    ],
)
def test_json_is_found_among_thoughts_and_fences(fake, model, text):
    fake.script(text)
    assert model.with_structured_output(Sum).invoke("Add") == Sum(value=3)


def test_thoughts_in_tags_are_reasoning(fake, ask):
    fake.quirks = {"think_tags"}
    fake.script(Reply("Use <think> tags.", reasoning="Easy one."))
    reply = ask(init_chat_model("openai-chat:m"), "How?")
    assert (reply.reasoning.strip(), reply.text) == ("Easy one.", "Use <think> tags.")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" <think>a < b</think>\n\nYes ", ("a < b", "Yes ")),
        ("<think>cut off</thi", ("cut off</thi", "")),
        ("<thin air>", ("", "<thin air>")),
        (" <th", ("", " <th")),
    ],
)
def test_think_tags_may_be_split_anywhere(text, expected):
    for size in range(1, len(text) + 1):
        pieces = []
        tags = ThinkTags(lambda *piece, pieces=pieces: pieces.append(piece))
        for start in range(0, len(text), size):
            tags.feed(text[start : start + size])
        tags.close()
        assert (
            tuple("".join(p for p, kind in pieces if kind is wanted) for wanted in (True, False)) == expected
        )


def test_thinking_that_shows_only_in_the_total_is_counted(fake, ask):
    fake.script(Reply("Hi", unlisted_tokens=400))
    assert ask(init_chat_model("openai-chat:m"), "Hi").usage == Usage(10, 405, reasoning_tokens=400)


def test_a_call_that_the_server_threw_away_is_explained_to_the_model(fake):
    fake.script(
        error(400, "missing properties: 'b'", "tool_use_failed"), Reply(calls=[("add", {"a": 1, "b": 2})])
    )
    reply = init_chat_model("openai-chat:m").bind_tools([add]).invoke("Add")
    assert reply.tool_calls[0].args == {"a": 1, "b": 2}
    assert "missing properties: 'b'" in fake.requests[1].last_text


def test_a_prompt_that_was_cut_in_silence_is_noticed(fake, caplog):
    fake.quirks = {"cuts_prompts"}
    model = init_chat_model("ollama:m")
    model.invoke("word " * 3000)
    assert not caplog.records
    with pytest.raises(ModelError, match=r"only 4000 tokens.*OLLAMA_CONTEXT_LENGTH"):
        model.invoke("word " * 9000)
    model.invoke(["word " * 9000, ("ai", "Long."), "Next"])
    assert "dropped the start" in caplog.text


class Link(BaseModel):
    url: HttpUrl
    format: Annotated[str, Field(json_schema_extra={"pattern": "^(?!x)"})]
    file: FilePath | None = None


def test_what_cannot_be_enforced_is_described_and_checked_here(fake, model):
    fake.script('{"url": "nowhere", "format": "a"}', '{"url": "https://example.com/", "format": "a"}')
    assert model.with_structured_output(Link).invoke("Link").url.host == "example.com"
    assert not fake.refusals and "uri" in json.dumps(fake.requests[0].body)


@pytest.mark.parametrize(
    ("field", "count", "enforced"),
    [
        ((int | None, ...), 16, True),
        ((int | None, ...), 17, False),
        ((int, 0), 24, True),
        ((int, 0), 25, False),
    ],
)
def test_a_schema_past_its_servers_limits_goes_in_the_prompt(fake, field, count, enforced):
    shape = create_model("Wide", **{f"f{number}": field for number in range(count)})
    assert isinstance(init_chat_model("anthropic:m").with_structured_output(shape).invoke("Go"), shape)
    assert ["output_config" in request.body for request in fake.requests] == [enforced]


BY_ID = {"properties": {"id": {"type": "integer"}, "of": {"const": "id"}}, "required": ["id", "of"]}
BY_NAME = {"properties": {"name": {"type": "string"}, "of": {"const": "name"}}, "required": ["name", "of"]}
DRAFT_4 = {
    "id": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "required": True},
    "name": {"type": "array", "items": [{"type": "string"}]},
    "of": {"type": "array"},
}


@pytest.mark.parametrize(
    ("schema", "required"),
    [
        ({"anyOf": [BY_ID, BY_NAME]}, {"of"}),
        ({"oneOf": [{"$ref": "#/$defs/a"}, BY_NAME], "$defs": {"a": BY_ID}}, {"of"}),
        ({"allOf": [BY_ID, {"anyOf": [BY_NAME, {"$ref": "#"}]}]}, {"id", "of"}),
        (
            {"$ref": "#/definitions/a", "definitions": {"a": {"allOf": [BY_ID, BY_NAME]}}},
            {"id", "name", "of"},
        ),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "properties": DRAFT_4}, set()),
    ],
)
def test_any_tool_schema_is_sent_as_one_object(fake, model, schema, required):
    before = json.dumps(schema)
    model.bind_tools([{"name": "find", "parameters": schema}]).invoke("Find")
    [tool] = fake.requests[0].body["tools"]
    sent = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    assert (set(sent["properties"]), set(sent.get("required", ()))) == ({"id", "name", "of"}, required)
    assert json.dumps(schema) == before


def test_a_template_error_that_comes_as_a_500_is_learned_from(fake):
    fake.script(Raw({"error": {"code": 500, "message": "Conversation roles must alternate"}}, 500))
    assert init_chat_model("openai-chat:m", max_retries=0).invoke(["a", "b"]).text == "You said: a\n\nb"


def test_the_docs_list_every_field():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "models.md").read_text()
    assert [field.name for field in fields(Profile) if f"- `{field.name}: " not in page] == []
