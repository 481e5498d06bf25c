"""Makes the `flashinfer_cutlass` kernel for a need's weight format."""

from typing import Any

from core.api import NVFP4, BuildContext, LinearKernel, LinearNeed
from core_quant_cutlass.groupwise import CutlassGroupwise
from core_quant_cutlass.nvfp4 import NVFP4Linear


def make_flashinfer_kernel(need: LinearNeed, context: BuildContext) -> LinearKernel[Any]:
    return NVFP4Linear(need, context) if need.weight_format == NVFP4 else CutlassGroupwise(need, context)
