"""The entry point of `core serve` after planning: starts the engine and the HTTP server."""

import socket
from collections.abc import Sequence
from contextlib import closing, suppress

from core.api import ChatFormat
from core.plan import Plan
from core.planning.explain.result import PlanningResult
from core.server.client.engine_process import EngineProcesses
from core.server.launch.supervision import supervise_ranks
from core.utils.garbage import paused_collection


def run_server(
    planning: PlanningResult,
    plan: Plan,
    listener: socket.socket | None,
    api_key: str | None,
    admin_api_key: str | None,
    chat_formats: Sequence[ChatFormat],
) -> None:
    """Run this node until SIGINT, or until SIGTERM and a drain.

    Raises `CoreError` if any rank fails, at start-up or later. Only node 0 has a `listener` and serves HTTP; the other
    nodes only supervise their ranks.
    """
    import uvloop

    _raise_open_file_limit()
    settings = planning.settings
    with closing(EngineProcesses(plan, settings.log_level, settings.watchdog_timeout, settings.log_format)) as engine:
        if plan.layout.nodes == 1:
            engine.start(None)
        if listener is None:
            uvloop.run(supervise_ranks(planning, plan, engine))
            return
        # This import takes seconds, so it comes after the ranks are spawned and overlaps their import of torch.
        with paused_collection():  # Imports make many objects and little garbage.
            from core.server.launch.answering import serve_http

        uvloop.run(serve_http(planning, plan, listener, engine, api_key, admin_api_key, chat_formats))


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard one. Each connection takes one, and the usual limit is 1,024."""
    import resource  # Imported late: Windows lacks this module, and must still be able to plan.

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # Some systems report a hard limit that they do not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
