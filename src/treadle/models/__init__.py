"""Chat models: one interface over OpenAI, Anthropic, compatible servers and local weights."""

from treadle.models.base import ChatModel, init_chat_model
from treadle.models.events import StreamRestartEvent, TokenEvent, TokenSink, UsageEvent
from treadle.models.prices import price_of
from treadle.models.profiles import Profile, register_profile
from treadle.models.reported import ReportedCall
from treadle.models.request import ModelRequest, ToolSpec

__all__ = [
    "ChatModel",
    "ModelRequest",
    "Profile",
    "ReportedCall",
    "StreamRestartEvent",
    "TokenEvent",
    "TokenSink",
    "ToolSpec",
    "UsageEvent",
    "init_chat_model",
    "price_of",
    "register_profile",
]
