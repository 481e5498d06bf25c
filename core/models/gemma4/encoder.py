"""Gemma 4's vision transformer, in plain PyTorch. It encodes one image, so it needs neither padding nor a mask."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, linear, rms_norm, scaled_dot_product_attention

from core.api import BuildContext
from core.api.models import Config, Model, Processed, Tower
from core.models.gemma4.tower import CHANNELS, CLIPS, PROJECTION, unpack

# Without cuDNN's kernel, which builds a plan for each new number of patches.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class VisionEncoder:
    """Encodes an image as the text model's embeddings, one for each square of pooled patches, row by row."""

    def __init__(self, tower: Tower, config: Config, context: BuildContext) -> None:
        self._shape, self._dtype, device = unpack(tower), context.dtype, context.device
        self.weights = {key: torch.empty(size, dtype=self._dtype, device=device) for key, size in tower.tensors.items()}
        self._own = {name.removeprefix("vision_tower."): each for name, each in self.weights.items()}
        pairs = self._shape.head_dim // 4
        self._frequencies = self._shape.theta ** -(torch.arange(pairs, dtype=torch.float32, device=device) / pairs)

    def largest_input(self, tokens: int) -> Processed:
        side = self._shape.patch * self._shape.pool
        return Processed(np.zeros((side, tokens * side, CHANNELS), np.uint8), tokens)

    def __call__(self, pixels: Tensor, model: Model) -> Tensor:
        rows, columns = (size // self._shape.patch for size in pixels.shape[:2])
        patches = torch.arange(rows * columns, device=pixels.device)
        places = torch.stack([patches % columns, patches // columns], dim=1)
        angles = (places[:, :, None] * self._frequencies)[:, None]
        cos, sin = angles.cos(), angles.sin()
        x = self._embed(pixels, places)
        for name in (f"encoder.layers.{block}" for block in range(self._shape.depth)):
            attended = self._attend(f"{name}.self_attn", self._norm(x, f"{name}.input_layernorm"), cos, sin)
            x += self._norm(attended, f"{name}.post_attention_layernorm")
            mixed = self._mlp(f"{name}.mlp", self._norm(x, f"{name}.pre_feedforward_layernorm"))
            x += self._norm(mixed, f"{name}.post_feedforward_layernorm")
        return linear(self._norm(self._pool(x.view(rows, columns, -1))).to(self._dtype), self.weights[PROJECTION])

    def _embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        """Embed the patches, whose column and row `places` holds."""
        patch, table = self._shape.patch, self._own["patch_embedder.position_embedding_table"]
        values = pixels.float().mul_(2 * self._shape.rescale).sub_(1).to(self._dtype)
        patches = values.unflatten(1, (-1, patch)).unflatten(0, (-1, patch)).transpose(1, 2).reshape(len(places), -1)
        embedded = linear(patches, self._own["patch_embedder.input_proj.weight"])
        return embedded.add_(table[0][places[:, 0]] + table[1][places[:, 1]])

    def _attend(self, name: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (self._linear(f"{name}.{each}_proj", x).view(len(x), -1, self._shape.head_dim) for each in "qkv")
        q, k = _rotate(self._norm(q, f"{name}.q_norm"), cos, sin), _rotate(self._norm(k, f"{name}.k_norm"), cos, sin)
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, self._norm(v)))
        with sdpa_kernel(_KERNELS):
            attended = scaled_dot_product_attention(q, k, v, scale=1.0, enable_gqa=q.shape != k.shape)
        return self._linear(f"{name}.o_proj", attended[0].transpose(0, 1).flatten(1))

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        gates = gelu(self._linear(f"{name}.gate_proj", x), approximate="tanh")
        return self._linear(f"{name}.down_proj", gates.mul_(self._linear(f"{name}.up_proj", x)))

    def _pool(self, grid: Tensor) -> Tensor:
        """Average each token's patches and standardize the result, in float32, since the bias cancels large values."""
        pool = self._shape.pool
        squares: Tensor = grid.unflatten(1, (-1, pool)).unflatten(0, (-1, pool))
        pooled = squares.mean(dim=(1, 3), dtype=torch.float32).flatten(0, 1).mul_(self._shape.hidden**0.5)
        return pooled.sub_(self._own["std_bias"]).mul_(self._own["std_scale"]) if self._shape.standardized else pooled

    def _linear(self, name: str, x: Tensor) -> Tensor:
        weight = self._own[f"{name}.linear.weight"]
        if not self._shape.clipped:
            return linear(x, weight)
        bounds = [self._own[f"{name}.{each}"] for each in CLIPS]
        return linear(x.clamp(bounds[0], bounds[1]), weight).clamp_(bounds[2], bounds[3])

    def _norm(self, x: Tensor, name: str | None = None) -> Tensor:
        return rms_norm(x, x.shape[-1:], self._own[f"{name}.weight"] if name else None, self._shape.norm_eps)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply 2-D RoPE: the first half of each head turns with the patch's column, and the second with its row."""
    first, second = heads.unflatten(2, (2, 2, -1)).unbind(dim=3)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=3)
    return turned.flatten(2).to(heads.dtype)
