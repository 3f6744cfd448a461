"""Evaluators for what `agent_task` records beside the answer."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from pydantic_evals.evaluators import EvaluationReason, Evaluator, EvaluatorContext

from treadle.errors import ConfigError
from treadle.evals.cases import TOOL_CALLS
from treadle.evals.running import TOOLS_RUN, UNPRICED, USD


@dataclass(repr=False)
class CalledTools(Evaluator[object, object, object]):
    """Passes if these calls ran, at any depth and in any order. With `only`, no others may.

    A call is a tool's name, or `{"name": ..., "args": {...}}` with the arguments that matter. With no
    `calls`, the agent's own calls are compared with the `tool_calls` of the case's metadata.
    """

    calls: list[str | dict[str, Any]] | None = None
    only: bool = False

    def evaluate(self, ctx: EvaluatorContext[object, object, object]) -> EvaluationReason:
        """Pass or fail one case by its tool calls."""
        wanted, made = self.calls, _recorded(ctx, TOOLS_RUN)
        if wanted is None:
            if not isinstance(ctx.metadata, dict) or TOOL_CALLS not in ctx.metadata:
                raise ConfigError(
                    f"Give CalledTools the calls to expect, or the case metadata with {TOOL_CALLS!r}."
                )
            wanted, made = ctx.metadata[TOOL_CALLS], ctx.attributes.get(TOOL_CALLS, [])
        expected = [{"name": each} if isinstance(each, str) else each for each in wanted]
        pairs: dict[int, int] = {}
        missing = [
            each for place, each in enumerate(expected) if not _pair(place, expected, made, pairs, set())
        ]
        extra = Counter(call["name"] for place, call in enumerate(made) if place not in pairs and self.only)
        faults = [f"did not call {each['name']}({each.get('args') or ''!s:.200})" for each in missing]
        faults += [f"made {count} more of {name}" for name, count in extra.items()]
        return EvaluationReason(not faults, f"It {', and '.join(faults)}." if faults else None)


@dataclass(repr=False)
class MaxCost(Evaluator[object, object, object]):
    """Passes if the case's model calls cost at most this many US dollars. An unknown price fails."""

    usd: float

    def evaluate(self, ctx: EvaluatorContext[object, object, object]) -> EvaluationReason:
        """Pass or fail one case by its cost."""
        if unpriced := _recorded(ctx, UNPRICED):
            return EvaluationReason(
                False,
                f"The cost of {', '.join(unpriced)} is unknown: it has no price, or reported no usage. "
                "Give prices={name: (input, output)}.",
            )
        spent = ctx.metrics.get(USD, 0)
        return EvaluationReason(spent <= self.usd, None if spent <= self.usd else f"It cost ${spent:.4g}.")


def _recorded(ctx: EvaluatorContext[object, object, object], name: str) -> Any:
    if name not in ctx.attributes:
        raise ConfigError("This evaluator needs a task from treadle.evals.agent_task.")
    return ctx.attributes[name]


def _pair(place: int, expected: list[Any], made: list[Any], pairs: dict[int, int], tried: set[int]) -> bool:
    """Give an expected call a made one of its own, moving a looser expectation to another if need be."""
    name, args = expected[place]["name"], expected[place].get("args", {})
    fitting = [
        n for n, call in enumerate(made) if call["name"] == name and args.items() <= call["args"].items()
    ]
    for candidate in sorted(fitting, key=pairs.__contains__):
        if candidate not in tried:
            tried.add(candidate)
            if candidate not in pairs or _pair(pairs[candidate], expected, made, pairs, tried):
                pairs[candidate] = place
                return True
    return False
