"""The operations of a graph other than ATen's, and the records that they take.

Those with a body define what they compute. The others stand for an input or for one of core's layers, which `modules`
supplies.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from core.api.models import AttentionSite, Matrix, Router
from core.models.fallback.graph import Node


@dataclass(frozen=True, slots=True)
class Placeholder:
    """An operation that only the engine can run."""

    name: str

    def __call__(self, *_: Any) -> NoReturn:
        raise NotImplementedError(f"{self.name} has no value outside the engine")


tokens = Placeholder("tokens")
"""`tokens()`: the step's token ids, `[tokens]`."""
positions = Placeholder("positions")
"""`positions()`: each token's position in its own sequence, `[tokens]`."""
weight = Placeholder("weight")
"""`weight(name)`: a tensor of the checkpoint."""
table = Placeholder("table")
"""`table(x)`: `x`, which depends on no token's id, for one sequence of the longest length."""
mask = Placeholder("mask")
"""`mask(window)`: a causal attention mask."""
embedding = Placeholder("embedding")
"""`embedding(ids, name, table_shape, shape)`: a lookup in a token embedding, which is sharded by vocabulary."""
linear = Placeholder("linear")
"""`linear(x, Linear)`: a linear site, applied to the last axis."""
attention = Placeholder("attention")
"""`attention(q, k, v, Attention)`: takes `[1, heads, tokens, dim]`, and returns `[1, tokens, heads, dim]`."""
fused_attention = Placeholder("fused_attention")
"""`fused_attention(qkv, Attention)`: QK norm, RoPE and `attention`, on the output of a QKV projection."""
local_heads = Placeholder("local_heads")
"""`local_heads(x)`: this rank's heads of `[1, heads, tokens, dim]`."""
all_heads = Placeholder("all_heads")
"""`all_heads(x)`: every rank's heads of `[1, tokens, heads, dim]`."""
experts = Placeholder("experts")
"""`experts(x, ids, weights, Experts)`: an MoE site. Without `ids` and `weights`, it does its own routing."""
add_norm = Placeholder("add_norm")
"""`add_norm(update, residual, Norm)`: adds `update` to `residual` in place, and returns the sum and its RMS norm."""


@dataclass(eq=False, slots=True)
class Linear:
    """A linear site."""

    name: str
    matrix: Matrix
    bias: bool


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm, whose weight is the tensor `name.weight` plus `offset`."""

    name: str
    width: int
    eps: float
    offset: float


@dataclass(eq=False, slots=True)
class Attention:
    """An attention site and, once core applies its RoPE, what that takes."""

    site: AttentionSite
    cos_sin: tuple[Node, ...] = ()
    """The cosines and the sines, as functions of `positions`. The first `rotated / 2` of each token's are used."""
    norms: tuple[Norm, ...] = ()
    """The norms of the query heads and of the key heads, if there are any."""

    @property
    def rotated(self) -> int:
        return self.site.rotary_dim or self.site.head_dim


@dataclass(eq=False, slots=True)
class Experts:
    """An MoE site of SwiGLU experts."""

    name: str
    count: int
    hidden: int
    width: int
    router: Router
    router_tensors: dict[str, Node] = field(default_factory=dict)


def constant(value: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that the model computes from its config, such as RoPE's frequencies."""
    return value.to(device, dtype)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def reshape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.reshape(shape)


def expand(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.expand(shape)


def pick(results: tuple[Tensor, ...], index: int) -> Tensor:
    return results[index]


def section(x: Tensor, sizes: tuple[int, ...], index: int) -> Tensor:
    """The output of one of the modules that a linear site merges."""
    return x.narrow(-1, sum(sizes[:index]), sizes[index])


def rms_norm(x: Tensor, stored: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, stored.shape, stored + norm.offset, norm.eps)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def gelu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh") * up


RELABELLING = (cast, reshape)
"""The operations that keep a tensor's values and their order."""
