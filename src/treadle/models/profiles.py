"""What each model and server takes and refuses, as data.

Three APIs are spoken by many servers, and each server has quirks. A `Profile` names those quirks, and the
encoders read only its fields. Its defaults are what the most servers accept. `RULES` says where the facts
differ, and `providers/refusals.py` learns the rest from a server's own refusals.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from treadle.errors import ConfigError, did_you_mean


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """The facts about one model on one server."""

    output_cap: str = "max_tokens"
    """The parameter that limits a reply's length."""
    default_max_tokens: int | None = None
    """The limit to send when none is given, where the API requires one."""
    stream_above: int | None = None
    """A reply that may be longer than this is asked for as a stream, so that its connection stays alive."""
    refused_settings: Collection[str] = ()
    """Parameters that are left out. If `stop` is one, the reply is cut at it here."""

    system_role: Literal["system", "developer", "user"] = "system"
    """The role of the system prompt. With `system`, an API's own field for it is used if there is one."""
    many_system_messages: bool = False
    """Whether system messages may stand anywhere. If not, they are joined into one at the start."""
    alternating_turns: bool = False
    """Whether the user and the model must take turns, with the user first and last."""
    message_names: bool = True
    """Whether a message may carry its author's name."""
    blank_text: bool = True
    """Whether a user's message or a tool's result may be blank. If not, a word stands in for it."""
    cuts_prompts_above: int | None = None
    """The smallest context of a server that cuts a long prompt without saying so."""
    prompt_cache: Literal["request", "blocks"] | None = None
    """Where `cache_control` goes: on the request, on its last blocks, or nowhere."""

    forced_tool_choice: bool = True
    """Whether a call can be forced. If not, the prompt asks for it."""
    root_unions: bool = False
    """Whether a tool's schema may have `anyOf`, `oneOf` or `allOf` at its root. If not, they are merged."""
    tools_with_reasoning: bool = True
    """If not, a request that has tools and sets no reasoning effort asks for the effort `none`."""
    call_id_length: int | None = None
    """The exact number of letters and digits in a call's id, where that is prescribed."""
    unsigned_call: Mapping[str, Any] | None = None
    """Fields that stand in for the signature on a call that another model made."""
    reasoning_field: str | None = None
    """A field that every reply with calls must carry when it is sent back, even if it is empty."""

    json_schema: bool = True
    """Whether a reply's schema can be enforced. If not, the prompt asks for it."""
    json_schema_with_tools: bool = False
    """Whether tools can still be called while a schema is enforced."""
    shows_schema: bool = False
    """Whether the model gets to read an enforced schema. If not, the prompt has it too."""
    string_formats: Collection[str] | None = None
    """The string formats that can be enforced, or None for all. Others move to the field's description."""
    lookaround: bool = False
    """Whether an enforced pattern may look ahead or behind. If not, it moves to the description."""
    max_union_fields: int | None = None
    """A schema with more fields of a union type than this is asked for in the prompt."""
    max_optional_fields: int | None = None
    """A schema with more optional fields than this is asked for in the prompt."""

    binds_thinking: bool = False
    """Whether thinking is valid only after an unchanged conversation. The server is told to drop the rest."""
    encrypts_reasoning: bool = True
    """Whether the Responses API can be asked for the model's reasoning in a form that can be sent back."""
    think_tags: bool = True
    """Whether a reply that opens with `<think>` holds reasoning up to `</think>`."""

    media_types: Collection[str] | None = None
    """The types of image and file that are taken, or None for all. Others are replaced by a note."""
    max_image_bytes: int | None = None
    """The most base64 text in one image. A larger image is replaced by a note."""

    seller: str | None = None
    """The id in genai-prices of whoever sets the price."""
    free: bool = False
    """Whether its calls cost nothing, as on your own machine."""


class Rule(NamedTuple):
    """Facts that hold where all three patterns match."""

    facts: Mapping[str, Any]
    provider: str = ".*"
    """Must match the whole of what stands before the colon in a model's name."""
    model: str = ""
    """Is searched for in the rest of that name."""
    server: str = ""
    """Is searched for in the base URL, and in the class name of the SDK's client."""


_COMMON_MEDIA = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_OPENAI_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_ENFORCES_WELL = {"json_schema_with_tools": True, "shows_schema": True}
_OPENAI_CHAT = {**_ENFORCES_WELL, "output_cap": "max_completion_tokens", "many_system_messages": True}
_CLAUDE_ON_A_CLOUD = {"prompt_cache": "blocks", "max_image_bytes": 5 * 2**20}
_BEDROCK = {**_CLAUDE_ON_A_CLOUD, "seller": "aws"}
_VERTEX = {**_CLAUDE_ON_A_CLOUD, "seller": "google"}
UNSIGNED_CALL = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_GEMINI = {"unsigned_call": UNSIGNED_CALL, "seller": "google"}

