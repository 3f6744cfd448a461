"""On a busy machine a short time limit can pass before the node or tool that it limits has even begun."""

import asyncio
import time

import pytest

from treadle.flows import looped, threaded


@pytest.fixture
def limits_count_from(monkeypatch):
    """Given a condition, it keeps the clock of each time limit from starting until that holds."""
    block_on, wait = threaded.block_on, looped._wait

    def count_from(has_begun):
        def is_early(promise, timeout):
            return timeout is not None and not promise.done and not has_begun()

        def block_later(promise, timeout=None):
            while is_early(promise, timeout):
                time.sleep(0.002)
            block_on(promise, timeout)

        async def wait_later(promise, timeout):
            while is_early(promise, timeout):
                await asyncio.sleep(0.002)
            await wait(promise, timeout)

        monkeypatch.setattr(threaded, "block_on", block_later)
        monkeypatch.setattr(looped, "_wait", wait_later)

    return count_from
