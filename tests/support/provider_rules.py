"""What the three APIs refuse with a 400, for every model. `provider_quirks` has what only some refuse."""

import json
import re
from base64 import b64decode

from tests.support.provider_wire import signature

BINDS_THINKING = "claude-sonnet-5-6"
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_IMAGES = {"image/jpeg": b"\xff\xd8", "image/png": b"\x89PNG", "image/gif": b"GIF8", "image/webp": b"RIFF"}


class Refused(Exception):
    pass


def problem_with(api, body, more_checks=()):
    try:
        for check in more_checks:
            check()
        require(body.get("model"), "model is required")
        for tool in body.get("tools", ()):
            _check_tool(tool.get("function", tool))
        require(body.get("tools") or not body.get("tool_choice"), "tool_choice needs tools")
        {"openai": _responses, "openai-chat": _chat, "anthropic": _anthropic}[api](body)
    except Refused as refusal:
        return str(refusal)
    return None


def require(condition, problem):
    if not condition:
        raise Refused(problem)


def _check_name(name):
    require(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), f"illegal tool name {name!r}")


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def _check_tool(tool):
    _check_name(tool.get("name", "built_in"))
    if (schema := tool.get("parameters", tool.get("input_schema"))) is None:
        return
    require(schema.get("type") == "object", "a tool's schema must have the type 'object'")
    require(not schema.keys() & {"anyOf", "oneOf", "allOf"}, "no oneOf, allOf, or anyOf at the top level")
    for inner in objects_in(schema):
        require(inner.get("type") != "array" or "items" in inner, "array schema missing items")
        old = isinstance(inner.get("items"), list) or isinstance(inner.get("exclusiveMinimum"), bool)
        require(not old and not isinstance(inner.get("required"), bool), "it must match draft 2020-12")


def _check_call(id, name, seen):
    require(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", id), f"illegal call id {id!r}")
    require(id not in seen, f"call id {id!r} is not unique")
    _check_name(name)
    seen.add(id)


def _check_strict(schema):
    if isinstance(schema, dict) and schema.get("type") == "object":
        require(schema.get("additionalProperties") is False, "additionalProperties must be false")
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _check_strict(inner)


def _check_openai_format(output_format):
    if output_format and "schema" in output_format:
        schema = output_format["schema"]
        require(schema.get("type") == "object", "the schema's root must be an object")
        if output_format.get("strict"):
            _check_strict(schema)
            require(set(schema["required"]) == set(schema["properties"]), "every key must be required")
            for inner in objects_in(schema):
                kind, pattern = inner.get("format"), inner.get("pattern")
                require(
                    not isinstance(kind, str) or kind in _FORMATS, f"Invalid schema: {kind!r} is no format"
                )
                require(not re.search(r"\(\?<?[=!]", str(pattern)), "Invalid schema: regex lookaround")


def _chat(body):
    require(body.get("messages"), "messages must not be empty")
    _check_openai_format(body.get("response_format", {}).get("json_schema"))
    seen, waiting = set(), set()
    for message in body["messages"]:
        if message["role"] == "tool":
            require(message["tool_call_id"] in waiting, "a tool message must answer a preceding tool call")
            content = message["content"]
            require(
                isinstance(content, str) or all(p["type"] == "text" for p in content), "tool content is text"
            )
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, f"tool calls have no result: {sorted(waiting)}")
        require(message.get("content") is not None or message.get("tool_calls"), "content is required")
        require(message.get("tool_calls") != [], "tool_calls must not be empty")
        for call in message.get("tool_calls", ()):
            _check_call(call["id"], call["function"]["name"], seen)
            waiting.add(call["id"])
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                raise Refused("arguments must be JSON") from None
    require(not waiting, f"tool calls have no result: {sorted(waiting)}")


