"""How ranks are laid out over GPUs and nodes."""

from typing import Literal

from msgspec import Struct

from core.plan.memory import KVCost


class Layout(Struct, frozen=True, kw_only=True):
    """The parallel sizes. Each pipeline stage, DP-attention group and expert group has consecutive ranks."""

    tp: int
    """The tensor-parallel size: the number of ranks in one pipeline stage, over all nodes."""
    ep: int
    """The expert-parallel size: the number of groups of ranks among which the experts are divided."""
    attention_dp: int
    """The number of DP-attention groups in one replica."""
    replicas: int
    nodes: int
    collectives: Literal["none", "gloo", "nccl"]
    pp: int = 1
    """The pipeline-parallel size: the number of stages in one replica."""

    @property
    def replica_ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.tp * self.pp

    @property
    def attention_tp(self) -> int:
        """The number of ranks in one DP-attention group."""
        return self.tp // self.attention_dp

    @property
    def experts_tp(self) -> int:
        """The number of ranks over which each expert is sharded."""
        return self.tp // self.ep

    @property
    def ranks(self) -> int:
        """The number of ranks in all replicas together."""
        return self.replica_ranks * self.replicas

    @property
    def local_ranks(self) -> int:
        """The number of ranks on each node."""
        return self.ranks // self.nodes


class NodePlan(Struct, frozen=True, kw_only=True):
    """The settings that may differ from node to node. `rank` is this node's number."""

    rank: int
    address: str | None
    """The rendezvous address on node 0, as `host:port`."""
    timeout: int
    first_gpu: int
    gpu_step: int


class StagePlan(Struct, frozen=True, kw_only=True):
    """One pipeline stage: its layers, and the bytes that they take on each of its ranks."""

    start: int
    stop: int
    weights: int
    """As in `MemoryPlan`, so the LoRA slots are included."""
    lora: int
    reserve: int
    kv: KVCost

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)
