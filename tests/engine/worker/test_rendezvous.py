"""Tests how long the ranks of one node wait for each other."""

from datetime import timedelta

import pytest

from core.engine.worker import rendezvous
from core.errors import PeerLostError
from core.messages import Rendezvous
from core.plan import Layout


@pytest.fixture
def endpoint(tmp_path):
    return Rendezvous(file=str(tmp_path / "store"), interface=None)


def layout(tp):
    return Layout(tp=tp, ep=1, attention_dp=1, replicas=1, nodes=1, collectives="gloo")


def test_ranks_that_miss_the_dist_timeout_are_named(endpoint):
    with pytest.raises(PeerLostError, match=r"^rank 0, rank 2 did not arrive within 0.01 s \(--dist-timeout\)"):
        rendezvous.join(layout(3), 1, endpoint, 0.01)


def test_after_the_rendezvous_ranks_outwait_a_long_download(endpoint):
    store = rendezvous._store(layout(1), 0, endpoint, 1)
    assert store.timeout >= timedelta(days=1)
