"""Code that runs before, after and around a turn, a model call or a tool call."""

from treadle.middleware.base import Middleware, wrap_model_call, wrap_tool_call
from treadle.middleware.budget import Budget
from treadle.middleware.requests import ModelCallRequest, ToolCallRequest, TurnRequest
from treadle.middleware.summary import Summary

__all__ = [
    "Budget",
    "Middleware",
    "ModelCallRequest",
    "Summary",
    "ToolCallRequest",
    "TurnRequest",
    "wrap_model_call",
    "wrap_tool_call",
]
