"""A bridge to pydantic-evals: run an agent over cases, and score its answers, tool calls and cost."""

from treadle.errors import import_extra

import_extra("pydantic_evals", "evals")

from treadle.evals.cases import cases_from_threads  # noqa: E402
from treadle.evals.evaluators import CalledTools, MaxCost  # noqa: E402
from treadle.evals.running import agent_task, evaluate  # noqa: E402

__all__ = ["CalledTools", "MaxCost", "agent_task", "cases_from_threads", "evaluate"]
