"""The tensors of one layer's `sparse_latent` KV cache, indexed by slot."""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.api import E4M3, GPUS_WITHOUT_FP8, AttentionNeed, BuildContext, torch_dtype
from core_attn_nsa import layout

_E4M3_MAX = 448.0


@dataclass(frozen=True, slots=True)
class Pool:
    """One component of the cache, `[slots, width]`, with any stride between slots.

    If `scales` is set, `values` are e4m3, with one scale for each equal-sized group.
    """

    values: Tensor
    scales: Tensor | None = None

    def read(self, slots: Tensor) -> Tensor:
        """Return the dequantized values at `slots`, as float32."""
        if self.scales is None:
            return self.values[slots].float()
        codes: Tensor = self.values.view(torch.uint8)[slots].view(torch.float8_e4m3fn).float()
        groups = codes.view(*slots.shape, self.scales.shape[1], -1)
        return (groups * self.scales[slots][..., None]).flatten(-2)

    def write(self, slots: Tensor, values: Tensor) -> None:
        """Store `values` at `slots`, quantizing them if the pool has scales."""
        if self.scales is None:
            self.values[slots] = values.to(self.values.dtype)
            return
        groups = values.float().unflatten(1, (self.scales.shape[1], -1))
        least = groups.abs().amax(dim=2).clamp_min(1e-4) * (1 / _E4M3_MAX)
        # Round the scale up to a power of two, so that dequantization is exact in 16 bits.
        scales = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        codes = (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn)
        self.values.view(torch.uint8)[slots] = codes.view(torch.uint8)
        self.scales[slots] = scales


@dataclass(frozen=True, slots=True)
class Pools:
    """All the tensors of one layer's cache: the KV latents, the rotary keys and the index keys."""

    rows: Tensor
    """The raw token rows, uint8 `[pages, page_size, bytes]`. `latents` and `rotary` are views of this tensor."""
    latents: Pool
    rotary: Pool
    index_keys: Pool
    """These have no width in a layer that reuses another's picks."""

    @property
    def row_shape(self) -> dict[str, int]:
        """The constexpr widths and strides that a Triton kernel needs to address a slot's row."""
        latents, rotary = self.latents.values, self.rotary.values
        strides = {"LATENT_STRIDE": latents.stride(0), "ROTARY_STRIDE": rotary.stride(0)}
        return {"LATENT": latents.shape[1], "ROPE": rotary.shape[1], **strides}

    @classmethod
    def allocate(cls, need: AttentionNeed, context: BuildContext, pages: int) -> "Pools":
        rows = torch.zeros((pages, need.page_size, layout.row_bytes(need)), dtype=torch.uint8, device=context.device)
        by_slot, offset = rows.flatten(0, 1), layout.rotary_offset(need)
        dtype = torch_dtype(layout.unrounded_dtype(need))
        rotary, shape = Pool(by_slot[:, offset:].view(dtype)), (len(by_slot), need.index_dim)
        if need.kv_dtype != E4M3:
            latents = Pool(by_slot[:, :offset].view(dtype))
            return cls(rows, latents, rotary, Pool(rows.new_zeros(shape, dtype=dtype)))
        codes = torch.uint8 if need.device in GPUS_WITHOUT_FP8 else torch.float8_e4m3fn
        scales = by_slot[:, need.latent_dim : offset].view(torch.float32)[:, : need.latent_dim // layout.GROUP]
        key_scales = rows.new_zeros((len(by_slot), 1), dtype=torch.float32) if need.index_dim else None
        keys = Pool(rows.new_zeros(shape).view(codes), key_scales)
        return cls(rows, Pool(by_slot[:, : need.latent_dim].view(codes), scales), rotary, keys)