def _responses(body):
    items = body.get("input")
    require(items, "input must not be empty")
    require("max_tokens" not in body, "unknown parameter max_tokens")
    require("stop" not in body, "Unknown parameter: 'stop'.")
    _check_openai_format(body.get("text", {}).get("format"))
    if isinstance(items, str):
        return
    seen, waiting = set(), set()
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type", "message")
        require(kind not in ("thinking", "redacted_thinking"), f"unknown item type {kind}")
        if kind == "function_call":
            _check_call(item["call_id"], item["name"], seen)
            waiting.add(item["call_id"])
        elif kind == "function_call_output":
            require(item["call_id"] in waiting, f"no tool call found for output {item['call_id']}")
            waiting.remove(item["call_id"])
        elif kind == "reasoning":
            text = "".join(part["text"] for part in item["summary"])
            require(item.get("encrypted_content") == signature(text), "the encrypted content is not valid")
            require(following.get("id"), "reasoning was provided without its required following item")
    require(not waiting, f"no tool output found for {sorted(waiting)}")


def _check_field_counts(output_format):
    objects = [each for each in objects_in(output_format) if each.get("type") == "object"]
    unions = sum("anyOf" in field for each in objects for field in each["properties"].values())
    optional = sum(len(each["properties"].keys() - each.get("required", ())) for each in objects)
    require(unions <= 16, "Schemas contains too many parameters with union types")
    require(optional <= 24, "Schemas contains too many optional parameters")


def _check_media(turns):
    for block in objects_in(turns):
        if block.get("type") in ("image", "document") and (source := block["source"])["type"] == "base64":
            kind, start = source["media_type"], b64decode(source["data"][:16])
            require(kind in (_IMAGES if block["type"] == "image" else ["application/pdf"]), "bad media_type")
            others = tuple(magic for other, magic in _IMAGES.items() if other != kind)
            require(not start.startswith(others), f"Image does not match the provided media type {kind}")
            require(
                block["type"] != "image" or len(source["data"]) <= 5 * 2**20, "image exceeds 5 MB maximum"
            )


def _check_server_tools(turns):
    """A search needs its result, unless its turn is the last of the model's and can still go on."""
    blocks = list(objects_in(turns))
    made = {block["id"] for block in blocks if block.get("type") == "server_tool_use"}
    answered = {block["tool_use_id"] for block in blocks if block.get("type") == "web_search_tool_result"}
    only_results = all(isinstance(b, dict) and b["type"] == "tool_result" for b in turns[-1]["content"])
    going_on = {block.get("id") for block in objects_in(turns[-2:] if only_results else turns[-1])}
    require(answered <= made, "a web_search_tool_result has no server_tool_use")
    require(made - answered <= going_on, "a server_tool_use was found without its web_search_tool_result")


def _anthropic(body):
    turns = body.get("messages")
    require(turns, "at least one message is required")
    require(body.get("max_tokens"), "max_tokens is required")
    require("temperature" not in body, "unknown parameter temperature")
    require(turns[0]["role"] == "user", "the first message must be the user's")
    _check_strict(body.get("output_config", {}).get("format"))
    _check_field_counts(body.get("output_config", {}).get("format"))
    _check_media(turns)
    _check_server_tools(turns)
    seen, waiting = set(), set()
    for turn in turns:
        require(turn["role"] in ("user", "assistant"), f"unexpected role {turn['role']}")
        require(turn["content"], "content must not be empty")
        blocks = turn["content"]
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        answered = {block.get("tool_use_id") for block in blocks[: len(waiting)]}
        require(answered == waiting, f"tool_result blocks must come first after tool_use: {sorted(waiting)}")
        rest, waiting = blocks[len(waiting) :], set()
        for block in rest:
            require(block["type"] != "tool_result", "a tool_result has no tool_use in the previous message")
            require(block["type"] != "reasoning", "unknown block type")
            require(block["type"] != "text" or block["text"].strip(), "text blocks must not be blank")
            if block["type"] == "thinking" and BINDS_THINKING not in body["model"]:
                require(block["signature"] == signature(block["thinking"]), "invalid signature in thinking")
            elif block["type"] == "tool_use":
                _check_call(block["id"], block["name"], seen)
                require(isinstance(block["input"], dict), "input must be an object")
                waiting.add(block["id"])
        require(blocks[-1]["type"] != "thinking", "a turn cannot end with thinking")
    require(not waiting, f"tool_use has no tool_result: {sorted(waiting)}")
    paused = any(block["type"] == "server_tool_use" for block in blocks)
    require(turns[-1]["role"] == "user" or paused, "the conversation must end with a user message")
