"""Reads a request's KV from a prefill worker's ranks into this decode rank's pages."""

import logging
import socket
import struct
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import compress

import torch

from core.engine.cache.placement import Placement
from core.engine.disaggregation import wire
from core.engine.disaggregation.lanes import LANES, STAGING_BYTES, Selection
from core.engine.disaggregation.regions import sources_of
from core.engine.disaggregation.transfers import BRIEF_WAIT_S, Transfers
from core.engine.runner.buffers import CacheBuffers
from core.layers.groups import Group
from core.messages import Request
from core.messages.frames import cause, frame
from core.messages.handoff import Fetch, Received, Reserved, Source
from core.plan import Plan

logger = logging.getLogger(__name__)

_PATIENCE = 3
"""A read's timeout, in multiples of the plan's. The prefill rank may first have to give up on stalled readers."""
_NO_LINGER = struct.pack("ii", 1, 0)

_Piece = list[tuple[wire.Part, Selection]]


@dataclass(slots=True)
class _Import:
    """A request whose KV is on its way."""

    placement: Placement
    fetched_pages: int
    """How many leading full-attention pages need no more reads."""
    length: int = 0
    cached_tokens: int = 0
    reads: list[Future[None]] = field(default_factory=list)
    failure: str = ""
    """Why no more is to be written: a read has failed, or the request has ended."""
    writing: threading.Lock = field(default_factory=threading.Lock)
    """Held while a thread writes to the request's pages."""
    connections: set[socket.socket] = field(default_factory=set)


class KVReceiver(Transfers):
    """Runs reads on its own threads. It implements the scheduler's `Receiver`.

    Bytes reach the pages only from a staging buffer, by a thread that `close` can stop. So a prefill worker that is
    late or confused can never write to a page that another request has been given.
    """

    def __init__(self, plan: Plan, buffers: CacheBuffers, group: Group, device: torch.device) -> None:
        super().__init__(plan, buffers, group, device)
        self._page_size = plan.kv.page_size
        self._on_gpu = device.type == "cuda"
        self._imports: dict[int, _Import] = {}
        self._finishing: dict[int, _Import] = {}
        """The imports whose last reads have been started. They are the same on every rank."""
        self._threads = ThreadPoolExecutor(LANES, "kv-receiver")

    def open(self, request: Request, placement: Placement | None) -> None:
        if placement:
            self._imports[request.id] = _Import(placement, placement.shared_pages)
        self._events.append(Reserved(request.id) if placement else Received(request.id))

    def fetch(self, command: Fetch) -> None:
        source, own = command.source, self._imports.get(command.id)
        if own is None or (placement := own.placement.partial(source.length, self._page_size)).length <= own.length:
            return
        # Steps in flight may still use these pages for their last owner, or be about to zero them.
        launched = torch.cuda.current_stream().record_event() if self._on_gpu else None
        for rank, parts in self._parts(placement, own.fetched_pages, len(source.ranks)).items():
            for piece in _pieces(parts):
                own.reads.append(self._threads.submit(self._try_read, own, source, rank, piece, launched))
        own.length, own.cached_tokens = placement.length, min(source.cached_tokens, placement.length)
        own.fetched_pages = max(own.fetched_pages, len(placement.pages))
        if own.length == own.placement.length:
            self._finishing[command.id] = own

    def arrivals(self) -> Iterator[tuple[int, int]]:
        done = [all(read.done() for read in each.reads) for each in self._finishing.values()]
        for request_id in list(compress(self._finishing, self._group.unanimous(done))):
            own = self._finishing.pop(request_id)
            del self._imports[request_id]
            failure = next(filter(None, self._group.all_gather_text(own.failure)), None)
            self._events.append(Received(request_id, failure))
            if not failure:
                yield request_id, own.cached_tokens

    def close(self, request: Request) -> None:
        if own := self._imports.pop(request.id, None):
            self._finishing.pop(request.id, None)
            with own.writing:
                own.failure = "the request has ended"
                for connection in own.connections:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
            self._events.append(Received(request.id))

    def wait_briefly(self) -> None:
        if reads := [read for each in self._finishing.values() for read in each.reads if not read.done()]:
            wait(reads, 0 if self._events else BRIEF_WAIT_S, FIRST_COMPLETED)
        elif not self._finishing:
            super().wait_briefly()

    def stop(self) -> None:
        self._threads.shutdown()
        super().stop()

    def _parts(self, placement: Placement, fetched_pages: int, source_ranks: int) -> dict[int, _Piece]:
        """List what is new in `placement`, by the prefill rank that holds it. No part is larger than a read."""
        group, by_rank = self._group, defaultdict[int, _Piece](list)
        for region in self._regions.values():
            first, rows = region.rows(placement)
            skipped = fetched_pages if region.addressing == "full" else 0
            for rank, heads in sources_of(region.heads, group.rank, group.size, source_ranks):
                tensor = region.tensor.narrow(2, heads.start, len(heads))
                place = region.heads * group.rank + heads.start, region.heads * group.size, len(heads)
                most = max(STAGING_BYTES // (len(heads) * region.head_bytes), 1)
                for start in range(skipped, len(rows), most):
                    own = rows[start : start + most]
                    part = wire.Part(region.name, first + start, len(own), *place, region.head_bytes)
                    by_rank[rank].append((part, Selection(tensor, own)))
        return by_rank

    def _try_read(
        self, own: _Import, source: Source, rank: int, piece: _Piece, launched: torch.cuda.Event | None
    ) -> None:
        try:
            if not own.failure:
                self._read(own, source, rank, piece, launched)
        except Exception as error:
            if not isinstance(error, OSError | UnicodeError):
                logger.exception("Receiving KV failed")
            own.failure = own.failure or f"its rank {rank} could not be read: {cause(error)}"

    def _read(self, own: _Import, source: Source, rank: int, piece: _Piece, launched: torch.cuda.Event | None) -> None:
        parts, selections = [part for part, _ in piece], [selection for _, selection in piece]
        with self._lanes.borrow() as lane:
            with self._connected(own, source.ranks[rank]) as connection:
                connection.sendall(frame(wire.Read(source.ticket, source.length, parts)))
                if refusal := wire.receive(connection, wire.ANSWER).refusal:
                    raise OSError(refusal)
                lane.receive(connection, sum(part.size for part in parts))
            if launched:
                launched.synchronize()  # Not under the lock, for which the model's thread may be waiting.
            with own.writing:
                if not own.failure:
                    lane.scatter(selections)

    @contextmanager
    def _connected(self, own: _Import, address: tuple[str, int]) -> Iterator[socket.socket]:
        """Open a connection that `close` can break."""
        with socket.create_connection(address, self._timeout) as connection:
            connection.settimeout(_PATIENCE * self._timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Without this, each closed connection would keep one of the host's ports for a minute.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            with own.writing:
                if own.failure:
                    raise ConnectionAbortedError
                own.connections.add(connection)
            try:
                yield connection
            finally:
                with own.writing:
                    own.connections.remove(connection)


def _pieces(parts: Iterable[tuple[wire.Part, Selection]]) -> list[_Piece]:
    """Pack parts, in order, into reads of at most `STAGING_BYTES`."""
    pieces: list[_Piece] = []
    room = 0
    for part, selection in parts:
        if part.size > room:
            pieces.append([])
            room = STAGING_BYTES
        pieces[-1].append((part, selection))
        room -= part.size
    return pieces
