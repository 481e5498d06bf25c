"""The two rotations, in torch. `angles` is each token's cosines and then sines, shaped to broadcast against `x`."""

import torch
from torch import Tensor


def rotate_neighbours(x: Tensor, angles: Tensor) -> Tensor:
    """MLA's, of the rotary part alone."""
    cos, sin = angles.chunk(2, dim=-1)
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


def rotate_halves(x: Tensor, angles: Tensor) -> Tensor:
    """The indexer's, of a whole head, which begins with its rotary part."""
    cos, sin = angles.chunk(2, dim=-1)
    first, second = x[..., : angles.shape[-1]].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., angles.shape[-1] :]], dim=-1)
