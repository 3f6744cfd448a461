"""A model that turns to others when it fails."""

from collections.abc import Iterable

from treadle.errors import BudgetExceededError, ModelError
from treadle.flows import Flow
from treadle.messages import AIMessage
from treadle.models.base import ChatModel, Interceptor
from treadle.models.events import TokenSink
from treadle.models.registry import resolve_model
from treadle.models.request import ModelRequest


class FallbackModel(ChatModel):
    def __init__(
        self, first: ChatModel, others: Iterable[ChatModel | str], handled: tuple[type[Exception], ...]
    ) -> None:
        self.name = first.name
        self._bound = first._bound.replace(settings={})
        self._models = (
            first,
            *map(resolve_model, [others] if isinstance(others, str | ChatModel) else others),
        )
        self._handled = handled

    def _intercepted(
        self, request: ModelRequest, tokens: TokenSink | None, chain: tuple[Interceptor, ...]
    ) -> Flow[AIMessage]:
        """Interceptors see each model that is tried, and not this wrapper."""
        failures = []
        for model in self._models:
            # Settings that are bound to one model may mean nothing to the next one's provider.
            own = request.replace(
                tools=request.tools or model._bound.tools,
                settings={**model._bound.settings, **request.settings},
            )
            try:
                return (yield from model._intercepted(own, tokens, chain))
            except BudgetExceededError:  # No failure of the model's.
                raise
            except self._handled as error:
                if tokens is not None and not tokens.can_restart:
                    raise
                failures.append(error)
        reasons = " ".join(f"({number}) {error}" for number, error in enumerate(failures, 1))
        raise ModelError(f"The model and its fallbacks all failed. {reasons}") from failures[0]
