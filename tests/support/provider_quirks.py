"""What only some models and servers refuse or do, in words like their own.

A quirk applies where the model's name or the path implies it, and wherever it is in `provider.quirks`.
"""

import json
import re
from base64 import b64decode
from functools import partial

from tests.support.provider_rules import BINDS_THINKING, objects_in, require
from tests.support.provider_wire import signature

_IMPLIED = {
    BINDS_THINKING: {"binds_thinking", "no_top_p", "no_forced_choice"},
    r"^/model/": {"no_top_level_cache"},
    r" (o\d|gpt-[5-9])": {"no_temperature", "only_max_completion_tokens"},
    r"gemini": {"signed_calls"},
    r"mistral": {"only_max_tokens", "short_call_ids"},
    r"qwen|gemma": {"one_system_message"},
}
_BEHAVIOURS = {"format_stops_tools", "think_tags", "cuts_prompts"}


def of(request):
    place = f"{request.path} {request.body.get('model')}"
    return {quirk for pattern, quirks in _IMPLIED.items() if re.search(pattern, place) for quirk in quirks}


def checks(request, quirks):
    return [partial(_CHECKS[quirk], request) for quirk in sorted(quirks - _BEHAVIOURS)]


def changes(request, quirks, reply):
    """The fields of a reply that these quirks alter."""
    body, changed = request.body, {}
    if "binds_thinking" in quirks and request.api == "anthropic":
        changed["bound_to"] = _conversation(body, body["messages"])
    if "format_stops_tools" in quirks and body.get("response_format") and reply.calls:
        changed.update(calls=[], text='{"value": 0}')
    if "think_tags" in quirks:
        changed.update(text=f"<think>\n{reply.reasoning or 'Well.'}\n</think>\n\n{reply.text}", reasoning="")
    if "cuts_prompts" in quirks:
        changed["usage"] = (min(len(json.dumps(body["messages"])) // 4, 4000), 5, 0)
    return changed


def _conversation(body, turns):
    blocks = [
        [block.get(key) for key in ("text", "id", "tool_use_id")]
        for content in (body.get("system") or [], *(turn["content"] for turn in turns))
        for block in ([{"text": content}] if isinstance(content, str) else content)
        if block.get("type") != "thinking"
    ]
    return json.dumps([body.get("tools"), blocks])


def _binds_thinking(request):
    if request.api != "anthropic":
        return
    body = request.body
    binding = body.get("thinking", {}).get("block_binding")
    betas = f"{request.headers.get('anthropic-beta')} {body.get('anthropic_beta')}"
    require(not binding or "thinking-binding-controls-2026-08-01" in betas, "block_binding: not permitted")
    if binding == {"prefix_mismatch_behavior": "drop_block"}:
        return
    for place, turn in enumerate(body["messages"]):
        for block in objects_in(turn):
            if block.get("type") == "thinking":
                expected = signature(block["thinking"], _conversation(body, body["messages"][:place]))
                require(
                    block["signature"] == expected, "This thinking block is bound to another conversation"
                )


def _without(name, words):
    return lambda request: require(name not in request.body, words)


def _roles(request):
    return [message["role"] for message in request.body["messages"]]


def _calls(request):
    return [message for message in request.body.get("messages", ()) if message.get("tool_calls")]


def _alternating(request):
    roles = " ".join(_roles(request))
    exchange = "user( assistant( tool)+)*"
    require(
        re.fullmatch(f"(system )?({exchange} assistant )*{exchange}", roles),
        "Conversation roles must alternate user/assistant/user/assistant/...",
    )


def _no_forced_choice(request):
    choice = request.body.get("tool_choice") or "auto"
    kind = choice if isinstance(choice, str) else choice["type"]
    require(kind in ("auto", "none"), f"tool_choice: type {kind!r} is not supported for this model.")


def _media(request):
    return re.findall(r'(?:"data": "|;base64,)([\w+/=]+)', json.dumps(request.body))


def _no_tools_with_reasoning(request):
    allowed = not request.body.get("tools") or request.body.get("reasoning_effort") == "none"
    require(allowed, "Function tools with reasoning_effort are not supported. Please use /v1/responses.")


_CHECKS = {
    "binds_thinking": _binds_thinking,
    "no_forced_choice": _no_forced_choice,
    "alternating": _alternating,
    "no_tools_with_reasoning": _no_tools_with_reasoning,
    "no_top_p": _without("top_p", "`top_p` is deprecated for this model."),
    "no_temperature": _without("temperature", "Unsupported parameter: 'temperature' is not supported."),
    "no_stop": _without("stop", "Unsupported parameter: 'stop' is not supported with this model."),
    "no_stream_options": _without("stream_options", "Unrecognized request argument: stream_options"),
    "no_stream": _without("stream", "Your organization must be verified to stream this model."),
    "no_blank_text": lambda request: require(
        all(message["content"] != "" for message in request.body["messages"]), "content must not be empty"
    ),
    "no_top_level_cache": _without("cache_control", "cache_control: Extra inputs are not permitted"),
    "no_json_schema": _without("response_format", "This response_format type is unavailable now"),
    "only_max_tokens": _without(
        "max_completion_tokens", "max_completion_tokens: Extra inputs are not permitted"
    ),
    "only_max_completion_tokens": lambda request: require(
        request.api != "openai-chat" or "max_tokens" not in request.body,
        "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
    ),
    "no_format_with_tools": lambda request: require(
        not (request.body.get("tools") and request.body.get("response_format")),
        "json mode cannot be combined with tool/function calling",
    ),
    "no_cache": lambda request: require(
        "cache_control" not in json.dumps(request.body), "Unknown field cache_control"
    ),
    "one_system_message": lambda request: require(
        "system" not in _roles(request)[1:], "System message must be at the beginning."
    ),
    "no_system_role": lambda request: require("system" not in _roles(request), "System role not supported"),
    "no_names": lambda request: require(
        not any("name" in message for message in request.body["messages"]),
        "messages.0.name: Extra inputs are not permitted",
    ),
    "short_call_ids": lambda request: require(
        all(re.fullmatch("[A-Za-z0-9]{9}", c["id"]) for each in _calls(request) for c in each["tool_calls"]),
        "Tool call id must be a-z, A-Z, 0-9, with a length of 9.",
    ),
    "signed_calls": lambda request: require(
        all("thought_signature" in json.dumps(each["tool_calls"][0]) for each in _calls(request)),
        "Function call is missing a thought_signature in functionCall parts.",
    ),
    "needs_reasoning": lambda request: require(
        all("reasoning_content" in each for each in _calls(request)),
        "Missing `reasoning_content` field in the assistant message.",
    ),
    "no_reasoning": lambda request: require(
        "reasoning_content" not in json.dumps(request.body), "property 'reasoning_content' is unsupported"
    ),
    "no_media": lambda request: require(not _media(request), "Bad request."),
    "reads_media": lambda request: require(
        not any(b64decode(data).endswith(b"broken") for data in _media(request)), "Could not process image"
    ),
}
