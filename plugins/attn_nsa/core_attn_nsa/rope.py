"""The two RoPE styles of sparse MLA, in PyTorch. `angles` holds cosines then sines, and broadcasts against `x`."""

import torch
from torch import Tensor


def rotate_neighbours(x: Tensor, angles: Tensor) -> Tensor:
    """Apply MLA's interleaved RoPE. `x` is only the rotary part of a head."""
    cos, sin = angles.chunk(2, dim=-1)
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


def rotate_halves(x: Tensor, angles: Tensor) -> Tensor:
    """Apply the indexer's NeoX-style RoPE. `x` is a whole head, which starts with its rotary part."""
    cos, sin = angles.chunk(2, dim=-1)
    first, second = x[..., : angles.shape[-1]].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., angles.shape[-1] :]], dim=-1)
