"""A request reshaped to what a profile says its server takes, before any API's spelling is chosen."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from operator import attrgetter

from treadle.messages import (
    AIMessage,
    AnyMessage,
    FilePart,
    HumanMessage,
    ImagePart,
    SystemMessage,
    TextPart,
    ToolMessage,
)
from treadle.messages.parts import Part, ToolCall
from treadle.models.content import parts_of
from treadle.models.profiles import Profile
from treadle.models.providers.schemas import is_within_limits
from treadle.models.request import ModelRequest

Media = ImagePart | FilePart

NO_TEXT = "(empty)"
BEGIN, CONTINUE, NOTED = "Begin.", "Continue.", "Noted."
"""Turns that are put in where a server insists that the user and the model alternate."""


def fitted(request: ModelRequest, profile: Profile) -> ModelRequest:
    request = _with_format_fitted(request, profile)
    if request.tools and request.tool_choice not in (None, "auto", "none") and not profile.forced_tool_choice:
        which = "one of the tools" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
        request = with_instruction(request, f"You must call {which} in your next reply.")
        request = request.replace(tool_choice="auto")
    messages: Sequence[AnyMessage] = request.messages
    limits_media = profile.media_types is not None or profile.max_image_bytes is not None
    if limits_media and not are_texts(messages):
        messages = [_with_fitting_media(message, profile) for message in messages]
    if not profile.blank_text:
        messages = [_with_text(message) for message in messages]
    if not profile.many_system_messages or profile.system_role == "user":
        messages = _with_one_system_message(messages, as_user=profile.system_role == "user")
    if profile.call_id_length is not None:
        messages = [_with_ids_of_length(message, profile.call_id_length) for message in messages]
    return request if messages is request.messages else request.replace(messages=tuple(messages))


def are_texts(messages: Sequence[AnyMessage]) -> bool:
    """Whether none has parts. Each request asks this of its whole history, so it runs at C speed."""
    return {*map(type, map(attrgetter("content"), messages))} <= {str}


def with_instruction(request: ModelRequest, text: str) -> ModelRequest:
    first, *rest = request.messages
    if isinstance(first, SystemMessage):
        return request.replace(messages=(SystemMessage(f"{first.text}\n\n{text}"), *rest))
    return request.replace(messages=(SystemMessage(text), first, *rest))


def with_schema_in_prompt(request: ModelRequest, *, enforced: bool = False) -> ModelRequest:
    """Ask for the response format in words."""
    if request.response_format is None:
        return request
    schema = json.dumps(dict(request.response_format.schema))
    ask = f"Give your final answer as one JSON object that fits this JSON schema, and nothing else:\n{schema}"
    request = with_instruction(request, ask)
    return request if enforced else request.replace(response_format=None)


def _with_format_fitted(request: ModelRequest, profile: Profile) -> ModelRequest:
    if (output := request.response_format) is None:
        return request
    if request.tool_choice == "none" and not profile.json_schema_with_tools:
        request = request.replace(tools=())
    enforced = (
        profile.json_schema
        and (profile.json_schema_with_tools or not request.tools)
        and is_within_limits(output.schema, profile)
    )
    return request if enforced and profile.shows_schema else with_schema_in_prompt(request, enforced=enforced)


def _with_one_system_message(messages: Sequence[AnyMessage], as_user: bool) -> Sequence[AnyMessage]:
    system = [message for message in messages if message.type == "system"]
    if not system or (len(system) == 1 and system[0] is messages[0] and not as_user):
        return messages
    text = "\n\n".join(message.text for message in system if message.text.strip())
    return [(HumanMessage if as_user else SystemMessage)(text), *(m for m in messages if m.type != "system")]


def _with_text(message: AnyMessage) -> AnyMessage:
    if message.type not in ("human", "tool") or message.text.strip():
        return message
    media = [part for part in parts_of(message) if not isinstance(part, TextPart)]
    return message.replace(content=media or NO_TEXT)


def _with_ids_of_length(message: AnyMessage, length: int) -> AnyMessage:
    def fitting(id: str) -> str:
        return id if len(id) == length and id.isalnum() else sha256(id.encode()).hexdigest()[:length]

    if isinstance(message, ToolMessage):
        return message.replace(tool_call_id=fitting(message.tool_call_id))
    if isinstance(message, AIMessage) and message.tool_calls:
        calls = [ToolCall(call.name, call.arguments, fitting(call.id)) for call in message.tool_calls]
        return message.replace(tool_calls=calls)
    return message


def _with_fitting_media(message: AnyMessage, profile: Profile) -> AnyMessage:
    def fitting(part: Part) -> Part:
        if isinstance(part, TextPart) or (inline := part.inline) is None:
            return part
        if profile.media_types is not None and inline[0] not in profile.media_types:
            return note_for(part, f"this model cannot read {inline[0]}")
        if isinstance(part, ImagePart) and len(inline[1]) > (profile.max_image_bytes or len(inline[1])):
            return note_for(part, "it is too large for this model")
        return part

    if isinstance(message.content, str):
        return message
    return message.replace(content=[fitting(part) for part in parts_of(message)])


def note_for(part: Media, reason: str) -> TextPart:
    """What the model reads in place of an image or file, so that it can tell the user."""
    what = "An image" if isinstance(part, ImagePart) else f"The file {part.filename or '(unnamed)'}"
    _log_once(hash(part.url), f"{what} was left out of a request, because {reason}.")
    return TextPart(f"[{what} is left out here, because {reason}.]")


@lru_cache(maxsize=1024)
def _log_once(subject: int, text: str) -> None:
    logging.getLogger("treadle").warning(text)


def least_tokens(messages: Sequence[AnyMessage]) -> int:
    """A count that no tokenizer undercuts: one token to a word, or to eight characters that are not space."""
    words = [word for message in messages for word in message.text.split()]
    return max(len(words), sum(map(len, words)) // 8)


def present_turn(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """The system prompt, the user's last message and what has followed it."""
    start = max((place for place, message in enumerate(messages) if message.type == "human"), default=0)
    return [message for place, message in enumerate(messages) if place >= start or message.type == "system"]
