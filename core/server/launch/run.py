"""The server's life: start the engine, and answer until either side stops."""

import socket
from contextlib import closing

from core.plan import Plan
from core.planning.explain.result import PlanningResult
from core.server.client.engine_process import EngineProcesses
from core.server.launch.supervision import keep_ranks


def run_server(planning: PlanningResult, plan: Plan, listener: socket.socket | None, api_key: str | None) -> None:
    """Returns after SIGINT, or after SIGTERM and a drain. Raises `CoreError` if any rank fails, at start-up or later.

    Nodes other than the first have no listener: they only keep their ranks.
    """
    import uvloop

    with closing(EngineProcesses(plan, planning.settings.log_level, planning.settings.watchdog_timeout)) as engine:
        if plan.layout.nodes == 1:
            engine.start(None)
        if listener is None:
            uvloop.run(keep_ranks(planning, plan, engine))
            return
        from core.server.launch.answering import answer  # This takes seconds, in which the ranks import torch.

        uvloop.run(answer(planning, plan, listener, engine, api_key))
