"""Which classes the `messages` stream carries. The engine knows nothing else of messages but two ids."""

from functools import lru_cache

_streamed: dict[type, bool] = {}


def register_message(cls: type, *, streamed: bool = True) -> None:
    """Let the `messages` stream carry the instances of a class, and of its subclasses, that nodes return.

    They need an `id` attribute. `streamed=False` leaves out a subclass of a registered class.
    """
    _streamed[cls] = streamed
    is_message.cache_clear()


def is_tool_result(message: object) -> bool:
    return "tool_call_id" in message if isinstance(message, dict) else hasattr(message, "tool_call_id")


@lru_cache(maxsize=1024)
def is_message(cls: type) -> bool:
    return next((_streamed[base] for base in cls.__mro__ if base in _streamed), False)
