"""Ready-made agents, built on Treadle's public API. `treadle chat NAME` calls `create_NAME`."""

from treadle_agents.analyst import create_analyst
from treadle_agents.assistant import create_assistant
from treadle_agents.coder import create_coder
from treadle_agents.defaults import default_model
from treadle_agents.researcher import create_researcher
from treadle_agents.support import create_support

__all__ = [
    "NAMES",
    "create_analyst",
    "create_assistant",
    "create_coder",
    "create_researcher",
    "create_support",
    "default_model",
]

NAMES = ("assistant", "analyst", "coder", "researcher", "support")
"""The names that `treadle chat` takes for these agents."""
