"""The rendezvous of a replica's ranks on `torch.distributed`, and the process groups that they form."""

import os
from datetime import timedelta
from typing import Any

from torch import distributed

from core.errors import PeerLostError
from core.layers.groups import ALONE, Group, Ranks, TorchGroup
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
        distributed.init_process_group(
            "gloo", store=_store(layout, rank, rendezvous, timeout), rank=rank, world_size=layout.tp, timeout=_TIMEOUT
        )
        attention_tp, everyone = layout.attention_tp, list(range(layout.tp))
        attention = [everyone[first : first + attention_tp] for first in range(0, layout.tp, attention_tp)]
        dp_group = [everyone[first::attention_tp] for first in range(attention_tp)]
        cpu_group = TorchGroup(distributed.group.WORLD)
        on_devices = [_own_group(partition, layout, layout.collectives) for partition in (attention, dp_group)]
        attention_cpu_group = cpu_group if attention_tp == layout.tp else _own_group(attention, layout, "gloo")
        return Ranks(cpu_group, on_devices[0], on_devices[1], attention_cpu_group)
    except RuntimeError as error:
        raise PeerLostError(f"the ranks could not complete their rendezvous: {error}") from error


def _store(layout: Layout, rank: int, rendezvous: Rendezvous, timeout: float) -> Any:
    stores: Any = distributed  # Its stubs do not export them.
    if rendezvous.file:
        store = stores.FileStore(rendezvous.file, layout.tp)
        # The store's default is 300 s, even when NCCL reads it at the first collective, after the weights load.
        store.set_timeout(_TIMEOUT)
        _wait_for_ranks(store, rank, layout.tp, timeout)
        return store
    return stores.TCPStore(
        rendezvous.host,
        rendezvous.port,
        layout.tp,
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


def _own_group(partition: list[list[int]], layout: Layout, backend: str) -> Group:
    """Create a process group for each part of `partition`, and return the one that holds this rank.

    A one-rank group is a no-op, unless TP is 1: then a backend was named in order to try its collectives out.
    """
    if len(partition[0]) == 1 and layout.tp > 1:
        return Group()
    group, _ = distributed.new_subgroups_by_enumeration(partition, timeout=_TIMEOUT, backend=backend)
    return TorchGroup(group)
