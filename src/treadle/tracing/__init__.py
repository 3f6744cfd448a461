"""OpenTelemetry spans."""

from treadle.tracing.switch import enable_tracing

__all__ = ["enable_tracing"]
