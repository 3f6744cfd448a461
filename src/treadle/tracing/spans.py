"""Spans for graphs, nodes, model calls and tools, in OpenTelemetry's conventions for generative AI."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode, Tracer, use_span

from treadle.agents import LLMNode
from treadle.errors import RunDrainedError
from treadle.graph import GraphCall, Observer, Pause, Span, current_task
from treadle.messages import AIMessage, AnyMessage, TextPart, ToolMessage, to_message
from treadle.models import ModelRequest
from treadle.tools.results import to_content

_SETTINGS = {
    **{
        name: name
        for name in ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
    },
    **dict.fromkeys(("max_tokens", "max_output_tokens", "max_completion_tokens"), "max_tokens"),
    **dict.fromkeys(("stop", "stop_sequences"), "stop_sequences"),
}
"""Providers' parameters, and the conventions' names for them."""
_PROVIDERS = {
    "openai-chat": "openai",
    "azure_openai": "azure.ai.openai",
    "azure": "azure.ai.openai",
    "amazon_bedrock": "aws.bedrock",
    "bedrock": "aws.bedrock",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
"""The providers for which the conventions have another name."""
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}


class Spans(Observer):
    def __init__(self, tracer: Tracer, capture_content: bool) -> None:
        self._tracer = tracer
        self._capture = capture_content

    def watch(self, span: Span) -> AbstractContextManager[object]:
        match span.kind:
            case "graph":
                return self._graph(span.name, span.subject)
            case "node":
                attributes = {"treadle.node.name": span.name, "treadle.step": span.subject.step}
                return self._span(f"node {span.name}", attributes)
            case "task":
                return self._span(f"task {span.name}", {"treadle.task.name": span.name})
            case "model":
                return self._model(span)
            case "tool":
                return self._tool(span)
        return nullcontext()

    def _graph(self, name: str, call: GraphCall) -> AbstractContextManager[object]:
        models = [node.action.model for node in call.graph.nodes.values() if isinstance(node.action, LLMNode)]
        kind = "agent" if models else "workflow"
        attributes = {
            "gen_ai.operation.name": f"invoke_{kind}",
            f"gen_ai.{kind}.name": name,
            "gen_ai.agent.description": call.graph.description if models else None,
            "gen_ai.conversation.id": _thread_id(call),
        }
        return self._span(f"invoke_{kind} {name}", attributes)

    @contextmanager
    def _model(self, watched: Span) -> Iterator[None]:
        provider, _, name = watched.name.partition(":")
        request: ModelRequest = watched.input
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": name or provider,
            "gen_ai.output.type": "json" if request.response_format else None,
            **_about_settings(request),
            **_whereabouts(),
        }
        with self._span(f"chat {name or provider}", attributes, SpanKind.CLIENT) as span:
            captures = self._capture and span.is_recording()
            if captures:
                span.set_attributes(_present(_content_of(request)))
            yield
            reply: AIMessage = watched.output
            span.set_attributes(_present(_about_reply(reply)))
            if captures:
                reason = _FINISH_REASONS.get(reply.stop_reason or "stop", reply.stop_reason or "stop")
                span.set_attribute(
                    "gen_ai.output.messages", _json([_message(reply) | {"finish_reason": reason}])
                )

    @contextmanager
    def _tool(self, watched: Span) -> Iterator[None]:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": watched.name,
            "gen_ai.tool.description": watched.subject.description or None,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": watched.input.id,
            "gen_ai.tool.call.arguments": _unicode(watched.input.arguments) if self._capture else None,
            **_whereabouts(),
        }
        with self._span(f"execute_tool {watched.name}", attributes) as span:
            yield
            result = watched.output
            has_message = isinstance(result, list) and result and isinstance(result[0], ToolMessage)
            shown = result[0] if has_message else result
            if hasattr(shown, "tool_call_id") and hasattr(shown, "content"):  # It may be another library's.
                shown = to_message(shown)
            if isinstance(shown, ToolMessage) and shown.status == "error":
                span.set_attribute("error.type", "tool_error")
                span.set_status(StatusCode.ERROR)
            if self._capture and span.is_recording():
                text = shown.text if isinstance(shown, ToolMessage) else str(to_content(shown))
                span.set_attribute("gen_ai.tool.call.result", _unicode(text))

    @contextmanager
    def _span(
        self, name: str, attributes: dict[str, Any], kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[trace.Span]:
        span = self._tracer.start_span(name, kind=kind, attributes=_present(attributes))
        with use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except (Pause, RunDrainedError):
                span.set_attribute("treadle.paused", True)
                raise
            except Exception as error:
                span.set_attribute("error.type", type(error).__qualname__)
                # An error's text often quotes the input that caused it.
                span.set_status(StatusCode.ERROR, _unicode(str(error)) if self._capture else None)
                if self._capture:
                    span.record_exception(error)
                raise


def _thread_id(call: GraphCall) -> str | None:
    thread_id = call.config["configurable"].get("thread_id")
    return None if thread_id is None else str(thread_id)


def _whereabouts() -> dict[str, Any]:
    task = current_task()
    if task is None:
        return {}
    return {"gen_ai.conversation.id": _thread_id(task.graph_call), "gen_ai.agent.name": task.graph_call.agent}


def _about_settings(request: ModelRequest) -> dict[str, Any]:
    named = {_SETTINGS[key]: value for key, value in request.settings.items() if key in _SETTINGS}
    if isinstance(stop := named.get("stop_sequences"), str):
        named["stop_sequences"] = [stop]
    return {f"gen_ai.request.{name}": value for name, value in named.items()}


def _content_of(request: ModelRequest) -> dict[str, Any]:
    tools = [each.native or {"type": "function", **each} for each in request.tools]
    return {
        "gen_ai.input.messages": _json([*map(_message, request)]),
        "gen_ai.tool.definitions": _json(tools) if tools else None,
    }


def _about_reply(reply: AIMessage) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.response.model": reply.model and reply.model.split(":", 1)[-1],
        "gen_ai.response.finish_reasons": reply.stop_reason and [reply.stop_reason],
    }
    if usage := reply.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read_tokens or None
        attributes["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write_tokens or None
        attributes["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens or None
    return attributes


def _message(message: AnyMessage) -> dict[str, Any]:
    """Images and files are named, and not copied."""
    parts: list[dict[str, Any]]
    if isinstance(message, ToolMessage):
        parts = [{"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}]
    else:
        content = (TextPart(message.content),) if isinstance(message.content, str) else message.content
        parts = [
            {"type": "text", "content": part.text} if isinstance(part, TextPart) else {"type": part.type}
            for part in content
            if part != TextPart("")
        ]
        for call in getattr(message, "tool_calls", ()):
            parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.args})
    return {"role": message.role, "parts": parts}


def _present(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def _json(data: object) -> str:
    return _unicode(json.dumps(data, ensure_ascii=False, default=str))


def _unicode(text: str) -> str:
    """Half a surrogate pair would make an exporter drop its whole batch."""
    return text.encode(errors="backslashreplace").decode()
