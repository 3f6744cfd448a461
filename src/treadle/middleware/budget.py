"""Limits on what a turn, or a whole thread, may spend.

What was spent is a memo of the thread, and each call is counted and stored before it is made. So no pause,
crash or second visit to an agent gives a turn more to spend.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any, Literal

from treadle.errors import BudgetExceededError, ConfigError
from treadle.flows import Call, Flow
from treadle.graph import ABSENT, GraphCall, Memo
from treadle.messages import AIMessage, Usage
from treadle.middleware.base import Handler, Middleware
from treadle.middleware.hooks import Hooks
from treadle.middleware.requests import ModelCallRequest, ToolCallRequest, TurnRequest
from treadle.models import ModelRequest, price_of
from treadle.models.base import resolve_model
from treadle.models.tokens import token_counter

_MODEL_LIMITS = ("model_calls", "tokens", "usd")
_LIMITS = (*_MODEL_LIMITS, "tool_calls")
_CALLS_PER_TURN = 50
_lock = Lock()


@dataclass(frozen=True)
class Budget(Middleware):
    """What a graph may spend, with all its subagents. None lifts a limit."""

    model_calls: int | None = ABSENT
    """By default 50 for a turn, and no limit for a thread."""
    tokens: int | None = None
    usd: float | None = None
    tool_calls: int | None = field(default=None, kw_only=True)
    per: Literal["turn", "thread"] = field(default="turn", kw_only=True)
    prices: Mapping[str, tuple[float, float]] = field(default_factory=dict, kw_only=True, hash=False)
    """By model name, dollars for a million input and a million output tokens. They beat the price list."""

    def __post_init__(self) -> None:
        if self.per not in ("turn", "thread"):
            raise ConfigError(f"A Budget is per='turn' or per='thread', not per={self.per!r}.")
        if self.model_calls is ABSENT:
            object.__setattr__(self, "model_calls", _CALLS_PER_TURN if self.per == "turn" else None)
        for name, limit in self._limits(_LIMITS).items():
            if not (isinstance(limit, int | float) and limit >= 0):
                raise ConfigError(f"A Budget's {name} is a number of 0 or more, or None, not {limit!r}.")

    def wrap_turn(self, request: TurnRequest, handler: Handler) -> Flow[None]:
        request.owner.scratch.setdefault((Budget, self.per), []).append(self)
        yield from handler(request)

    def wrap_every_model_call(self, request: ModelCallRequest, handler: Handler) -> Flow[AIMessage]:
        """Refuse a call once a limit is reached. A reply that was paid for is never thrown away."""
        model = resolve_model(request.model).name
        if self.usd is not None and ":" in model:
            yield Call(self._price, model, Usage(1, 1))
        memo = yield from self._admit(request.owner, "model_calls", _MODEL_LIMITS)
        reply: AIMessage = yield from handler(request)
        if self.tokens is not None or self.usd is not None:
            usage = reply.usage or (yield from _estimate(request, reply))
            _add(memo, tokens=usage.total_tokens)
            if self.usd is not None:
                _add(memo, usd=(yield Call(self._price, reply.model or model, usage)))
        return reply

    def wrap_every_tool_call(self, request: ToolCallRequest, handler: Handler) -> Flow[Any]:
        def count(_: object = None) -> Flow[None]:
            yield from self._admit(request.owner, "tool_calls", ("tool_calls",))

        task = request.task
        if request.tool is not None and request.tool.only_steers:
            # A subagent, or code, is entered again after each of its pauses, and is still one call.
            yield from task.record(f"counted-{task.next_number('counted')}", count)
        else:
            yield from count()
        return (yield from handler(request))

    def hooks(self) -> Hooks:
        hooks = super().hooks()
        unused = "wrap_every_tool_call" if self.tool_calls is None else None
        return replace(hooks, methods={name: each for name, each in hooks.methods.items() if name != unused})

    def _limits(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: limit for name in names if (limit := vars(self)[name]) is not None}

    def _admit(self, owner: GraphCall, counted: str, limited: tuple[str, ...]) -> Flow[Memo]:
        memo = yield from self._account(owner)
        with _lock:
            spent = memo.value or {}
            if self.per == "turn" and _was_told_to_go_on(owner, spent):
                spent = {}
            limits = self._limits(limited)
            reached = next((name for name in limits if spent.get(name, 0) >= limits[name]), None)
            change = {"stopped": owner.run_id} if reached else {counted: spent.get(counted, 0) + 1}
            memo.save(spent | change)
        yield from owner.commit()
        if reached is None:
            return memo
        way_on = (
            "input None, or a new message, goes on with a new budget"
            if self.per == "turn"
            else "a higher limit lets it go on"
        )
        raise BudgetExceededError(
            f"The {self.per} reached its Budget({reached}={limits[reached]}), having used "
            f"{round(spent.get(reached, 0), 6)}. The thread is intact: {way_on}."
        )

    def _account(self, owner: GraphCall) -> Flow[Memo]:
        """A subgraph is known by its name or else its place, and each of its budgets by their order."""
        number = [id(each) for each in owner.scratch[Budget, self.per]].index(id(self))
        graph = (owner.graph.name or "/".join(owner.path)) if owner.caller else ""
        return owner.memo(f"budget {number} {graph}", self.per)

    def _price(self, model: str, usage: Usage) -> float:
        if model in self.prices:
            per_input, per_output = self.prices[model]
            return (usage.input_tokens * per_input + usage.output_tokens * per_output) / 1e6
        price = price_of(model, usage)
        if price is None:
            raise BudgetExceededError(
                f"The price of {model!r} is unknown, so Budget(usd={self.usd}) cannot be kept. Give "
                f"it as Budget(prices={{{model!r}: (input, output)}}), in dollars for a million tokens, "
                "or limit tokens instead."
            )
        return price


def _was_told_to_go_on(owner: GraphCall, spent: Mapping[str, Any]) -> bool:
    """Whether this budget stopped an earlier run, and its caller has continued that with input None."""
    if spent.get("stopped", owner.run_id) == owner.run_id:
        return False
    while owner.caller is not None:
        owner = owner.caller.graph_call
    return owner.input is None


def _add(memo: Memo, **amounts: float) -> None:
    with _lock:
        memo.save(memo.value | {name: memo.value.get(name, 0) + more for name, more in amounts.items()})


def _estimate(request: ModelRequest, reply: AIMessage) -> Flow[Usage]:
    """Some servers report no usage, which does not make their replies free."""
    counter = yield from token_counter()
    return Usage(counter.schemas(request) + sum(map(counter.message, request)), counter.message(reply))
