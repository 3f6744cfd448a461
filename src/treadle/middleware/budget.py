"""Limits on what one run of an agent may spend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from threading import Lock
from typing import TypeVar

from treadle.engine.run.context import Task
from treadle.errors import BudgetExceededError, ConfigError
from treadle.flows import Call, Flow
from treadle.messages import AIMessage, Usage
from treadle.models import ChatModel, ModelRequest, price_of
from treadle.models.base import interceptors
from treadle.models.tokens import token_counter

T = TypeVar("T")


@dataclass(frozen=True)
class Budget:
    """What one run may spend, with all its subagents. None lifts a limit."""

    model_calls: int | None = 50
    tokens: int | None = None
    usd: float | None = None
    prices: Mapping[str, tuple[float, float]] = field(default_factory=dict, kw_only=True, hash=False)
    """By model name, dollars for a million input and a million output tokens. They beat the price list."""

    def __post_init__(self) -> None:
        for name in ("model_calls", "tokens", "usd"):
            limit = getattr(self, name)
            if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
                raise ConfigError(f"A Budget's {name} is a number of 0 or more, or None, not {limit!r}.")


def metered(budget: Budget | None, task: Task, work: Flow[T]) -> Flow[T]:
    """Charge every model call beneath some work to this run of the task's graph."""
    return work if budget is None else _metered(task.frame.locals.setdefault(Budget, _Meter(budget)), work)


def _metered(meter: "_Meter", work: Flow[T]) -> Flow[T]:
    token = interceptors.set((meter, *interceptors.get()))
    try:
        return (yield from work)
    finally:
        interceptors.reset(token)


class _Meter:
    """Refuses a call once a limit is reached. A reply that was paid for is never thrown away for its size."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._spent: dict[str, float] = {"model_calls": 0, "tokens": 0, "usd": 0}
        self._lock = Lock()

    def __call__(
        self, model: ChatModel, request: ModelRequest, proceed: Callable[..., Flow[AIMessage]]
    ) -> Flow[AIMessage]:
        budget = self._budget
        if budget.usd is not None and ":" in model.name:
            yield Call(self._price, model.name, Usage(1, 1))
        self._admit()
        reply = yield from proceed(request)
        if budget.tokens is not None or budget.usd is not None:
            usage = reply.usage or (yield from _estimate(request, reply))
            cost = 0 if budget.usd is None else (yield Call(self._price, reply.model or model.name, usage))
            with self._lock:
                self._spent["tokens"] += usage.total_tokens
                self._spent["usd"] += cost
        return reply

    def _admit(self) -> None:
        with self._lock:
            for name, spent in self._spent.items():
                limit = getattr(self._budget, name)
                if limit is not None and spent >= limit:
                    raise BudgetExceededError(
                        f"The run reached its Budget({name}={limit}), having used {round(spent, 6)}. The "
                        "thread is intact: input None, or a new message, goes on with a new budget."
                    )
            self._spent["model_calls"] += 1

    def _price(self, model: str, usage: Usage) -> float:
        if model in self._budget.prices:
            per_input, per_output = self._budget.prices[model]
            return (usage.input_tokens * per_input + usage.output_tokens * per_output) / 1e6
        price = price_of(model, usage)
        if price is None:
            raise BudgetExceededError(
                f"The price of {model!r} is unknown, so Budget(usd={self._budget.usd}) cannot be kept. Give "
                f"it as Budget(prices={{{model!r}: (input, output)}}), in dollars for a million tokens, "
                "or limit tokens instead."
            )
        return price


def _estimate(request: ModelRequest, reply: AIMessage) -> Flow[Usage]:
    """Some servers report no usage, which does not make their replies free."""
    counter = yield from token_counter()
    return Usage(counter.schemas(request) + sum(map(counter.message, request)), counter.message(reply))
