"""The compile-time constants that all the recurrent kernels share."""

from dataclasses import dataclass
from typing import Self

from core.api import RecurrentNeed
from core.backends.triton.attention.tiling import block

VECTOR = 8
"""The elements in 16 bytes of a 16-bit dtype. Kernels take wide strides in this unit, so their loads are vectorized."""


@dataclass(frozen=True, slots=True)
class Shape:
    """A layer's variant and sizes, which a kernel takes as one `tl.constexpr`. Most are those of `RecurrentNeed`."""

    is_delta: bool
    key_heads: int
    group_size: int
    heads: int
    key_dim: int
    key_block: int
    """`key_dim`, rounded up to a size that a tile can have."""
    value_dim: int
    channels: int
    q_start: int
    """The first of the convolution's channels that hold queries, as `k_start` and `v_start` are for keys and values."""
    k_start: int
    v_start: int
    conv_width: int
    conv_bias: bool
    ring_size: int
    draft_tokens: int
    silu_gate: bool
    norm_eps: float
    vector: int = VECTOR

    @classmethod
    def of(cls, need: RecurrentNeed) -> Self:
        is_delta = need.variant == "gated_delta"
        keys, values = need.key_heads * need.key_dim, need.heads * need.value_dim
        return cls(
            is_delta=is_delta,
            key_heads=need.key_heads,
            group_size=need.group_size,
            heads=need.heads,
            key_dim=need.key_dim,
            key_block=block(need.key_dim),
            value_dim=need.value_dim,
            channels=need.channels,
            q_start=0 if is_delta else values + keys,
            k_start=keys if is_delta else values,
            v_start=2 * keys if is_delta else 0,
            conv_width=need.conv_width,
            conv_bias=need.conv_bias,
            ring_size=need.ring_size,
            draft_tokens=need.draft_tokens,
            silu_gate=need.output_gate == "silu",
            norm_eps=need.norm_eps,
        )
