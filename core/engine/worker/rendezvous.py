"""The rendezvous of a replica's ranks on `torch.distributed`, and the process groups that they form."""

import math
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
from torch import distributed

from core.errors import PeerLostError
from core.layers.groups import ALONE, Group, PipelineGroups, Ranks, TorchGroup
from core.messages import Rendezvous
from core.plan import Layout

# A rank may wait this long for another to download or compile. The supervisors notice a dead one much sooner.
_TIMEOUT = timedelta(days=1)


def join(layout: Layout, rank: int, rendezvous: Rendezvous, timeout: float) -> Ranks:
    """Join the other ranks, and make this rank's process groups. On a GPU, its device must already be current.

    The ranks of a single node wait `timeout` seconds for each other. Several nodes have had their own rendezvous.
    """
    if layout.collectives == "none":
        return ALONE
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        # A cluster's setting is for traffic between nodes. On one node it would only expose the ranks.
        if rendezvous.interface and (layout.nodes == 1 or variable not in os.environ):
            os.environ[variable] = rendezvous.interface
    try:
        store = _store(layout, rank, rendezvous, timeout)
        distributed.init_process_group(
            "gloo", store=store, rank=rank, world_size=layout.replica_ranks, timeout=_TIMEOUT
        )
        return form_groups(layout, TorchGroup(distributed.group.WORLD), partial(_own_group, layout))
    except RuntimeError as error:
        raise PeerLostError(f"the ranks could not complete their rendezvous: {error}") from error


def form_groups(layout: Layout, cpu_group: Group, own_group: Callable[[list[list[int]], str], Group]) -> Ranks:
    """Make a rank's process groups. `own_group` takes a partition of all ranks and a backend, and returns its part."""
    sizes = {"stage": layout.pp, "dp": layout.attention_dp, "attention": layout.attention_tp}
    numbers = np.arange(layout.replica_ranks).reshape(*sizes.values())

    def along(*axes: str, backend: str = "gloo") -> Group:
        """Return the group of the ranks that differ from this one only along these axes."""
        varying = [list(sizes).index(axis) for axis in axes]
        parts = np.moveaxis(numbers, varying, range(-len(axes), 0)).reshape(-1, math.prod(sizes[a] for a in axes))
        return own_group(parts.tolist(), backend)

    attention, dp_group = (along(axis, backend=layout.collectives) for axis in ("attention", "dp"))
    spanning = [each for each in (attention, dp_group) if each.size == layout.tp]
    tp_group = spanning[0] if spanning else along("dp", "attention", backend=layout.collectives)
    attention_cpu_group = along("stage", "attention") if layout.attention_dp > 1 else cpu_group
    if layout.pp == 1:
        return Ranks(cpu_group, attention, dp_group, attention_cpu_group, tp_group)
    stages, tp_cpu_group = along("stage", backend=layout.collectives), along("dp", "attention")
    in_stage = along("attention") if layout.attention_dp > 1 else tp_cpu_group
    pipeline = PipelineGroups(stages, along("stage"), tp_cpu_group, in_stage)
    return Ranks(cpu_group, attention, dp_group, attention_cpu_group, tp_group, pipeline)


def _store(layout: Layout, rank: int, rendezvous: Rendezvous, timeout: float) -> Any:
    stores: Any = distributed  # Its stubs do not export them.
    if rendezvous.file:
        store = stores.FileStore(rendezvous.file, layout.replica_ranks)
        # The store's default is 300 s, even when NCCL reads it at the first collective, after the weights load.
        store.set_timeout(_TIMEOUT)
        _wait_for_ranks(store, rank, layout.replica_ranks, timeout)
        return store
    return stores.TCPStore(
        rendezvous.host,
        rendezvous.port,
        layout.replica_ranks,
        is_master=rank == 0,
        timeout=_TIMEOUT,
        master_listen_fd=rendezvous.listener,
    )


def _wait_for_ranks(store: Any, rank: int, count: int, timeout: float) -> None:
    keys = [f"arrived/{each}" for each in range(count)]
    store.set(keys[rank], "")
    try:
        store.wait(keys, timedelta(seconds=timeout))
    except RuntimeError as error:
        if absent := [f"rank {each}" for each, key in enumerate(keys) if not store.check([key])]:
            raise PeerLostError(f"{', '.join(absent)} did not arrive within {timeout:g} s (--dist-timeout)") from error


def _own_group(layout: Layout, partition: list[list[int]], backend: str) -> Group:
    """Create a process group for each part of `partition`, and return the one that holds this rank.

    A one-rank group is a no-op, unless it is the whole replica: then a backend was named in order to try it out.
    """
    if len(partition[0]) == 1 and layout.replica_ranks > 1:
        return Group()
    group, _ = distributed.new_subgroups_by_enumeration(partition, timeout=_TIMEOUT, backend=backend)
    return TorchGroup(group)
