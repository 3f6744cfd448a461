"""Messages, and the reducer that keeps them in a graph's state."""

from treadle.messages.convert import to_message, to_messages
from treadle.messages.parts import FilePart, ImagePart, TextPart, ToolCall, Usage
from treadle.messages.reducer import REMOVE_ALL_MESSAGES, MessagesState, add_messages
from treadle.messages.types import (
    AIMessage,
    AIMessageChunk,
    AnyMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    message_to_dict,
)

__all__ = [
    "REMOVE_ALL_MESSAGES",
    "AIMessage",
    "AIMessageChunk",
    "AnyMessage",
    "BaseMessage",
    "FilePart",
    "HumanMessage",
    "ImagePart",
    "MessagesState",
    "RemoveMessage",
    "SystemMessage",
    "TextPart",
    "ToolCall",
    "ToolMessage",
    "Usage",
    "add_messages",
    "message_to_dict",
    "to_message",
    "to_messages",
]
