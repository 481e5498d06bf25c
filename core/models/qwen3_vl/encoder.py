"""The vision transformer of Qwen3-VL and Qwen3.5, in plain PyTorch.

Patches are ordered token by token, so that the few which merge into one token lie next to each other.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, interpolate, layer_norm, linear, scaled_dot_product_attention

from core.api import BuildContext
from core.api.models import Config, Model, Processed, Tower
from core.models.qwen3_vl.tower import CHANNELS, unpack

_NORM_EPS = 1e-6
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which builds a plan for each new sequence length, and so for nearly every image."""


class VisionEncoder:
    """Encodes an image. Each token's features are its embedding, followed by any DeepStack features."""

    def __init__(self, tower: Tower, config: Config, context: BuildContext) -> None:
        self._shape, images = unpack(tower)
        self._dtype, device = context.dtype, context.device
        self.weights = {
            name: torch.empty(each, dtype=self._dtype, device=device) for name, each in tower.tensors.items()
        }
        self._rescale = images.rescale
        self._mean, self._std = (torch.tensor(each, device=device) for each in (images.mean, images.std))
        pairs = self._shape.hidden // self._shape.heads // 4
        self._frequencies = self._shape.theta ** -(torch.arange(pairs, dtype=torch.float32, device=device) / pairs)

    def largest_input(self, tokens: int) -> Processed:
        rows, side = math.isqrt(tokens), self._shape.patch * self._shape.merge
        columns = tokens // rows
        return Processed(np.zeros((rows * side, columns * side, CHANNELS), np.uint8), rows * columns, columns)

    def __call__(self, pixels: Tensor, model: Model) -> Tensor:
        rows, columns = (size // self._shape.patch for size in pixels.shape[:2])
        x = self._embed_patches(pixels).add_(self._embed_positions(rows, columns))
        angles = self._angles(rows, columns)
        cos, sin = angles.cos(), angles.sin()
        deepstack: list[Tensor] = []
        for block in range(self._shape.depth):
            name = f"blocks.{block}"
            x += self._attend(f"{name}.attn", self._norm(f"{name}.norm1", x), cos, sin)
            x += self._mlp(f"{name}.mlp", self._norm(f"{name}.norm2", x), "tanh")
            if block in self._shape.deepstack:
                deepstack.append(self._merge(f"deepstack_merger_list.{len(deepstack)}", x))
        return torch.cat([self._merge("merger", x), *deepstack], dim=1)

    def _in_token_order(self, grid: Tensor) -> Tensor:
        """Flatten `[rows, columns, ...]` of patches to `[patches, ...]`."""
        merge = self._shape.merge
        squares: Tensor = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return squares.transpose(1, 2).flatten(0, 3)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        patch = self._shape.patch
        values = pixels.float().mul_(self._rescale).sub_(self._mean).div_(self._std).to(self._dtype)
        grid = values.unflatten(1, (-1, patch)).unflatten(0, (-1, patch)).permute(0, 2, 4, 1, 3)
        patches = self._in_token_order(grid)[:, :, None].expand(-1, -1, self._shape.frames, -1, -1)
        return self._linear("patch_embed.proj", patches.flatten(1))

    def _embed_positions(self, rows: int, columns: int) -> Tensor:
        side = self._shape.table_side
        table = self.weights["pos_embed.weight"].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        return self._in_token_order(stretched[0].permute(1, 2, 0).to(self._dtype))

    def _angles(self, rows: int, columns: int) -> Tensor:
        """Return the angles of 2-D RoPE, `[patches, 1, head_dim / 2]`: half turn with the row, half with the column."""
        ranges = [torch.arange(count, device=self._frequencies.device) for count in (rows, columns)]
        places = self._in_token_order(torch.stack(torch.meshgrid(ranges, indexing="ij"), dim=2))
        return (places[:, :, None] * self._frequencies).flatten(1)[:, None]

    def _attend(self, name: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self._linear(f"{name}.qkv", x).view(len(x), 3 * self._shape.heads, -1)
        first, second = heads[:, : 2 * self._shape.heads].chunk(2, dim=2)
        turned = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
        first.copy_(turned[0])
        second.copy_(turned[1])
        queries, keys, values = heads.transpose(0, 1)[None].chunk(3, dim=1)
        with sdpa_kernel(_ATTENTION_KERNELS):
            attended = scaled_dot_product_attention(queries, keys, values)
        return self._linear(f"{name}.proj", attended[0].transpose(0, 1).flatten(1))

    def _merge(self, name: str, x: Tensor) -> Tensor:
        """Turn each token's patches into one vector. The last merger normalizes patches; the others, tokens."""
        normed = self._norm(f"{name}.norm", x.view(-1, len(self.weights[f"{name}.norm.weight"])))
        return self._mlp(name, normed.view(len(x) // self._shape.merge**2, -1), "none")

    def _mlp(self, name: str, x: Tensor, approximate: str) -> Tensor:
        return self._linear(f"{name}.linear_fc2", gelu(self._linear(f"{name}.linear_fc1", x), approximate=approximate))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return layer_norm(x, x.shape[1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], _NORM_EPS)
