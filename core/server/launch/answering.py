"""Node 0's HTTP server. It returns 503 while the engine loads, then serves until it or the engine stops."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from core.api import ChatFormat
from core.messages import Ready
from core.plan import DisaggregationPlan, Plan
from core.planning.explain.result import PlanningResult
from core.planning.solve.features.pairing import profile_of
from core.server.addresses import BACKLOG, listen
from core.server.client import request_log
from core.server.client.dispatcher import SHUTTING_DOWN, Dispatcher
from core.server.client.engine_process import EngineProcesses
from core.server.client.handoffs.base import Handoffs
from core.server.client.handoffs.decode import DecodeHandoffs
from core.server.client.handoffs.prefill import PrefillHandoffs
from core.server.client.metrics import REPORT_INTERVAL_S
from core.server.client.service import Service
from core.server.launch.connections import ConnectionLimits
from core.server.launch.supervision import SHUTDOWN_GRACE_S, until_a_signal, with_ranks
from core.server.protocols.access import AdminAccess, warn_if_unguarded
from core.server.protocols.app import make_app, make_metrics_app
from core.text.frontend import Frontend, TextSettings
from core.text.loading import import_transformers_without_torch
from core.utils.logs import UNPREFIXED

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that no client sends a request on a connection that is closing.
_KEEP_ALIVE_S = 75


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Disable uvicorn's signal handling: it re-raises the signal on exit, which would skip stopping the engine."""
        yield

    def stop(self) -> None:
        self.should_exit = True
        asyncio.get_running_loop().call_later(SHUTDOWN_GRACE_S, self._hang_up)

    def _hang_up(self) -> None:
        """Close the connections of stalled clients. Otherwise uvicorn cancels their tasks, with a traceback each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def serve_http(
    planning: PlanningResult,
    plan: Plan,
    listener: socket.socket,
    engine: EngineProcesses,
    api_key: str | None,
    admin_api_key: str | None,
    chat_formats: Sequence[ChatFormat],
) -> None:
    """Run the HTTP server and supervise the engine until a signal or a failure, which is re-raised."""
    loop, settings = asyncio.get_running_loop(), planning.settings
    request_log.enable(settings.log_requests)
    warn_if_unguarded(address := listener.getsockname()[0], api_key)
    admin = AdminAccess(admin_api_key, has_api_key=bool(api_key), address=address)
    dispatcher = Dispatcher(engine, plan.layout, plan.max_sequences, settings.max_queued_requests)
    dispatcher.weights.version = settings.weight_version
    handoffs = await make_handoffs(plan.disaggregation, dispatcher) if plan.disaggregation else None
    dispatcher.in_flight.handoffs = handoffs
    service: asyncio.Future[Service] = loop.create_future()
    store_bytes, timeout = settings.response_store_mb * 2**20, settings.request_read_timeout
    app = make_app(service, api_key, store_bytes, timeout, admin, settings.cors_allowed_origins)
    limits, verbose = ConnectionLimits(settings.max_connections, timeout), settings.log_level == "debug"
    servers = {listener: _make_server(app, limits, verbose)}
    if settings.metrics_port is not None:
        for_metrics = listen(settings.host, settings.metrics_port, "--metrics-port")
        servers[for_metrics] = _make_server(make_metrics_app(app), limits, verbose)
        logger.info("Metrics are at %s/metrics", _url(for_metrics))

    async def smallest_pool() -> int:
        pools: list[int] = []
        while len(pools) < plan.layout.replicas:
            pools += [event.kv_tokens for event in await engine.receive() if isinstance(event, Ready)]
        return min(pools)

    async def dispatch() -> None:
        loading = asyncio.to_thread(_load_frontend, plan, TextSettings.from_settings(settings), chat_formats)
        frontend, kv_tokens = await asyncio.gather(loading, smallest_pool())
        if handoffs:
            handoffs.profile = await asyncio.to_thread(profile_of, plan)
        engine.start_watchdog()
        await dispatcher.try_model(plan.model.vocab_size)
        gc.freeze()  # Otherwise a full garbage collection walks all of transformers, stalling every stream.
        service.set_result(Service(planning, plan, frontend, dispatcher, kv_tokens, int(time.time())))
        logger.info("Ready at %s, with a KV pool of %s tokens", _url(listener), f"{kv_tokens:,}", extra=UNPREFIXED)
        report_later()
        await dispatcher.run()

    def report_later() -> None:
        loop.call_later(REPORT_INTERVAL_S, report)

    def report() -> None:
        dispatcher.metrics.report(service.result().all_kv_tokens, plan.speculation is not None)
        report_later()

    def drain() -> None:
        loop.add_signal_handler(signal.SIGTERM, backend.cancel)  # A second SIGTERM stops at once.
        loop.create_task(dispatcher.drain(settings.drain_timeout)).add_done_callback(lambda _: backend.cancel())

    http = [asyncio.create_task(server.serve([own])) for own, server in servers.items()]
    backend = until_a_signal(with_ranks(plan, engine, dispatch))
    loop.add_signal_handler(signal.SIGTERM, drain)
    await asyncio.wait([*http, backend], return_when=asyncio.FIRST_COMPLETED)
    failure = backend.exception() if backend.done() and not backend.cancelled() else None
    dispatcher.fail(str(failure or SHUTTING_DOWN))
    if handoffs:
        handoffs.stop()
    for server in servers.values():
        server.stop()
    await asyncio.gather(*http)
    if failure:
        raise failure


def _make_server(app: FastAPI, limits: ConnectionLimits, verbose: bool) -> _Server:
    return _Server(
        uvicorn.Config(
            app,
            http=limits.protocol(app.state.traffic),
            log_config=None,  # Its entries then go through core's handler, and take its format.
            log_level="info" if verbose else "warning",
            access_log=verbose,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=SHUTDOWN_GRACE_S + 1,
        )
    )


async def make_handoffs(role: DisaggregationPlan, dispatcher: Dispatcher) -> Handoffs:
    """Make a prefill or decode worker's frontend. The former's port is taken now, so that a busy one fails early."""
    if role.mode == "decode":
        return DecodeHandoffs(dispatcher, role.timeout)
    listener = listen(role.host, role.bootstrap_port, "--disaggregation-bootstrap-port")
    await (handoffs := PrefillHandoffs(dispatcher, role.timeout, listener)).listen()
    logger.info("The bootstrap port is %d", handoffs.port)
    return handoffs


def _load_frontend(plan: Plan, settings: TextSettings, chat_formats: Sequence[ChatFormat]) -> Frontend:
    if not (settings.skip_tokenizer_init or plan.towers):  # A tower's processor may need torch.
        import_transformers_without_torch()
    return Frontend(plan, settings, chat_formats)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
