import asyncio
import threading

import pytest

from treadle import flows
from treadle.flows import IO, Call, Parallel, Sleep


@pytest.fixture(params=["threads", "asyncio"])
def perform(request):
    return flows.run if request.param == "threads" else lambda flow: asyncio.run(flows.arun(flow))


def test_a_wait_whose_time_is_up_almost_at_once_still_ends():
    def naps():
        for number in range(5000):
            yield Sleep(1e-7 * (number % 60))
        return "awake"

    assert flows.run(naps()) == "awake"


def test_nested_groups_do_not_starve(perform):
    def tree(depth):
        if not depth:
            return (yield Call(lambda: 1))
        return sum((yield Parallel([tree(depth - 1) for _ in range(5)], limit=2)))

    assert perform(tree(3)) == 125


def test_a_group_lets_all_finish_and_raises_the_first_error(perform):
    finished = []

    def member(number):
        yield Sleep(0.001 * (3 - number))
        finished.append(number)
        if number:
            raise ValueError(number)

    def group():
        yield Parallel([member(number) for number in range(3)])

    with pytest.raises(ValueError, match="1"):
        perform(group())
    assert sorted(finished) == [0, 1, 2]


@pytest.mark.parametrize("then_fails", [False, True])
def test_a_cancelled_flow_learns_how_its_write_ended(then_fails):
    writing, cancelled, seen = threading.Event(), threading.Event(), []

    def flow():
        seen.append((yield IO(lambda: writing.set() or cancelled.wait(20))))
        if then_fails:
            raise OSError
        yield Sleep(20)

    async def main():
        run = asyncio.create_task(flows.arun(flow()))
        await asyncio.to_thread(writing.wait, 20)
        run.cancel()
        await asyncio.sleep(0)
        cancelled.set()
        await run

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert seen == [True]