RULES = [
    # The three APIs.
    Rule({"string_formats": _OPENAI_FORMATS}, "openai|openai-chat"),
    Rule(
        {
            **_ENFORCES_WELL,
            "output_cap": "max_output_tokens",
            "many_system_messages": True,
            "refused_settings": ("stop",),
            "seller": "openai",
        },
        "openai",
    ),
    Rule(
        {
            **_ENFORCES_WELL,
            "default_max_tokens": 16_384,
            "stream_above": 21_333,
            "refused_settings": ("temperature",),
            "prompt_cache": "request",
            "max_union_fields": 16,
            "max_optional_fields": 24,
            "media_types": _COMMON_MEDIA,
            "seller": "anthropic",
        },
        "anthropic",
    ),
    # OpenAI's models, also on Azure and behind proxies.
    Rule(_OPENAI_CHAT, "openai-chat", model=r"^(ft:)?(gpt-\d|o\d|chatgpt-)"),
    Rule(_OPENAI_CHAT, "openai-chat", server=r"api\.openai\.com|\.openai\.azure\.com|AzureOpenAI"),
    Rule({"tools_with_reasoning": False}, "openai-chat", r"^gpt-(5\.[4-9]|[6-9])", r"api\.openai\.com"),
    Rule({"refused_settings": ("temperature", "top_p")}, "openai.*", r"^(o\d|gpt-5($|-(?!chat)))"),
    Rule({"encrypts_reasoning": False}, "openai", r"^(ft:)?(gpt-[34]|chatgpt-)"),
    Rule({"system_role": "developer"}, "openai", r"^gpt-(6\.[2-9]|[7-9])"),
    # Anthropic's models, and the clouds that sell them.
    Rule(
        {"binds_thinking": True, "forced_tool_choice": False, "refused_settings": ("top_p",)},
        "anthropic",
        "claude-sonnet-5-6",
    ),
    Rule({"stream_above": 8_192}, "anthropic", r"claude-(opus-4(-0|-1\b|[-@]2025)|4-opus)"),
    Rule(_BEDROCK, "anthropic", server="bedrock"),
    Rule(_BEDROCK, "anthropic", model=r"anthropic\.claude|^arn:aws"),
    Rule(_VERTEX, "anthropic", server=r"Vertex|aiplatform\."),
    Rule(_VERTEX, "anthropic", model="@"),
    # Compatible servers.
    Rule(_GEMINI, "openai-chat", model=r"^(models/|google/)?gemini"),
    Rule(_GEMINI, "openai-chat", server=r"generativelanguage\.googleapis\.com"),
    Rule({"json_schema": False, "reasoning_field": "reasoning_content"}, server=r"api\.deepseek\.com"),
    Rule({"json_schema": False}, server=r"api\.groq\.com"),
    Rule({"call_id_length": 9}, "openai-chat", model="(mi|magi|mini|code|dev)[sx]tral"),
    Rule(
        {
            "call_id_length": 9,
            "alternating_turns": True,
            "message_names": False,
            "refused_settings": ("stream_options",),
        },
        server=r"api\.mistral\.ai",
    ),
    Rule({"alternating_turns": True}, "openai-chat", model="gemma"),
    Rule({"many_system_messages": False}, model="qwen|gemma"),
    Rule({"json_schema_with_tools": False, "shows_schema": False}, model="qwen|gemma|llama"),
    Rule({"cuts_prompts_above": 4_000}, "ollama"),
    Rule({"cuts_prompts_above": 4_000, "json_schema_with_tools": False}, server=":11434"),
    Rule({"free": True}, "local|ollama", model="^(?!.*cloud$)"),
]
"""A later rule wins over an earlier one, except that refused settings add up."""

_FIELDS = {field.name: field for field in fields(Profile)}


def register_profile(*, provider: str = ".*", model: str = "", server: str = "", **facts: Any) -> None:
    """Add a rule that wins over those before it. The patterns are regular expressions, and ignore case."""
    for pattern in (provider, model, server):
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ConfigError(f"{pattern!r} is not a regular expression: {error}.") from None
    RULES.append(Rule(checked_facts(facts), provider, model, server))
    profile_for.cache_clear()


def checked_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(facts, Mapping):
        raise ConfigError("profile= takes a dict of a Profile's fields, as in {'json_schema': False}.")
    for name, value in facts.items():
        if name not in _FIELDS:
            raise ConfigError(f"A profile has no field {name!r}. {did_you_mean(name, _FIELDS)}")
        if not _is_of_type(value, kind := _FIELDS[name].type):
            raise ConfigError(f"A profile's {name} is {getattr(kind, '__name__', kind)}, not {value!r:.60}.")
    return dict(facts)


def _is_of_type(value: object, kind: Any) -> bool:
    origin = get_origin(kind)
    if origin is Literal:
        return value in get_args(kind)
    if origin in (Collection, Mapping):
        return isinstance(value, origin) and not isinstance(value, str)
    if origin is not None:
        return any(_is_of_type(value, member) for member in get_args(kind))
    return isinstance(value, kind)


def with_facts(profile: Profile, facts: Mapping[str, Any]) -> Profile:
    if not facts:
        return profile
    refused = dict.fromkeys([*profile.refused_settings, *facts.get("refused_settings", ())])
    known = {name: getattr(profile, name) for name in _FIELDS}
    return Profile(**{**known, **facts, "refused_settings": tuple(refused)})


@lru_cache(maxsize=512)
def profile_for(name: str, server: str = "") -> Profile:
    """The profile of the model called `provider:name`."""
    provider, _, model = name.partition(":")
    profile = Profile()
    for rule in RULES:
        searched = ((rule.model, model), (rule.server, server))
        if re.fullmatch(rule.provider, provider, re.I) and all(re.search(*each, re.I) for each in searched):
            profile = with_facts(profile, rule.facts)
    return profile
