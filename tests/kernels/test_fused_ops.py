import pytest
import torch

from core.api import QKTransform
from core.backends.storage.paged import PagedCache
from core.ops import eager
from core.ops.fused import elementwise
from core.testing import assert_close
from tests.support.kernels import DEVICE, HALF, attention_need, context

pytestmark = pytest.mark.parametrize("dtype", ["float32", HALF])


def noise(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(getattr(torch, dtype))


@pytest.mark.parametrize("width", [64, 576, 4096])
def test_add_rms_norm(dtype, width):
    update, residual, weight = noise(dtype, 5, width), noise(dtype, 5, width), noise(dtype, width)
    expected_residual = residual.float().clone()
    expected = eager.add_rms_norm(update.float(), expected_residual, weight.float(), 0.1, 0.3)
    assert_close(elementwise.add_rms_norm(update, residual, weight, 0.1, 0.3), expected)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("width", [24, 1536])
def test_silu_and_mul(dtype, width):
    gate_up = 3 * noise(dtype, 5, 2 * width)
    assert_close(elementwise.silu_and_mul(gate_up), eager.silu_and_mul(gate_up.float()))


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("kv_heads", "group_size", "head_dim"), [(3, 3, 64), (1, 7, 40)])
def test_norm_rope_and_kv_write(dtype, normed, kv_heads, group_size, head_dim):
    qkv = noise(dtype, 6, kv_heads * (group_size + 2) * head_dim)
    weights = noise(dtype, 2, head_dim)
    cos_sin = noise("float32", 50, head_dim)
    positions = torch.tensor([0, 49, 3, 3, 17, 8], dtype=torch.int32, device=DEVICE)
    slots = torch.tensor([47, 16, 17, 0, 31, 32], dtype=torch.int32, device=DEVICE)

    def write(dtype, fused):
        need = attention_need("prefill", dtype, kv_heads, group_size, head_dim)
        cache, as_torch = PagedCache(need, context(dtype, fused_ops=fused), pages=3), getattr(torch, dtype)
        transform = QKTransform(cos_sin, tuple(weights.to(as_torch)) if normed else None, 0.1)
        queries = cache.write(qkv.to(as_torch, copy=True), positions, slots, transform)
        return queries, cache.keys.flatten(0, 1), cache.values.flatten(0, 1)

    for actual, expected in zip(write(dtype, fused=True), write("float32", fused=False), strict=True):
        assert_close(actual, expected)
