"""The ranks that a layer exchanges tensors with. A rank that is alone goes through the same calls, at no cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributed

from core.errors import PeerLostError


class Group:
    """A rank by itself."""

    rank = 0
    size = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, in place."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Everyone's, joined along the first axis."""
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's share of the sum's first axis."""
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's, in place."""
        return x


class TorchGroup(Group):
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()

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

    def broadcast(self, x: Tensor) -> Tensor:
        self._call(distributed.broadcast, x, group_src=0)
        return x

    def _call(self, collective: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> None:
        try:
            collective(*tensors, group=self._group, **keywords)
        except RuntimeError as error:
            raise PeerLostError(f"a collective failed: {error}") from error


# torch 2.13 renamed these two.
_ALL_GATHER = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


@dataclass(frozen=True, slots=True)
class Ranks:
    cpu_group: Group
    """All ranks of the replica, for tensors in host memory."""
    attention: Group
    """Those that run the same requests, each with a share of the heads, the dense layers and the vocabulary."""
    dp_group: Group
    """One from each attention group. They pool their tokens for the routed experts, which span all ranks."""
    attention_cpu_group: Group
    """The same ranks as `attention`, for tensors in host memory."""


ALONE = Ranks(Group(), Group(), Group(), Group())
