"""The link between each node's supervisor and node 0's: they agree before any rank starts, and they stop together.

Messages are lines of JSON, and an empty line is a heartbeat. Collectives cannot do this job: a rank that is loading, or
waiting in NCCL, would not notice that another is gone.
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
from core.server.launch.agreement import differences, terms

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_HEARTBEAT_S = 1
_SILENCE_S = 8
_LONGEST_LINE = 2**26


class Hello(msgspec.Struct, tag=True):
    node: int
    terms: dict[str, str]


class Welcome(msgspec.Struct, tag=True):
    store_port: int


class Stop(msgspec.Struct, tag=True):
    cause: str | None
    """None if node 0 was asked to stop."""


class StoppedError(CoreError):
    """Node 0 was asked to stop, and so this node does."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.own_address: str = writer.get_extra_info("sockname")[0]
        self._beating = asyncio.create_task(self._beat())

    def send(self, message: Hello | Welcome | Stop | None) -> None:
        if not self._writer.is_closing():
            self._writer.write((msgspec.json.encode(message) if message else b"") + b"\n")

    async def receive(self, name: str) -> Hello | Welcome:
        try:
            while (line := await asyncio.wait_for(self._reader.readuntil(), _SILENCE_S)) == b"\n":
                pass
            message: Hello | Welcome | Stop = msgspec.json.decode(line, type=Hello | Welcome | Stop)
        except TimeoutError as error:
            raise CoreError(f"{name} has been silent for {_SILENCE_S} s") from error
        except (OSError, EOFError) as error:
            raise CoreError(f"{name} is gone") from error
        except (msgspec.DecodeError, asyncio.LimitOverrunError) as error:
            raise CoreError(f"what answers for {name} is not core") from error
        if isinstance(message, Stop):
            raise CoreError(message.cause) if message.cause else StoppedError(f"{name} has stopped")
        return message

    async def close(self, cause: str | None) -> None:
        self._beating.cancel()
        self.send(Stop(cause))
        self._writer.close()
        with suppress(OSError, TimeoutError):
            await asyncio.wait_for(self._writer.wait_closed(), _HEARTBEAT_S)

    async def _beat(self) -> NoReturn:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            self.send(None)


class _Links:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._links: dict[int, Link] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._failures: asyncio.Queue[CoreError] = asyncio.Queue()

    async def meet(self) -> Rendezvous:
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
        count, timeout, ours = self._plan.layout.nodes, self._plan.node.timeout, terms(self._plan)
        complete, complaints = asyncio.Event(), []

        async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            link = Link(reader, writer)
            try:
                hello = await link.receive("a visitor")
                if not isinstance(hello, Hello) or hello.node in self._links or not 0 < hello.node < count:
                    raise CoreError(f"node 0 has --nnodes {count}, and no free place for this --node-rank")
            except CoreError as error:
                await link.close(str(error))
                return
            self._links[hello.node] = link
            self._watchers.append(asyncio.create_task(self._watch(hello.node)))
            complaints.append(differences(ours, hello.terms, hello.node))
            if len(self._links) == count - 1:  # Only now, so that a mismatch stops them all.
                complete.set()

        listener = listen(host, port, "--dist-init-addr")
        server = await asyncio.start_server(greet, sock=listener, limit=_LONGEST_LINE)
        logger.info("Waiting at %s:%d for %d more of %d nodes", host, port, count - 1, count)
        try:
            await asyncio.wait_for(complete.wait(), timeout)
        except TimeoutError:
            absent = ", ".join(f"node {node}" for node in range(1, count) if node not in self._links)
            complaints.append(f"{absent} did not arrive at {host}:{port} within {timeout} s (--dist-timeout)")
        finally:
            server.close()
        if any(complaints):
            raise CoreError("\n".join(filter(None, complaints)))
        store: socket.socket = listen(host, 0, "--dist-init-addr")
        store_port = store.getsockname()[1]
        for link in self._links.values():
            link.send(Welcome(store_port))
        address = self._links[1].own_address
        return Rendezvous(host=address, port=store_port, listener=store.detach(), interface=interface_with(address))

    async def _join(self, host: str, port: int) -> Rendezvous:
        timeout = self._plan.node.timeout
        logger.info("Joining node 0 at %s:%d", host, port)
        try:
            link = self._links[0] = await asyncio.wait_for(_connect(host, port), timeout)
        except TimeoutError as error:
            raise CoreError(f"node 0 did not answer at {host}:{port} within {timeout} s (--dist-timeout)") from error
        link.send(Hello(self._plan.node.rank, terms(self._plan)))
        if not isinstance(welcome := await link.receive("node 0"), Welcome):
            raise CoreError("what answers for node 0 is not core")
        self._watchers.append(asyncio.create_task(self._watch(0)))
        return Rendezvous(host=host, port=welcome.store_port, interface=interface_with(link.own_address))


class Nodes:
    """The links live on a thread of their own: a request that keeps the HTTP loop busy must not silence this node."""

    def __init__(self, plan: Plan) -> None:
        self._alone = plan.layout.nodes == 1
        self._links = _Links(plan)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def meet(self) -> Rendezvous | None:
        """Returns once every node has come with the same Plan. One node by itself has no meeting."""
        return None if self._alone else await self._on_thread(self._links.meet())

    async def watch(self) -> None:
        """Raises once another node has failed, stopped or fallen silent."""
        await self._on_thread(self._links.watch())

    async def close(self, cause: str | None) -> None:
        await self._on_thread(self._links.close(cause))
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _on_thread(self, work: Coroutine[None, None, Result]) -> Result:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


@asynccontextmanager
async def linked(plan: Plan) -> AsyncIterator[Nodes]:
    """Whatever ends the block is told to the other nodes."""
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
