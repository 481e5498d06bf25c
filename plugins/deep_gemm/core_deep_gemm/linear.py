"""The linear kernel on DeepGEMM. It compiles at most three kernels for a shape, by the size of the step."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from core.api import BuildContext, LinearNeed, QuantizedInput, Weights
from core.api.kernels.block_fp8 import BlockFP8Linear, BlockMatrix
from core.api.kernels.launch import multiprocessors
from core_deep_gemm.grouped import Tiling, as_groups, multiply

_TILING_ENDS = (64, 512)
"""The most tokens that the first and the second tiling serve."""


class DeepGemmLinear(BlockFP8Linear):
    """The kernel for block-wise FP8 weights, which it reads as they are stored."""

    def __init__(self, need: LinearNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        # With a row of tiles for each SM, no width leaves a wave part full, so every shape gets the largest tile.
        self._tilings = Tiling(64, 64), Tiling(128, 256), Tiling(256, 256 * multiprocessors(context.device))
        # The library reads a group's end on the device. A slice of this holds any end, and costs no launch.
        self._counts = torch.arange(2 * context.max_tokens + 1, dtype=torch.int32, device=context.device)

    def prepare(self, weights: Weights) -> BlockMatrix:
        return as_groups(weights)

    def multiply(self, weights: BlockMatrix, x: QuantizedInput) -> Tensor:
        return multiply(weights, x, self._counts.narrow(0, x.tokens, 1), self._tiling(x.tokens))

    def warm_up(self, weights: BlockMatrix, token_counts: Sequence[int]) -> None:
        """Have the library compile the kernel of each tiling that these token counts use."""
        for tokens in {self._tiling(each): each for each in token_counts}.values():
            self.run(weights, self._counts.new_zeros((tokens, self.need.columns), dtype=self.context.dtype))

    def _tiling(self, tokens: int) -> Tiling:
        return self._tilings[bisect_left(_TILING_ENDS, tokens)]
