"""How ranks are laid out over GPUs and nodes."""

from typing import Literal

from msgspec import Struct


class Layout(Struct, frozen=True, kw_only=True):
    """Within a replica, the ranks of an attention group are neighbours, and so are those of an expert group."""

    tp: int
    """The ranks of one replica, over all nodes."""
    ep: int
    attention_dp: int
    replicas: int
    nodes: int
    collectives: Literal["none", "gloo", "nccl"]

    @property
    def attention_tp(self) -> int:
        return self.tp // self.attention_dp

    @property
    def experts_tp(self) -> int:
        return self.tp // self.ep

    @property
    def ranks(self) -> int:
        return self.tp * self.replicas

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.nodes


class NodePlan(Struct, frozen=True, kw_only=True):
    """What may differ from node to node."""

    rank: int
    address: str | None
    """Node 0's, as `host:port`."""
    timeout: int
    first_gpu: int
    gpu_step: int
