"""The control connections between node 0 and the other nodes of a multi-node server.

Nodes use them to check that their plans match before any rank starts, and to stop together. Messages are lines of JSON,
and an empty line is a heartbeat. Collectives cannot do this job: a rank that is loading, or waiting in NCCL, would not
notice that another is gone.
"""

import asyncio
import logging
import re
import socket
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, TypeVar

import msgspec

from core.errors import CoreError
from core.messages import Rendezvous
from core.plan import Plan
from core.server.addresses import interface_with, listen
from core.server.launch.agreement import differences, shared_plan_fields

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_HEARTBEAT_S = 1
_HEARTBEAT_TIMEOUT_S = 8
_LONGEST_LINE = 2**26


class Hello(msgspec.Struct, tag=True):
    """A joining node's first message to node 0: its node rank, and the plan fields that must match."""

    node: int
    terms: dict[str, str]


class Welcome(msgspec.Struct, tag=True):
    """Node 0's reply once all nodes have joined with matching plans: the port of the ranks' rendezvous store."""

    store_port: int


class Stop(msgspec.Struct, tag=True):
    """The last message on a connection, which tells the other node to stop."""

    cause: str | None
    """Why the sender stopped, or None if node 0 was asked to shut down."""


class StoppedError(CoreError):
    """Raised on the other nodes when node 0 shuts down normally, so that they stop too."""


class Link:
    """One control connection between two nodes. It sends heartbeats until it is closed."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.own_address: str = writer.get_extra_info("sockname")[0]
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())

    def send(self, message: Hello | Welcome | Stop | None) -> None:
        if not self._writer.is_closing():
            self._writer.write((msgspec.json.encode(message) if message else b"") + b"\n")

    async def receive(self, name: str) -> Hello | Welcome:
        """Return the next message from the peer called `name`.

        Raise `CoreError` if it stops, disconnects or is silent.
        """
        try:
            while (line := await asyncio.wait_for(self._reader.readuntil(), _HEARTBEAT_TIMEOUT_S)) == b"\n":
                pass
            message: Hello | Welcome | Stop = msgspec.json.decode(line, type=Hello | Welcome | Stop)
        except TimeoutError as error:
            raise CoreError(f"{name} has been silent for {_HEARTBEAT_TIMEOUT_S} s") from error
        except (OSError, EOFError) as error:
            raise CoreError(f"{name} is gone") from error
        except (msgspec.DecodeError, asyncio.LimitOverrunError) as error:
            raise CoreError(f"what answers for {name} is not core") from error
        if isinstance(message, Stop):
            raise CoreError(message.cause) if message.cause else StoppedError(f"{name} has stopped")
        return message

    async def close(self, cause: str | None) -> None:
        self._heartbeat_task.cancel()
        self.send(Stop(cause))
        self._writer.close()
        with suppress(OSError, TimeoutError):
            await asyncio.wait_for(self._writer.wait_closed(), _HEARTBEAT_S)

    async def _send_heartbeats(self) -> NoReturn:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            self.send(None)


class _Links:
    """This node's control connections: node 0 has one to every other node, and each of those has one to node 0."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._links: dict[int, Link] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._failures: asyncio.Queue[CoreError] = asyncio.Queue()

    async def rendezvous(self) -> Rendezvous:
        host, _, port = str(self._plan.node.address).rpartition(":")
        return await (self._join if self._plan.node.rank else self._gather)(host.strip("[]"), int(port))

    async def watch(self) -> NoReturn:
        raise await self._failures.get()

    async def close(self, cause: str | None) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*(link.close(cause) for link in self._links.values()))

    async def _watch(self, node: int) -> None:
        try:
            while True:
                await self._links[node].receive(f"node {node}")
        except CoreError as error:
            self._failures.put_nowait(error)

    async def _gather(self, host: str, port: int) -> Rendezvous:
        """On node 0: wait for all other nodes, compare their plans, and tell them the store's port."""
        count, timeout, ours = self._plan.layout.nodes, self._plan.node.timeout, shared_plan_fields(self._plan)
        complete, problems = asyncio.Event(), []

        async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            link = Link(reader, writer)
            try:
                hello = await link.receive("a visitor")
                if not isinstance(hello, Hello) or hello.node in self._links or not 0 < hello.node < count:
                    raise CoreError(f"node 0 has --nnodes {count}, and this --node-rank is taken or out of range")
            except CoreError as error:
                await link.close(str(error))
                return
            self._links[hello.node] = link
            self._watchers.append(asyncio.create_task(self._watch(hello.node)))
            problems.append(differences(ours, hello.terms, hello.node))
            # Wait for all nodes before reporting a mismatch, so that it stops them all.
            if len(self._links) == count - 1:
                complete.set()

        listener = listen(host, port, "--dist-init-addr")
        server = await asyncio.start_server(greet, sock=listener, limit=_LONGEST_LINE)
        logger.info("Waiting at %s:%d for %d more of %d nodes", host, port, count - 1, count)
        try:
            await asyncio.wait_for(complete.wait(), timeout)
        except TimeoutError:
            absent = ", ".join(f"node {node}" for node in range(1, count) if node not in self._links)
            problems.append(f"{absent} did not arrive at {host}:{port} within {timeout} s (--dist-timeout)")
        finally:
            server.close()
        if any(problems):
            raise CoreError("\n".join(filter(None, problems)))
        store: socket.socket = listen(host, 0, "--dist-init-addr")
        store_port = store.getsockname()[1]
        for link in self._links.values():
            link.send(Welcome(store_port))
        address = self._links[1].own_address
        return Rendezvous(host=address, port=store_port, listener=store.detach(), interface=interface_with(address))

    async def _join(self, host: str, port: int) -> Rendezvous:
        """On any other node: connect to node 0, send this node's plan fields, and wait to be accepted."""
        timeout = self._plan.node.timeout
        logger.info("Joining node 0 at %s:%d", host, port)
        try:
            link = self._links[0] = await asyncio.wait_for(_connect(host, port), timeout)
        except TimeoutError as error:
            raise CoreError(f"node 0 did not answer at {host}:{port} within {timeout} s (--dist-timeout)") from error
        link.send(Hello(self._plan.node.rank, shared_plan_fields(self._plan)))
        if not isinstance(welcome := await link.receive("node 0"), Welcome):
            raise CoreError("what answers for node 0 is not core")
        self._watchers.append(asyncio.create_task(self._watch(0)))
        return Rendezvous(host=host, port=welcome.store_port, interface=interface_with(link.own_address))


