"""How LangChain's messages are stored and copied.

A message is stored as a flat dict of the fields that say something, in LangChain's own words. So a process
that has no LangChain, such as `treadle threads show`, still reads it as a message.

These messages can be changed in place, so the engine copies each one that it hands out. That happens for a
whole history at each turn, and `copy_message` is written for it: `model_copy(deep=True)` is ten times slower.
"""

from functools import partial
from typing import Any, TypeVar

from langchain_core import messages
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import BaseMessage, RemoveMessage
from langchain_core.messages.base import TextAccessor
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableBinding
from langchain_core.tools import BaseTool

from treadle.graph import isolated, register_immutable, register_message, register_type

M = TypeVar("M", bound=BaseMessage)

_CLASSES: tuple[type[BaseMessage], ...] = (
    messages.AIMessage,
    messages.AIMessageChunk,
    messages.ChatMessage,
    messages.ChatMessageChunk,
    messages.FunctionMessage,
    messages.FunctionMessageChunk,
    messages.HumanMessage,
    messages.HumanMessageChunk,
    messages.RemoveMessage,
    messages.SystemMessage,
    messages.SystemMessageChunk,
    messages.ToolMessage,
    messages.ToolMessageChunk,
)
_ALWAYS_STORED = ("type", "content", "id")
_ATOMS = frozenset({str, int, float, bool, type(None)})

_new = object.__new__
_set_fields, _set_given, _set_extra, _set_private = (
    next(vars(cls)[name] for cls in BaseMessage.__mro__ if name in vars(cls)).__set__
    for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


def register_messages() -> None:
    register_message(BaseMessage)
    register_message(RemoveMessage, streamed=False)
    for cls in _CLASSES:
        fields = cls.model_fields
        defaults = {
            name: None
            if field.is_required() or name == "id"
            else field.get_default(call_default_factory=True)
            for name, field in fields.items()
        }
        optional = {name for name, field in fields.items() if not field.is_required()} - {*_ALWAYS_STORED}
        register_type(
            cls,
            name=f"langchain:{defaults['type']}",
            encode=partial(_encode, {name: defaults[name] for name in optional}),
            decode=partial(_decode, cls, defaults),
            copy=copy_message,
        )
    # `reply.text` is a subclass of str, and often finds its way into the state.
    register_type(TextAccessor, name="langchain:text", encode=str.__str__, decode=str)


def register_shared() -> None:
    """Models, tools and retrievers are pydantic models, but a state shares them as it does clients."""
    for cls in (BaseLanguageModel, BaseTool, BaseRetriever, RunnableBinding):
        register_immutable(cls)


def _encode(defaults: dict[str, Any], message: BaseMessage) -> dict[str, Any]:
    stored = {
        name: value
        for name, value in message.__dict__.items()
        if name not in defaults or type(value) is not type(defaults[name]) or value != defaults[name]
    }
    return stored | (message.__pydantic_extra__ or {})


def _decode(cls: type[M], defaults: dict[str, Any], stored: dict[str, Any]) -> M:
    """No validator runs, so what was stored is what comes back."""
    message = _new(cls)
    _set_fields(message, {name: stored.get(name, _copied(default)) for name, default in defaults.items()})
    _set_given(message, stored.keys() - {"type"})
    _set_extra(message, {name: stored[name] for name in stored if name not in defaults})
    _set_private(message, None)
    return message


def copy_message(message: M) -> M:
    """It is spelt out field by field, which takes half the time of a loop over them."""
    fields = message.__dict__.copy()
    fields["additional_kwargs"] = _copied(value) if (value := fields["additional_kwargs"]) else {}
    fields["response_metadata"] = _copied(value) if (value := fields["response_metadata"]) else {}
    if type(fields["content"]) is not str:
        fields["content"] = _copied(fields["content"])
    if "tool_calls" in fields:
        fields["tool_calls"] = _copied(value) if (value := fields["tool_calls"]) else []
        fields["invalid_tool_calls"] = _copied(value) if (value := fields["invalid_tool_calls"]) else []
        if value := fields["usage_metadata"]:
            fields["usage_metadata"] = _copied(value)
        if "tool_call_chunks" in fields:
            fields["tool_call_chunks"] = _copied(fields["tool_call_chunks"])
    elif "artifact" in fields:
        fields["artifact"] = _copied(fields["artifact"])
    twin = _new(type(message))
    _set_fields(twin, fields)
    _set_given(twin, message.__pydantic_fields_set__.copy())
    _set_extra(twin, _copied(value) if (value := message.__pydantic_extra__) else {})
    _set_private(twin, None)
    return twin


def _copied(value: Any) -> Any:
    cls = type(value)
    if cls is dict:
        return {k: v if type(v) in _ATOMS else _copied(v) for k, v in value.items()} if value else {}
    if cls is list:
        return [v if type(v) in _ATOMS else _copied(v) for v in value] if value else []
    return value if cls in _ATOMS else isolated(value)
