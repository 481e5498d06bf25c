"""Runs two real NIXL agents against each other, over the loopback interface."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("nixl")

from core.testing import assert_verified
from core_kv_nixl.transport import NixlTransport

SIZE = 2**20


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    pair = [NixlTransport(torch.zeros(SIZE, dtype=torch.uint8)) for _ in range(2)]
    yield pair
    for each in pair:
        each.close()


@pytest.fixture
def sockets():
    near, far = socket.socketpair()
    with near, far:
        near.settimeout(60)
        far.settimeout(60)
        yield near, far


@pytest.mark.skipif(torch.cuda.is_available(), reason="UCX is limited to TCP here, which cannot reach GPU memory")
@pytest.mark.usefixtures("ends")
def test_it_passes_core_verify():
    assert_verified("transfer:nixl")


def test_exactly_the_bytes_asked_for_arrive(ends, sockets):
    sender, receiver = ends
    with ThreadPoolExecutor(1) as thread:
        for size in (SIZE, 1, 70_001):
            sender.buffer.random_(1, 256)
            receiver.buffer.zero_()
            sent = thread.submit(sender.send, sockets[0], size)
            receiver.receive(sockets[1], size)
            sent.result()
            assert torch.equal(receiver.buffer[:size], sender.buffer[:size])
            assert not receiver.buffer[size:].any()


def test_a_read_fails_if_the_sender_has_given_up_and_may_have_reused_its_buffer(ends, sockets):
    sender, receiver = ends
    sockets[0].settimeout(0.01)
    with pytest.raises(TimeoutError):
        sender.send(sockets[0], SIZE)
    sockets[0].close()
    with pytest.raises(OSError):
        receiver.receive(sockets[1], SIZE)


@pytest.mark.parametrize("metadata", [b"", b"not metadata" * 20])
def test_metadata_that_is_not_nixls_is_refused(metadata, ends, sockets):
    sockets[0].sendall(struct.pack("!QII", 4096, 2**32 - 1, len(metadata)) + metadata)
    with pytest.raises(OSError, match="NIXL failed"):
        ends[1].receive(sockets[1], SIZE)