class Nodes:
    """This node's connections to the other nodes.

    They run on their own thread, so that a request that blocks the HTTP event loop cannot delay the heartbeats.
    """

    def __init__(self, plan: Plan) -> None:
        self._alone = plan.layout.nodes == 1
        self._links = _Links(plan)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def rendezvous(self) -> Rendezvous | None:
        """Wait until every node has joined with the same plan, and return the ranks' rendezvous (None on one node)."""
        return None if self._alone else await self._on_thread(self._links.rendezvous())

    async def watch(self) -> None:
        """Wait until another node fails, stops or misses its heartbeats, then raise `CoreError`."""
        await self._on_thread(self._links.watch())

    async def close(self, cause: str | None) -> None:
        await self._on_thread(self._links.close(cause))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()  # Left to the garbage collector, this can print a traceback at exit.

    async def _on_thread(self, work: Coroutine[None, None, Result]) -> Result:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


@asynccontextmanager
async def linked(plan: Plan) -> AsyncIterator[Nodes]:
    """Yield this node's `Nodes`. On exit, tell the other nodes to stop, and why."""
    nodes, rank = Nodes(plan), plan.node.rank
    cause = f"node {rank} was stopped" if rank else None
    try:
        yield nodes
    except Exception as error:
        cause = str(error) if re.match(r"node \d", str(error)) else f"node {rank}: {error}"
        raise
    finally:
        await nodes.close(cause)


async def _connect(host: str, port: int) -> Link:
    while True:
        with suppress(OSError):
            return Link(*await asyncio.open_connection(host, port, limit=_LONGEST_LINE))
        await asyncio.sleep(_HEARTBEAT_S / 4)
