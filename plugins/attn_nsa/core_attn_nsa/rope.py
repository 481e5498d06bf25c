"""The two RoPE styles of sparse MLA, in PyTorch. `angles` holds cosines then sines, and broadcasts against `x`."""

import torch
from torch import Tensor

from core.api import IndexRope


def rotate_neighbours(x: Tensor, angles: Tensor) -> Tensor:
    """Apply MLA's interleaved RoPE. `x` is only the rotary part of a head."""
    cos, sin = angles.chunk(2, dim=-1)
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


def rotate_index(x: Tensor, angles: Tensor, style: IndexRope) -> Tensor:
    """Apply the indexer's RoPE. `x` is a whole head, which starts with its rotary part."""
    rotary, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    if style == "interleaved":
        return torch.cat([rotate_neighbours(rotary, angles), rest], dim=-1)
    (cos, sin), (first, second) = angles.chunk(2, dim=-1), rotary.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
