"""Process groups and their collectives. A single rank makes the same calls, which then do nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from core.errors import PeerLostError


class Group:
    """A process group. This base class is the group of one rank, in which every collective returns its input."""

    rank = 0
    size = 1

    @property
    def process_group(self) -> Any:
        """The `torch.distributed.ProcessGroup`, or None if the group has none."""
        return None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Concatenate every rank's `x` along the first axis."""
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, and return this rank's shard of the sum's first axis."""
        return x

    def all_to_all(self, x: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None) -> Tensor:
        """Send each rank its `sent` rows of `x`, and return the `received` rows of each. By default all are equal."""
        return x

    def all_gather_text(self, text: str) -> list[str]:
        """Return every rank's `text`, in rank order. The group must be one of CPU tensors."""
        own = text.encode(errors="replace")
        if not (longest := int(self.all_gather(torch.tensor([len(own)])).max())):
            return [""] * self.size
        padded = torch.frombuffer(bytearray(own.ljust(longest, b"\0")), dtype=torch.uint8)
        return [row.tobytes().rstrip(b"\0").decode() for row in self.all_gather(padded[None]).numpy()]

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with the first rank's, in place."""
        return x

    def send(self, x: Tensor, rank: int) -> Callable[[], None]:
        """Start sending `x` to another rank. Returns a function that waits until `x` may be overwritten."""
        raise NotImplementedError("a group of one rank has no other")

    def receive(self, x: Tensor, rank: int) -> None:
        """Overwrite `x` with the oldest tensor that `rank` has sent to this one. NCCL only queues that."""
        raise NotImplementedError("a group of one rank has no other")

    def unanimous(self, votes: list[bool]) -> list[bool]:
        """Return, for each vote, whether it is True on every rank. The group must be one of CPU tensors."""
        if votes and self.size > 1:
            votes = self.all_gather(torch.tensor([votes], dtype=torch.uint8)).all(dim=0).bool().tolist()
        return votes


class TorchGroup(Group):
    """A `torch.distributed` process group. A failed collective raises `PeerLostError`."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()

    @property
    def process_group(self) -> Any:
        return self._group

    def all_reduce(self, x: Tensor) -> Tensor:
        self._call(distributed.all_reduce, x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty((self.size * len(x), *x.shape[1:]))
        self._call(_ALL_GATHER, out, x.contiguous())
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty((len(x) // self.size, *x.shape[1:]))
        self._call(_REDUCE_SCATTER, out, x)
        return out

    def all_to_all(self, x: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None) -> Tensor:
        out = x.new_empty((len(x) if received is None else sum(received), *x.shape[1:]))
        self._call(
            distributed.all_to_all_single, out, x.contiguous(), output_split_sizes=received, input_split_sizes=sent
        )
        return out

    def broadcast(self, x: Tensor) -> Tensor:
        self._call(distributed.broadcast, x, group_src=0)
        return x

    def send(self, x: Tensor, rank: int) -> Callable[[], None]:
        work = _or_peer_lost(distributed.isend, x, group=self._group, group_dst=rank)
        return partial(_or_peer_lost, work.wait)

    def receive(self, x: Tensor, rank: int) -> None:
        self._call(distributed.recv, x, group_src=rank)

    def _call(self, collective: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> None:
        _or_peer_lost(collective, *tensors, group=self._group, **keywords)


def _or_peer_lost(collective: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> Any:
    try:
        return collective(*tensors, **keywords)
    except RuntimeError as error:
        raise PeerLostError(f"a collective failed: {error}") from error


# torch 2.13 renamed these two.
_ALL_GATHER = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class RankOrderGroup(Group):
    """Wraps a process group, and sums in rank order, by gathering every rank's tensor.

    A library's all-reduce adds each part of a tensor in another order, so a token's sum would depend on its place.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.rank, self.size = group.rank, group.size

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.copy_(_sum_in_order(self._group.all_gather(x[None])))

    def all_gather(self, x: Tensor) -> Tensor:
        return self._group.all_gather(x)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return _sum_in_order(self._group.all_gather(x[None]).chunk(self.size, dim=1)[self.rank]).to(x.dtype)

    def broadcast(self, x: Tensor) -> Tensor:
        return self._group.broadcast(x)


def _sum_in_order(terms: Tensor) -> Tensor:
    total = terms[0].float()
    for term in terms[1:]:
        total += term
    return total


@dataclass(frozen=True, slots=True)
class PipelineGroups:
    """The further process groups of a rank in a pipeline."""

    stages: Group
    """The ranks that have this one's TP rank, one in each stage. They pass activations on."""
    stages_cpu_group: Group
    """The same ranks as `stages`, for tensors in host memory."""
    tp_cpu_group: Group
    """All the ranks of this stage."""
    attention_cpu_group: Group
    """The same ranks as `Ranks.attention`, which are all in this stage."""


@dataclass(frozen=True, slots=True)
class Ranks:
    """The process groups that one rank belongs to."""

    cpu_group: Group
    """The CPU group: all ranks of the replica, for tensors in host memory."""
    attention: Group
    """The DP-attention group: the ranks that run the same requests, and shard the heads, dense layers and vocabulary.
    """
    dp_group: Group
    """The DP group: one rank of each DP-attention group. They gather their tokens for the routed experts."""
    attention_cpu_group: Group
    """The ranks that run the same requests, for tensors in host memory: `attention`, in every pipeline stage."""
    tp_group: Group
    """All the ranks of this pipeline stage, among which a dispatcher sends tokens to their experts."""
    pipeline: PipelineGroups | None = None

    @property
    def stage(self) -> int:
        """The number of this rank's pipeline stage."""
        return self.pipeline.stages.rank if self.pipeline else 0

    @property
    def tp_cpu_group(self) -> Group:
        """The ranks that shard the same layers as this one, for tensors in host memory."""
        return self.pipeline.tp_cpu_group if self.pipeline else self.cpu_group

    def batch_invariant(self) -> "Ranks":
        """Return these groups with sums that round every token alike. A sum of two terms has only one order."""
        attention, dp = (RankOrderGroup(each) if each.size > 2 else each for each in (self.attention, self.dp_group))
        return replace(self, attention=attention, dp_group=dp)


ALONE = Ranks(Group(), Group(), Group(), Group(), Group())
"""The process groups of a replica that has a single rank."""
