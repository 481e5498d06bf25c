"""Supervises this node's ranks until one of them fails, another node stops, or a signal arrives."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

from core.plan import Plan
from core.planning.explain.result import PlanningResult
from core.server.client.engine_process import EngineProcesses
from core.server.launch.nodes import StoppedError, linked

logger = logging.getLogger(__name__)

SHUTDOWN_GRACE_S = 3


async def with_ranks(plan: Plan, engine: EngineProcesses, work: Callable[[], Awaitable[None]]) -> None:
    """Start the ranks once all nodes have joined, then run `work` until it ends or another node fails."""
    async with linked(plan) as nodes:

        async def start_and_work() -> None:
            if rendezvous := await nodes.rendezvous():  # None on a single node, whose ranks are already started.
                engine.start(rendezvous)
            await work()

        tasks = [asyncio.create_task(start_and_work()), asyncio.create_task(nodes.watch())]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def until_a_signal(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Run `work` as a task that SIGINT or SIGTERM cancels."""
    task = asyncio.create_task(work)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    return task


async def supervise_ranks(planning: PlanningResult, plan: Plan, engine: EngineProcesses) -> None:
    """The main loop of every node but node 0: supervise the local ranks until the server stops."""
    loop = asyncio.get_running_loop()

    def wait_for_drain() -> None:
        """On SIGTERM, keep the ranks running while node 0 drains.

        An orchestrator signals all nodes at once, but node 0's open requests still need these ranks.
        """
        loop.add_signal_handler(signal.SIGTERM, supervising.cancel)  # A second SIGTERM stops at once.
        loop.call_later(planning.settings.drain_timeout + SHUTDOWN_GRACE_S, supervising.cancel)
        logger.info("Stopping once node 0 has, or after --drain-timeout")

    async def watch() -> None:
        loop.add_signal_handler(signal.SIGTERM, wait_for_drain)
        logger.info("Node %d has joined; node 0 answers HTTP", plan.node.rank)
        await engine.receive()  # These ranks send an event only when they fail.

    supervising = until_a_signal(with_ranks(plan, engine, watch))
    with suppress(asyncio.CancelledError, StoppedError):
        await supervising
