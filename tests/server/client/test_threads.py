"""The pools that run slow work, with work that waits until the test lets it end."""

import asyncio
import threading

from core.grammar.compiler import Constraint
from core.server.client.compile_queue import CompileQueue
from core.server.client.threads import SizedPools, TimedPools, in_thread
from core.utils.cancellation import check_cancelled, interrupted_by
from tests.support.server import PATIENCE_S


class Work:
    def __init__(self, interruptible=True):
        self.starts = self.cancellations = 0
        self._interruptible = interruptible
        self._wake = threading.Semaphore(0)

    def __call__(self, *_):
        self.starts += 1
        with interrupted_by(self.finish if self._interruptible else lambda: None):
            assert self._wake.acquire(timeout=PATIENCE_S)
        try:
            check_cancelled()
        except Exception:
            self.cancellations += 1
            raise
        return "done"

    def finish(self):
        self._wake.release()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), PATIENCE_S))


def test_small_work_passes_large_work_and_abandoned_work_never_starts():
    async def scenario():
        pools, works = SizedPools(cores=2), [Work() for _ in range(8)]
        tasks = [asyncio.create_task(pools.run(2**23, each)) for each in works]
        await until(lambda: works[0].starts)
        assert await pools.run(5000, lambda: "small") == "small"
        for task in tasks[1:-1]:
            task.cancel()
        works[0].finish()
        works[-1].finish()
        assert [await tasks[0], await tasks[-1]] == ["done", "done"]
        assert [each.starts for each in works] == [1, 0, 0, 0, 0, 0, 0, 1]

    run(scenario)


def test_cancelled_work_keeps_its_thread_until_it_has_really_ended():
    async def scenario():
        pools, first = SizedPools(cores=2), Work(interruptible=False)
        abandoned = asyncio.create_task(pools.run(2**23, first))
        await until(lambda: first.starts)
        abandoned.cancel()
        second = asyncio.create_task(pools.run(2**23, lambda: first.cancellations))
        await pools.run(5000, lambda: None)
        first.finish()
        assert await second == 1

    run(scenario)


def test_a_thread_cannot_keep_the_process_from_exiting():
    assert asyncio.run(in_thread(lambda: threading.current_thread().daemon))


def test_slow_work_makes_way_for_quick_work_and_still_finishes():
    async def scenario():
        pools, first, second = TimedPools(quick=1, slow=1, quick_s=0.5), Work(), Work()
        tasks = [asyncio.create_task(pools.run(each)) for each in (first, second)]
        await until(lambda: second.cancellations)
        assert await pools.run(lambda: "quick") == "quick"
        first.finish()
        second.finish()
        assert await asyncio.gather(*tasks) == ["done", "done"]
        assert (first.starts, second.starts) == (1, 2)

    run(scenario)


def test_a_compilation_is_shared_and_is_cancelled_when_its_last_client_goes():
    async def scenario():
        queue, constraint = CompileQueue(work := Work()), Constraint(("regex", "a"))
        leaving, staying = (asyncio.create_task(queue.compile(constraint)) for _ in range(2))
        await until(lambda: work.starts)
        leaving.cancel()
        await asyncio.wait([leaving])
        work.finish()
        assert (await staying, work.starts, work.cancellations) == ("done", 1, 0)

        alone = asyncio.create_task(queue.compile(constraint))
        await until(lambda: work.starts == 2)
        alone.cancel()
        await until(lambda: work.cancellations)

    run(scenario)
