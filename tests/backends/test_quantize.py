"""The Triton kernel that quantizes activations to FP8."""

import pytest
import torch

from core.api.kernels.quantize import quantize_fp8
from core.testing.kernels import DEVICE, GPU_TOKEN_COUNTS, assert_compiles
from core.testing.libraries import round_fp8


def launch_both_variants(architecture):
    for static_scale in (None, torch.ones(1)):
        quantize_fp8(torch.ones(3, 7168, dtype=torch.bfloat16), static_scale)


def test_the_quantizer_compiles_for_blackwell():
    assert_compiles(launch_both_variants, "sm100")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", GPU_TOKEN_COUNTS[1:])
def test_fp8_rounding_matches_torch(tokens):
    x = torch.randn(tokens, 7168, device=DEVICE).bfloat16()
    x[0, :128] = 0
    values, scales = quantize_fp8(x)
    groups = x.float().view(tokens, -1, 128)
    torch.testing.assert_close(scales.T, groups.abs().amax(dim=2) / 448)
    torch.testing.assert_close(values.float().view_as(groups), groups / scales.T[:, :, None], rtol=2**-4, atol=2**-9)
    values, _ = quantize_fp8(x, scales.new_full([1], 2**-8))
    assert torch.equal(values.float(), round_fp8(x.float() * 2**8))
