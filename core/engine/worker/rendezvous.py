"""Joining the other ranks of a replica on `torch.distributed`."""

import os
from datetime import timedelta
from typing import Any

from torch import distributed

from core.errors import PeerLostError
from core.layers.groups import ALONE, Group, Ranks, TorchGroup
from core.messages import Rendezvous
from core.plan import Layout

# A rank may wait this long for another to download or compile. The supervisors notice a dead one much sooner.
_PATIENCE = timedelta(days=1)


def join(layout: Layout, rank: int, rendezvous: Rendezvous, timeout: float) -> Ranks:
    """Make this rank's process groups. On a GPU, the rank's device must already be the current one.

    The ranks of a single node wait `timeout` seconds for each other. Several nodes have already met by now.
    """
    if layout.collectives == "none":
        return ALONE
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        # A cluster's setting is for traffic between nodes. On one node it would only expose the ranks.
        if rendezvous.interface and (layout.nodes == 1 or variable not in os.environ):
            os.environ[variable] = rendezvous.interface
    try:
        distributed.init_process_group(
            "gloo", store=_store(layout, rank, rendezvous, timeout), rank=rank, world_size=layout.tp, timeout=_PATIENCE
        )
        ways, everyone = layout.attention_tp, list(range(layout.tp))
        attention = [everyone[first : first + ways] for first in range(0, layout.tp, ways)]
        dp_group = [everyone[first::ways] for first in range(ways)]
        cpu_group = TorchGroup(distributed.group.WORLD)
        on_devices = [_own(partition, layout, layout.collectives) for partition in (attention, dp_group)]
        return Ranks(
            cpu_group, on_devices[0], on_devices[1], cpu_group if ways == layout.tp else _own(attention, layout, "gloo")
        )
    except RuntimeError as error:
        raise PeerLostError(f"the ranks could not meet: {error}") from error


def _store(layout: Layout, rank: int, rendezvous: Rendezvous, timeout: float) -> Any:
    stores: Any = distributed  # Its stubs do not export them.
    if rendezvous.file:
        store = stores.FileStore(rendezvous.file, layout.tp)
        # It would give up after 300 s, also when NCCL reads it at the first collective, after the weights have loaded.
        store.set_timeout(_PATIENCE)
        _wait_for_ranks(store, rank, layout.tp, timeout)
        return store
    return stores.TCPStore(
        rendezvous.host,
        rendezvous.port,
        layout.tp,
        is_master=rank == 0,
        timeout=_PATIENCE,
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


def _own(partition: list[list[int]], layout: Layout, backend: str) -> Group:
    """A lone rank has groups only because a backend was named for it, to try its collectives out."""
    if len(partition[0]) == 1 and layout.tp > 1:
        return Group()
    group, _ = distributed.new_subgroups_by_enumeration(partition, timeout=_PATIENCE, backend=backend)
    return TorchGroup(group)
