"""A prefill rank's transfer port, from which decode ranks read the KV that it has computed."""

import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import torch

from core.engine.cache.placement import Placement
from core.engine.disaggregation import wire
from core.engine.disaggregation.lanes import Selection
from core.engine.disaggregation.transfers import Transfers
from core.engine.runner.buffers import CacheBuffers
from core.errors import CoreError
from core.layers.groups import Group
from core.messages import Request
from core.messages.frames import frame
from core.messages.handoff import Computed, Source
from core.plan import Plan

logger = logging.getLogger(__name__)

_THREADS = 64
_BACKLOG = 1024
_GONE = "it no longer has the request"


class _Refusal(Exception):
    """A read cannot be served. The message goes to the reader."""


@dataclass(slots=True)
class _Export:
    """A request that may be read."""

    placement: Placement | None = None
    is_open: bool = True
    reading: threading.Lock = field(default_factory=threading.Lock)
    """Held while a thread gathers the request's pages."""


class KVSender(Transfers):
    """Serves reads on its own threads. It implements the scheduler's `Sender`.

    Pages are sent only from a staging buffer, so the model's thread can release them without waiting for the network.
    """

    def __init__(self, plan: Plan, buffers: CacheBuffers, group: Group, device: torch.device) -> None:
        super().__init__(plan, buffers, group, device)
        self._exports: dict[bytes, _Export] = {}
        self._changed = threading.Condition()
        self._listener, host = _listen(plan)
        addresses = group.all_gather_text(msgspec.json.encode((host, self._listener.getsockname()[1])).decode())
        self._addresses = [msgspec.json.decode(each, type=tuple[str, int]) for each in addresses]
        self._threads = ThreadPoolExecutor(_THREADS, "kv-sender")
        threading.Thread(target=self._accept, name="kv-port", daemon=True).start()

    def open(self, request: Request) -> None:
        assert request.handoff is not None
        self._exports[request.handoff.ticket] = _Export()

    def publish(self, request: Request, placement: Placement, cached_tokens: int) -> None:
        assert request.handoff is not None
        with self._changed:
            self._exports[ticket := request.handoff.ticket].placement = placement
            self._changed.notify_all()
        self._events.append(Computed(request.id, Source(ticket, self._addresses, placement.length, cached_tokens)))

    def close(self, request: Request) -> None:
        if request.handoff:
            export = self._exports.pop(request.handoff.ticket)
            with export.reading, self._changed:
                export.is_open = False
                self._changed.notify_all()

    def stop(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._threads.shutdown()
        super().stop()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                self._threads.submit(self._serve, self._listener.accept()[0])
            except OSError:  # The listener has been closed, or the process is out of files.
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        """Answer one read. A reader that is gone needs no answer: its frontend, or ours, fails the request."""
        with connection, suppress(OSError):
            connection.settimeout(self._timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self._send(connection, wire.receive(connection, wire.READ))
            except _Refusal as refusal:
                connection.sendall(frame(wire.Answer(str(refusal))))
            except OSError:
                raise
            except Exception:
                logger.exception("Sending KV failed")

    def _send(self, connection: socket.socket, read: wire.Read) -> None:
        export, placement = self._computed(read)
        if (size := sum(part.size for part in read.parts)) > self._lanes.size:
            raise _Refusal(f"a read of {size:,} bytes is larger than its staging buffer")
        selections = [self._select(part, placement) for part in read.parts]
        with self._lanes.borrow() as lane:
            with export.reading:
                if not export.is_open:
                    raise _Refusal(_GONE)
                lane.gather(selections)
            connection.sendall(frame(wire.Answer()))
            lane.send(connection, size)

    def _computed(self, read: wire.Read) -> tuple[_Export, Placement]:
        """Wait until this rank has computed what a read asks for."""
        if (export := self._exports.get(read.ticket)) is None:
            raise _Refusal(_GONE)
        with self._changed:
            while export.is_open:
                if (placement := export.placement) and placement.length >= read.length:
                    return export, placement
                if not self._changed.wait(self._timeout):
                    raise _Refusal(f"it has not computed {read.length} positions")
        raise _Refusal(_GONE)

    def _select(self, part: wire.Part, placement: Placement) -> Selection:
        """Find a part on this rank. Whatever the reader sent, the result lies within the request's own rows."""
        if (region := self._regions.get(part.region)) is None or region.head_bytes != part.head_bytes:
            raise _Refusal(f"it has no cache {part.region!r} with heads of {part.head_bytes} bytes")
        first, rows = region.rows(placement)
        if not first <= part.first_row <= first + len(rows) - part.rows:
            raise _Refusal(f"the request has no rows {part.first_row} to {part.first_row + part.rows} of {part.region}")
        head = part.first_head * region.heads * self._group.size // part.all_heads - region.heads * self._group.rank
        if not 0 <= head <= region.heads - part.heads:
            raise _Refusal(f"rank {self._group.rank} does not hold those heads of {part.region}")
        return Selection(region.tensor.narrow(2, head, part.heads), rows[part.first_row - first :][: part.rows])


def _listen(plan: Plan) -> tuple[socket.socket, str]:
    """Open the transfer port. Returns it and the host to announce, which is empty on node 0."""
    assert plan.disaggregation is not None
    host = plan.disaggregation.host
    try:
        if plan.node.rank and plan.node.address:
            host = _address_towards(plan.node.address)
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=_BACKLOG), host if plan.node.rank else ""
    except OSError as error:
        raise CoreError(f"cannot open a KV transfer port on {host}: {error}") from error


def _address_towards(node_zero: str) -> str:
    """Return this node's address on the network that it shares with node 0. Connecting a UDP socket sends nothing."""
    host, _, port = node_zero.rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
