"""Spans for graphs, nodes, model calls and tools, in OpenTelemetry's conventions for generative AI."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, use_span

from treadle.agents.llm_node import LLMNode
from treadle.engine.interface.control import Pause
from treadle.engine.run.context import Frame, Task, current_task
from treadle.errors import RunDrainedError
from treadle.flows import Flow
from treadle.messages import AIMessage, AnyMessage, TextPart, ToolCall, ToolMessage
from treadle.models import ChatModel, ModelRequest, base
from treadle.tools import tool as tools
from treadle.tools.notes import task_name
from treadle.tools.results import message_of, to_content

_SETTINGS = {"temperature", "top_p", "top_k", "max_tokens", "seed", "frequency_penalty", "presence_penalty"}


class Spans:
    """For the engine's `around`."""

    def __init__(self, tracer: Tracer, capture_content: bool) -> None:
        self._tracer = tracer
        self._capture = capture_content

    def __call__(self, place: Frame | Task, work: Flow[Any]) -> Flow[Any]:
        if isinstance(place, Frame):
            return self._graph(place, work)
        if not place.key:
            step = place.checkpoint.step + 1
            attributes = {"treadle.node.name": place.node.name, "treadle.step": step}
            return self._plain(f"node {place.node.name}", attributes, work)
        name = task_name(place.key)  # Any other recorded call has a tool's or a model's span.
        return self._plain(f"task {name}", {"treadle.task.name": name}, work) if name else work

    def _plain(self, name: str, attributes: dict[str, Any], work: Flow[Any]) -> Flow[Any]:
        with self._span(name, attributes):
            return (yield from work)

    def _graph(self, frame: Frame, work: Flow[Any]) -> Flow[Any]:
        name = frame.program.name or "graph"
        is_agent = any(isinstance(node.action, LLMNode) for node in frame.program.nodes.values())
        kind = "agent" if is_agent else "workflow"
        attributes = {
            "gen_ai.operation.name": f"invoke_{kind}",
            f"gen_ai.{kind}.name": name,
            "gen_ai.conversation.id": _thread_id(frame),
        }
        with (
            self._span(f"invoke_{kind} {name}", attributes),
            _innermost(base.interceptors, self._model),
            _innermost(tools.interceptors, self._tool),
        ):
            return (yield from work)

    def _model(
        self, model: ChatModel, request: ModelRequest, proceed: Callable[..., Flow[AIMessage]]
    ) -> Flow[AIMessage]:
        provider, _, name = model.name.partition(":")
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": provider.removesuffix("-chat"),
            "gen_ai.request.model": name or provider,
            "gen_ai.output.type": "json" if request.response_format else None,
            **{f"gen_ai.request.{key}": request.settings[key] for key in _SETTINGS & request.settings.keys()},
            **_whereabouts(),
        }
        with self._span(f"chat {name or provider}", attributes, SpanKind.CLIENT) as span:
            if self._capture and span.is_recording():
                span.set_attribute("gen_ai.input.messages", _json([*map(_message, request)]))
            reply = yield from proceed(request)
            span.set_attributes(_present(_about_reply(reply)))
            if self._capture and span.is_recording():
                shown = _message(reply) | {"finish_reason": reply.stop_reason or "stop"}
                span.set_attribute("gen_ai.output.messages", _json([shown]))
            return reply

    def _tool(self, tool: tools.Tool, call: ToolCall, proceed: Callable[[], Flow[Any]]) -> Flow[Any]:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.call.arguments": _unicode(call.arguments) if self._capture else None,
            **_whereabouts(),
        }
        with self._span(f"execute_tool {tool.name}", attributes) as span:
            result = yield from proceed()
            has_message = isinstance(result, list) and result and isinstance(result[0], ToolMessage)
            shown = message_of(result) if has_message else result
            if isinstance(shown, ToolMessage) and shown.status == "error":
                span.set_attribute("error.type", "tool_error")
                span.set_status(StatusCode.ERROR)
            if self._capture and span.is_recording():
                text = shown.text if isinstance(shown, ToolMessage) else str(to_content(shown))
                span.set_attribute("gen_ai.tool.call.result", _unicode(text))
            return result

    @contextmanager
    def _span(
        self, name: str, attributes: dict[str, Any], kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[Span]:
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


@contextmanager
def _innermost(interceptors: ContextVar[Any], interceptor: object) -> Iterator[None]:
    """Last in the chain, a span covers only the calls that are really made."""
    token = interceptors.set((*(each for each in interceptors.get() if each != interceptor), interceptor))
    try:
        yield
    finally:
        with suppress(ValueError):  # An abandoned run is collected in another context.
            interceptors.reset(token)


def _thread_id(frame: Frame) -> str | None:
    thread_id = frame.config["configurable"].get("thread_id")
    return None if thread_id is None else str(thread_id)


def _whereabouts() -> dict[str, Any]:
    task = current_task()
    if task is None:
        return {}
    return {"gen_ai.conversation.id": _thread_id(task.frame), "gen_ai.agent.name": task.frame.agent}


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
    return _unicode(json.dumps(data, ensure_ascii=False))


def _unicode(text: str) -> str:
    """Half a surrogate pair would make an exporter drop its whole batch."""
    return text.encode(errors="backslashreplace").decode()
