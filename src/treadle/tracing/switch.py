"""Turning OpenTelemetry spans on and off. While they are off, no part of a run knows of them."""

import os
from typing import Any, Self

from treadle.errors import import_extra
from treadle.graph import Observer, add_observer, remove_observer

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_enabled: list[Observer] = []


class Tracing:
    """Tracing that is on, until `disable()` or the end of a `with` block."""

    def __init__(self, spans: Observer) -> None:
        self._spans = spans

    def disable(self) -> None:
        remove_observer(self._spans)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.disable()


def enable_tracing(tracer_provider: Any = None, *, capture_content: bool | None = None) -> Tracing:
    """Give every run in this process spans for its graphs, nodes, model calls and tools.

    They go to the global tracer provider unless one is given. Messages, arguments, results and the text
    of errors are left out unless `capture_content`, or OpenTelemetry's own variable for it, asks for them.
    A second call takes the place of the first.
    """
    trace = import_extra("opentelemetry.trace", "otel")
    from treadle.tracing.spans import Spans

    if capture_content is None:
        capture_content = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")
    spans = Spans(trace.get_tracer("treadle", tracer_provider=tracer_provider), capture_content)
    while _enabled:
        remove_observer(_enabled.pop())
    _enabled.append(spans)
    add_observer(spans)
    return Tracing(spans)
