"""Keeps this node's ranks for as long as they, the other nodes and the operator want it."""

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
    """Start the ranks once the nodes agree, and do the work until it or another node fails."""
    async with linked(plan) as nodes:

        async def start_and_work() -> None:
            if rendezvous := await nodes.meet():  # A node by itself has started them already.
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
    task = asyncio.create_task(work)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    return task


async def keep_ranks(planning: PlanningResult, plan: Plan, engine: EngineProcesses) -> None:
    loop = asyncio.get_running_loop()

    def outlast_drain() -> None:
        """An orchestrator signals all nodes at once, and node 0's open requests need these ranks."""
        loop.add_signal_handler(signal.SIGTERM, keeping.cancel)  # A second one does not wait.
        loop.call_later(planning.settings.drain_timeout + SHUTDOWN_GRACE_S, keeping.cancel)
        logger.info("Stopping once node 0 has, or after --drain-timeout")

    async def watch() -> None:
        loop.add_signal_handler(signal.SIGTERM, outlast_drain)
        logger.info("Node %d has joined; node 0 answers HTTP", plan.node.rank)
        await engine.receive()  # These ranks speak only to say that they have failed.

    keeping = until_a_signal(with_ranks(plan, engine, watch))
    with suppress(asyncio.CancelledError, StoppedError):
        await keeping
