"""SDK clients, shared by all models with the same options, as each holds a pool of connections."""

import os
from collections.abc import AsyncGenerator, Callable, Hashable
from threading import Lock
from typing import Any

_blocking: dict[Hashable, Any] = {}
_on_loops: dict[Any, tuple[dict[Hashable, Any], AsyncGenerator[None, None]]] = {}
_lock = Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blocking.clear)
    os.register_at_fork(after_in_child=_on_loops.clear)

CAPACITY = 64


def blocking_client(key: Hashable, make: Callable[[], Any]) -> Any:
    return _blocking.get(key) or _add(_blocking, key, make)


async def async_client(key: Hashable, make: Callable[[], Any]) -> Any:
    """An async client's connections belong to one event loop, so each loop has its own."""
    import asyncio

    loop = asyncio.get_running_loop()
    if loop not in _on_loops:
        for other in list(_on_loops):
            if other.is_closed():
                _on_loops.pop(other, None)
        made: dict[Hashable, Any] = {}
        _on_loops[loop] = made, _close_at_shutdown(made)
        await anext(_on_loops[loop][1])
    clients = _on_loops[loop][0]
    return clients.get(key) or await asyncio.to_thread(_add, clients, key, make)


async def _close_at_shutdown(clients: dict[Hashable, Any]) -> AsyncGenerator[None, None]:
    """A loop has no shutdown hook, but it does close its open async generators."""
    try:
        yield
    finally:
        while clients:
            await clients.popitem()[1].close()


def _add(clients: dict[Hashable, Any], key: Hashable, make: Callable[[], Any]) -> Any:
    with _lock:
        if key not in clients:
            if len(clients) >= CAPACITY:  # With a key for each customer, they would pile up.
                del clients[next(iter(clients))]
            clients[key] = make()
        return clients[key]
