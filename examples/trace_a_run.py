"""Trace a run with OpenTelemetry and print its spans as a tree. It needs `opentelemetry-sdk`."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from treadle import AIMessage, create_agent, enable_tracing
from treadle.testing import ScriptedModel


def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}."


exporter = InMemorySpanExporter()  # In production, an OTLP exporter behind a BatchSpanProcessor.
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
enable_tracing(provider)

calls = [{"name": "weather", "args": {"city": city}} for city in ("Oslo", "Bergen")]
model = ScriptedModel([AIMessage(tool_calls=calls), "Take an umbrella."])
create_agent(model, [weather], name="forecaster").invoke({"messages": "Oslo or Bergen?"})


def show(parent, depth):
    for span in sorted(exporter.get_finished_spans(), key=lambda span: span.start_time or 0):
        if span.parent == parent and span.start_time and span.end_time:
            print(f"{'  ' * depth}{span.name}  {(span.end_time - span.start_time) / 1e6:.1f} ms")
            show(span.context, depth + 1)


show(None, 0)
