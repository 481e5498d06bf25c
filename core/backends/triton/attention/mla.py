"""The launchers of the Triton MLA kernels, in the absorbed form and the expanded (non-absorbed) form."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, LatentKVCache, MLAKernel
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core.backends.triton.attention import SCRATCH_BYTES, absorbed_kernels, expanded_kernels
from core.backends.triton.attention.mla_passes import KEY_BLOCK, Pass, key_blocks, plan_passes
from core.backends.triton.attention.tiling import block, tile_pressure

_MOST_SPLITS = 64
_LIMITED_SHARED_MEMORY = {"sm80", "sm100", "sm103"}
"""The architectures on which a block of 64 keys in the absorbed kernel needs more shared memory than is available."""


def make_kernel(need: AttentionNeed, context: BuildContext) -> MLAKernel[LatentKVCache]:
    return Prefill(need, context) if need.phase == "prefill" else Decode(need, context)


class Absorbed:
    """Runs a pass of absorbed MLA, which attends directly to the latents. Small batches use split-KV to fill the
    GPU.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext, scratch: Tensor) -> None:
        self._need, self._plain, self._scratch = need, need.head_dim - need.rope_dim, scratch
        self._programs = multiprocessors(context.device)
        pressure = tile_pressure(need, context, need.latent_dim, 512)
        decodes = need.phase == "decode"
        pairs = min(max(16, 64 // pressure**2), block(need.heads) if decodes else 64)
        self._attend: dict[str, Any] = {
            "scale": need.scale * math.log2(math.e),
            "PLAIN": self._plain,
            "ROPE": need.rope_dim,
            "LATENT": need.latent_dim,
            "PAGE_SIZE": need.page_size,
            "BLOCK_ROPE": block(need.rope_dim),
            "BLOCK_LATENT": block(need.latent_dim),
            "BLOCK_PAIRS": pairs,
            "BLOCK_KEYS": (32 if need.device in _LIMITED_SHARED_MEMORY and pressure == 1 else 64) // pressure,
            "num_warps": 8 if pairs == 64 else 4,
            "num_stages": 2,
        }
        self._project = {
            "LATENT": need.latent_dim,
            "VALUE": need.value_dim,
            "BLOCK_PARTS": _MOST_SPLITS,
            "BLOCK_LATENT": min(block(need.latent_dim), 128 // pressure),
            "BLOCK_VALUE": min(block(need.value_dim), 128 if need.phase == "prefill" else 32),
        }
        self._project_few = self._project | {"BLOCK_LATENT": block(need.latent_dim), "BLOCK_VALUE": 16, "num_warps": 8}

    def run(
        self, step: Pass, queries: Tensor, cache: Tensor, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        tokens, heads, _ = queries.shape
        pairs, sequences = self._attend["BLOCK_PAIRS"], len(step.sequences)
        programs = max(ceil_div(tokens * heads, pairs), sequences, 1)
        splits = min(max(self._programs // programs, 1), _MOST_SPLITS)
        size = heads * tokens * self._need.latent_dim
        scratch = self._scratch
        if scratch.shape[0] < size * (1 + splits):
            scratch = queries.new_empty(size * (1 + splits))
        absorbed, parts = scratch[:size].view(heads, tokens, self._need.latent_dim), scratch[size:]
        torch.bmm(queries[..., : self._plain].transpose(0, 1), w_k, out=absorbed)
        log_totals = queries.new_empty((heads, tokens, splits), dtype=torch.float32)
        absorbed_kernels.attend[ceil_div(step.most_queries * heads, pairs), splits, sequences](
            absorbed,
            queries,
            cache,
            parts,
            log_totals,
            batch.page_table,
            batch.rows,
            batch.lengths,
            None if self._need.phase == "decode" else batch.query_starts,
            queries.stride(0),
            batch.page_table.stride(0),
            step.sequences.start,
            step.tokens.start,
            tokens,
            heads,
            batch.tree,
            None if batch.tree is None else batch.tree.shape[2],
            **self._attend,
            launch_pdl=launches_early(),
        )
        self._merge(parts, log_totals, w_v, out)

    def _merge(self, parts: Tensor, log_totals: Tensor, w_v: Tensor, out: Tensor) -> None:
        heads, tokens, splits = log_totals.shape
        arguments, early = (parts, log_totals, w_v, out, w_v.stride(0), out.stride(0)), launches_early()
        grid = ceil_div(self._need.value_dim, self._project_few["BLOCK_VALUE"]), tokens, heads
        if self._need.phase == "decode" and math.prod(grid) <= self._programs:
            absorbed_kernels.merge_and_project_few[grid](*arguments, splits, **self._project_few, launch_pdl=early)
            return
        value_blocks = ceil_div(self._need.value_dim, self._project["BLOCK_VALUE"])
        grid = value_blocks, ceil_div(tokens, _MOST_SPLITS // splits), heads
        absorbed_kernels.merge_and_project[grid](*arguments, tokens, splits, **self._project, launch_pdl=early)


class Expanded:
    """Runs a pass of expanded MLA: up-projects the cached latents to keys and values, then runs ordinary attention."""

    def __init__(self, need: AttentionNeed, context: BuildContext, scratch: Tensor) -> None:
        plain = need.head_dim - need.rope_dim
        self._device, self._scratch, self._width = context.device, scratch, plain + need.value_dim
        self._layouts: dict[range, tuple[Tensor, Tensor]] = {}
        pressure = tile_pressure(need, context, max(plain, need.value_dim), 128)
        shape = {"PLAIN": plain, "ROPE": need.rope_dim, "VALUE": need.value_dim, "BLOCK_ROPE": block(need.rope_dim)}
        self._expand = shape | {
            "LATENT": need.latent_dim,
            "PAGE_SIZE": need.page_size,
            "BLOCK_KEYS": KEY_BLOCK,
            "BLOCK_OUT": min(block(self._width), 128),
            "BLOCK_LATENT": min(block(need.latent_dim), max(16, 64 // pressure)),
            "num_warps": 4,
            "num_stages": 3,
        }
        self._attend: dict[str, Any] = shape | {
            "scale": need.scale * math.log2(math.e),
            "BLOCK_PLAIN": block(plain),
            "BLOCK_VALUE": block(need.value_dim),
            "BLOCK_QUERIES": max(16, 128 // pressure),
            "BLOCK_KEYS": max(16, 64 // pressure),
            "num_warps": 8 if pressure == 1 else 4,
            "num_stages": 3 if pressure <= 2 else 2,
        }

    def plan(self, passes: list[Pass], batch: HostBatch) -> None:
        self._layouts = {each.sequences: self._layout(each.sequences, batch) for each in passes if not each.absorbs}

    def _layout(self, sequences: range, batch: HostBatch) -> tuple[Tensor, Tensor]:
        """Return where each sequence's keys start in the scratch buffer, and the sequence of each block of keys."""
        blocks = key_blocks(batch.lengths[sequences.start : sequences.stop])
        starts, owners = KEY_BLOCK * (blocks.cumsum() - blocks), np.arange(len(blocks)).repeat(blocks)
        both = torch.from_numpy(np.concatenate([starts, owners], dtype=np.int32))
        if self._device.type == "cuda":
            both = both.pin_memory().to(self._device, non_blocking=True)
        return both[: len(starts)], both[len(starts) :]

    def run(
        self, step: Pass, queries: Tensor, cache: Tensor, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        key_starts, owners = self._layouts[step.sequences]
        heads, blocks = queries.shape[1], owners.shape[0]
        keys = blocks * KEY_BLOCK
        expanded_kernels.expand[heads * ceil_div(self._width, self._expand["BLOCK_OUT"]), blocks](
            cache,
            w_k,
            w_v,
            self._scratch,
            batch.page_table,
            batch.rows,
            batch.lengths,
            key_starts,
            owners,
            w_k.stride(0),
            w_v.stride(0),
            batch.page_table.stride(0),
            step.sequences.start,
            keys,
            **self._expand,
        )
        expanded_kernels.attend[heads, ceil_div(step.most_queries, self._attend["BLOCK_QUERIES"]), len(step.sequences)](
            queries,
            self._scratch,
            out,
            batch.lengths,
            batch.query_starts,
            key_starts,
            queries.stride(0),
            out.stride(0),
            step.sequences.start,
            step.tokens.start,
            keys,
            **self._attend,
        )


class Prefill(MLAKernel[LatentKVCache]):
    """Triton MLA for the prefill phase. It splits a step into passes, and runs each in the cheaper form."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        # Allocate up front so that the KV pool is sized around it. The warm-up has no long prefixes to reveal it.
        scratch = torch.empty(SCRATCH_BYTES // context.dtype.itemsize, dtype=context.dtype, device=context.device)
        self._absorbed, self._expanded = Absorbed(need, context, scratch), Expanded(need, context, scratch)
        self._passes: list[Pass] = []
        # The warm-up would not use the absorbed form either, so the first step runs an empty pass in each form to
        # compile it.
        self._compiling = [Pass(absorbs, range(0), slice(0, 0), 0, need.heads) for absorbs in (False, True)]

    def plan(self, batch: HostBatch) -> None:
        self._passes = [*self._compiling, *plan_passes(self.need, batch, SCRATCH_BYTES)]
        self._compiling = []
        self._expanded.plan(self._passes, batch)

    def run(
        self, queries: Tensor, cache: LatentKVCache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        for step in self._passes:
            form = self._absorbed if step.absorbs else self._expanded
            if len(self._passes) == 1 and step.heads == self.need.heads:  # The common case needs no slicing.
                form.run(step, queries, cache.latents, w_k, w_v, batch, out)
                continue
            for first in range(0, self.need.heads, step.heads):
                heads = slice(first, first + step.heads)
                part = step.tokens, heads
                form.run(step, queries[part], cache.latents, w_k[heads], w_v[heads], batch, out[part])


class Decode(MLAKernel[LatentKVCache]):
    """Triton MLA for the decode and verify phases, always in the absorbed form."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._absorbed = Absorbed(need, context, scratch=torch.empty(0, dtype=context.dtype, device=context.device))

    def plan(self, batch: HostBatch) -> None:
        """Do nothing: the kernels read their metadata on the device."""

    def run(
        self, queries: Tensor, cache: LatentKVCache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        (tokens, heads, _), sequences = queries.shape, batch.rows.shape[0]
        step = Pass(True, range(sequences), slice(0, tokens), tokens // sequences if sequences else 1, heads)
        self._absorbed.run(step, queries, cache.latents, w_k, w_v, batch, out)
