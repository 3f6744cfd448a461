"""One test body, both drivers: `drive(graph).invoke(...)`, `.stream(...)` (as a list), and so on."""

import asyncio
import inspect
from collections.abc import Iterator


class SyncDriver:
    def __call__(self, target):
        return _Driven(target, self.call)

    def call(self, target, name, *args, **kwargs):
        result = getattr(target, name)(*args, **kwargs)
        return list(result) if isinstance(result, Iterator) else result


class AsyncDriver(SyncDriver):
    def call(self, target, name, *args, **kwargs):
        async def main():
            result = getattr(target, f"a{name}")(*args, **kwargs)
            return await result if inspect.isawaitable(result) else [item async for item in result]

        return asyncio.run(main())


class _Driven:
    def __init__(self, target, call):
        self._target, self._call = target, call

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._call(self._target, name, *args, **kwargs)
