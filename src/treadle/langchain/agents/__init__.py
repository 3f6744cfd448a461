"""What ported code imported from `langchain.agents` and `langchain.agents.structured_output`."""

from treadle.langchain.agents.assembly import create_agent
from treadle.langchain.middleware.base import AgentState
from treadle.langchain.structured_output import (
    AutoStrategy,
    MultipleStructuredOutputsError,
    ProviderStrategy,
    ResponseFormat,
    StructuredOutputError,
    StructuredOutputValidationError,
    ToolStrategy,
)

__all__ = [
    "AgentState",
    "AutoStrategy",
    "MultipleStructuredOutputsError",
    "ProviderStrategy",
    "ResponseFormat",
    "StructuredOutputError",
    "StructuredOutputValidationError",
    "ToolStrategy",
    "create_agent",
]
