"""Verify a transfer backend: copy between its transports over loopback, and break the connection under them."""

import multiprocessing
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from core.api import Library, TransferBackend, Transport
from core.engine.disaggregation.lanes import LANES, STAGING_BYTES
from core.planning.solve.backends.matching import unmet_requirements
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.reports import Claim, Failure, OfferReport, Report
from core.utils.daemon import in_daemon_thread

_SUMMARY = "copies between staging buffers, over loopback"
_PATIENCE_S = 30
"""How long a call may take before it counts as hung."""
_SHORT_TIMEOUT_S = 0.1
_ODD_SIZE = 70_001


def verify_transfer(machine: Machine, backend: TransferBackend, isolated: bool, deadline: float | None) -> Report:
    """Run a transfer backend's checks. If `isolated`, they get a process of their own, so that a crash only fails."""
    name, finished = f"transfer:{backend.name}", deadline is None or time.monotonic() < deadline
    command = f"core verify {name}{'' if machine.has_gpu else ' --device cpu'}"
    arguments = backend.factory, machine.context("float32", {}).device, command
    if unmet := [f"it {each.text}" for each in unmet_requirements(backend.requires, machine.host)]:
        return Report(name, str(machine), {}, [OfferReport(1, _SUMMARY, "; ".join(unmet))], True)
    if machine.interprets or not finished:
        offer = OfferReport(1, _SUMMARY, "it has no kernel to interpret" if finished else "time ran out")
    elif isolated:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                offer = process.submit(_run_checks, *arguments).result()
            except BrokenProcessPool:
                offer = OfferReport(1, _SUMMARY, failures=[Failure("copying", "its process ended", command)])
    else:
        offer = _run_checks(*arguments)
    libraries = machine.host.versions_of(each.name for each in backend.requires if isinstance(each, Library))
    return Report(name, str(machine), libraries, [offer], finished)


def _run_checks(factory: str, device: torch.device, command: str) -> OfferReport:
    """Run the checks in turn, and stop at the first that fails, since it may have left a call running."""
    claims: list[Claim] = []
    for name, check in _CHECKS.items():
        try:
            with closing(_Ends(factory, device)) as ends:
                check(ends)
        except Exception as error:
            message = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            failure = Failure(name, message, command)
            return OfferReport(1, _SUMMARY, claims=[*claims, Claim(name, "failed")], failures=[failure])
        claims.append(Claim(name, "passed"))
    return OfferReport(1, _SUMMARY, passed=1, claims=claims)


class _Ends:
    """Makes the transports of one check, and closes those that are left when it ends."""

    def __init__(self, factory: str, device: torch.device) -> None:
        self._factory, self._device = resolve_name(factory), device
        self._open: list[Transport] = []

    def close(self) -> None:
        for each in self._open:
            each.close()

    def new(self, buffer: Tensor | None = None) -> Transport:
        if buffer is None:
            buffer = torch.zeros(STAGING_BYTES, dtype=torch.uint8, device=self._device)
        self._open.append(self._factory(buffer))
        return self._open[-1]

    def renewed(self, transport: Transport) -> Transport:
        """Close a transport and make another on its buffer, as the engine does after an error."""
        buffer = transport.buffer
        self._open.remove(transport)
        transport.close()
        return self.new(buffer)


def _exact_bytes(ends: _Ends) -> None:
    sender, receiver = ends.new(), ends.new()
    for size in (_ODD_SIZE, 1, STAGING_BYTES, _ODD_SIZE):
        _copy(sender, receiver, size)


def _many_pairs(ends: _Ends) -> None:
    senders, receivers = ([ends.new() for _ in range(LANES)] for _ in range(2))
    for _ in range(2):
        copies = [_start(_copy, *pair, _ODD_SIZE) for pair in zip(senders, receivers, strict=True)]
        wait(copies)
        for each in copies:
            each.result()
        receivers.reverse()


def _failing_peer(hangs_up: bool, ends: _Ends) -> None:
    when = "the other end hangs up" if hangs_up else "the other end is silent for the connection's timeout"
    pair = {"send": ends.new(), "receive": ends.new()}
    for method, transport in pair.items():
        with _connected(_PATIENCE_S if hangs_up else _SHORT_TIMEOUT_S) as (own, other):
            if hangs_up:
                other.close()
            # The kernel's socket buffers hold less than this, so no `send` can finish alone.
            call = _start(getattr(transport, method), own, STAGING_BYTES)
            error = _finished(call, f"{method} hangs when {when}").exception()
        if not isinstance(error, OSError):
            outcome = f"raised {error!r}" if error else "returned"
            raise AssertionError(f"{method} must raise OSError when {when}, but it {outcome}")
    _copy(ends.renewed(pair["send"]), ends.renewed(pair["receive"]), _ODD_SIZE)


_CHECKS: dict[str, Callable[[_Ends], None]] = {
    "the bytes arrive": _exact_bytes,
    f"{LANES} copies at once, with changing partners": _many_pairs,
    "the other end hangs up": partial(_failing_peer, True),
    "the other end is silent": partial(_failing_peer, False),
}


def _copy(sender: Transport, receiver: Transport, size: int) -> None:
    """Copy random bytes. Each end goes on to use its buffer as soon as its call returns, as the engine's do."""
    expected = torch.empty(-(-size // 8), dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)[:size]
    sender.buffer[:size].copy_(expected)
    receiver.buffer[:size].copy_(~expected)

    def send(connection: socket.socket) -> None:
        sender.send(connection, size)
        sender.buffer[:size].zero_()

    def receive(connection: socket.socket) -> Tensor:
        receiver.receive(connection, size)
        return receiver.buffer[:size].to("cpu", copy=True)

    with _connected(_PATIENCE_S) as (near, far):
        sent = _start(send, near)
        wait([sent], timeout=0.02)  # A `send` that returns too soon has then had its buffer overwritten.
        received = _finished(_start(receive, far), "receive hangs").result()
        _finished(sent, "send hangs").result()
    if not torch.equal(received, expected):
        wrong = received != expected
        where = f"{int(wrong.sum()):,} of {size:,} bytes are wrong, from offset {int(wrong.byte().argmax()):,}"
        cause = "" if received.any() else ": send returned before they had left its buffer"
        raise AssertionError(where + cause)


@contextmanager
def _connected(timeout: float) -> Iterator[tuple[socket.socket, socket.socket]]:
    """Yield both ends of a new TCP connection. Leaving wakes any call that still waits on one."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname(), _PATIENCE_S), listener.accept()[0]
    for each in pair:
        each.settimeout(timeout)
    try:
        yield pair
    finally:
        for each in pair:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def _start(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Start a call that may hang, in inference mode."""
    return in_daemon_thread(torch.inference_mode()(lambda: function(*arguments)))


def _finished(call: Future[Any], complaint: str) -> Future[Any]:
    if not wait([call], _PATIENCE_S).done:
        raise AssertionError(complaint)
    return call
