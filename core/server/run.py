"""The server's life: take the port, start the engine, answer, and stop when either side does."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn

from core.errors import CoreError
from core.messages import Ready
from core.plan import Plan
from core.planning.verdict import Verdict
from core.server.app import make_app
from core.server.dispatcher import Dispatcher
from core.server.engine_process import EngineProcess
from core.server.service import Service
from core.text.frontend import Frontend

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_SHUTDOWN_GRACE_S = 3
# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
_KEEP_ALIVE_S = 75


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again on its way out, which skips stopping the engine."""
        yield


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise CoreError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(verdict: Verdict, plan: Plan, listener: socket.socket) -> None:
    """Returns after SIGINT or SIGTERM. Raises `CoreError` if the engine fails, at start-up or later."""
    import uvloop

    with closing(EngineProcess(plan, verdict.settings.log_level)) as engine:
        uvloop.run(_run(verdict, plan, listener, engine))


async def _run(verdict: Verdict, plan: Plan, listener: socket.socket, engine: EngineProcess) -> None:
    loop, dispatcher = asyncio.get_running_loop(), Dispatcher(engine)
    service: asyncio.Future[Service] = loop.create_future()
    verbose = verdict.settings.log_level == "debug"
    server = _Server(
        uvicorn.Config(
            make_app(service),
            log_level="info" if verbose else "warning",
            access_log=verbose,
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
    )

    async def start_and_dispatch() -> None:
        settings = verdict.settings
        loading = asyncio.to_thread(Frontend, plan, settings.tokenizer_path, settings.skip_tokenizer_init)
        frontend, (ready,) = await asyncio.gather(loading, engine.receive())
        assert isinstance(ready, Ready)
        gc.freeze()  # Otherwise a full collection walks all of transformers, and every stream waits for it.
        service.set_result(Service(verdict, plan, frontend, dispatcher, ready.kv_tokens, int(time.time())))
        logger.info("Ready at %s, with a KV pool of %s tokens", _url(listener), f"{ready.kv_tokens:,}")
        await dispatcher.run()

    http, backend = asyncio.create_task(server.serve([listener])), asyncio.create_task(start_and_dispatch())
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, backend.cancel)
    await asyncio.wait([http, backend], return_when=asyncio.FIRST_COMPLETED)
    if dispatcher.alive:
        dispatcher.fail("the server is shutting down")
    server.should_exit = True
    await http
    if backend.done() and not backend.cancelled():
        backend.result()


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
