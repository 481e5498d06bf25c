"""The reference LoRA kernel: two small GEMMs for each adapter in the step, and each part of the layer."""

from itertools import pairwise

from torch import Tensor

from core.api import LoRABatch, LoRAKernel, LoRAWeights


class TorchLoRA(LoRAKernel):
    """Reads the step's groups on the host, so a CUDA graph cannot capture it."""

    def run(self, weights: LoRAWeights, x: Tensor, batch: LoRABatch, out: Tensor) -> None:
        widths = self.need.part_rows
        for slot, (start, stop) in enumerate(pairwise(batch.starts.tolist())):
            if start == stop:
                continue
            tokens = batch.order[start:stop]
            own = x.index_select(0, tokens)
            parts = weights.a[slot], weights.b[slot].split(widths, dim=1), out.split(widths, dim=1)
            for rank, a, b, part in zip(weights.ranks[slot].tolist(), *parts, strict=True):
                if rank:
                    part.index_add_(0, tokens, own @ a[:rank].T @ b[:rank])
