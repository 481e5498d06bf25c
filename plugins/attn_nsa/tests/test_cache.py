"""The sparse KV layout: its size, its packed FP8 rows, and its writes and moves."""

import pytest
import torch

from core.api import E4M3, LatentTransform, SparseTransform
from core.testing import assert_close
from core.testing.interpreter import mended_interpreter
from core.testing.kernels import ARCHITECTURE, DEVICE, HALF, context
from core_attn_nsa.cache import SparseCache

from .sparse import LAYOUT, sparse_need

SLOTS = [37, 16, 63, 20, 21]


def written(kv_dtype, dtype=HALF, fused=False, **changes):
    """Write random tokens to a new cache. Returns the cache, and the tokens' queries after RoPE."""
    torch.manual_seed(0)
    need, where = sparse_need("decode", dtype, heads=18, kv_dtype=kv_dtype, **changes), context(dtype, fused_ops=fused)
    cache, angles = SparseCache(need, where, 4), torch.rand(9, 32, device=DEVICE) * 6

    def noise(*shape):
        return torch.randn(shape, device=DEVICE)

    # Norm weights that are far apart, and far beyond what e4m3 holds unscaled.
    weights = noise(4, 128) * torch.tensor([[1e-3], [1.0], [30.0], [900.0]], device=DEVICE)
    latent = LatentTransform(torch.cat([angles.cos(), angles.sin()], 1), weights.flatten().to(where.dtype), 1e-2)
    queries, joined = noise(5, 18, 192).to(where.dtype), (noise(5, 704) + 0.5).to(where.dtype)
    positions, slots = (torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in ([8, 0, 3, 3, 5], SLOTS))
    transform = SparseTransform(latent, noise(need.index_dim), noise(need.index_dim), 1e-2)
    cache.write(queries, joined[:, 128:], joined[:, : need.index_dim], positions, slots, transform)
    return cache, queries


def contents(cache, slots=SLOTS):
    """Return the latents, RoPE keys and index keys. Each scale group of a latent is a row, so a small one counts."""
    slots, pools = torch.tensor(slots, device=DEVICE), cache.pools
    return pools.latents.read(slots).view(-1, 128), pools.rotary.read(slots), pools.index_keys.read(slots)


@pytest.mark.parametrize(
    ("kv_dtype", "index_dim", "size"),
    [("bfloat16", 128, 1152 + 256), (E4M3, 128, 656 + 132), ("bfloat16", 0, 1152), (E4M3, 0, 656)],
)
def test_the_declared_size_is_what_is_allocated(kv_dtype, index_dim, size):
    need = sparse_need("decode", "bfloat16", kv_dtype=kv_dtype, index_dim=index_dim)
    pools = SparseCache(need, context("bfloat16"), 3).pools
    tensors = [each for each in (pools.rows, pools.index_keys.values, pools.index_keys.scales) if each is not None]
    assert sum(each.nbytes for each in tensors) == 3 * 16 * size == 3 * 16 * LAYOUT.bytes_per_token(need)


def test_a_packed_row_is_codes_then_scales_then_the_rotary_key():
    rows = written(E4M3, "bfloat16")[0].pools.rows.flatten(0, 1)[SLOTS]
    latents, rotary, _ = contents(written("bfloat16", "bfloat16")[0])
    codes, scales = rows[:, :512].view(torch.float8_e4m3fn).float(), rows[:, 512:528].view(torch.float32)
    assert ((codes.view(-1, 128) * scales.reshape(-1, 1) - latents).norm(dim=1) < 0.05 * latents.norm(dim=1)).all()
    assert torch.equal(rows[:, 528:].view(torch.bfloat16).float(), rotary)


def test_index_keys_lose_only_e4m3s_rounding():
    assert_close(contents(written(E4M3)[0])[2], contents(written(HALF)[0])[2], "fp8")


@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
@pytest.mark.parametrize("changes", [{}, {"index_rope": "interleaved"}, {"index_dim": 0}], ids=str)
@mended_interpreter()
def test_the_fused_write_matches_the_eager_one(kv_dtype, changes):
    (fused, queries), (eager, expected) = (written(kv_dtype, fused=each, **changes) for each in (True, False))
    assert fused._write is not eager._write or ARCHITECTURE in ("sm80", "sm86")
    assert_close(queries, expected)
    for actual, wanted in zip(contents(fused), contents(eager), strict=True):
        assert_close(actual.to(queries.dtype), wanted)
    assert not any(each.any() for each in contents(fused, [slot for slot in range(64) if slot not in SLOTS]))


@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
def test_a_move_takes_the_index_keys_along_and_reads_before_it_writes(kv_dtype):
    cache, _ = written(kv_dtype)
    before, destinations = contents(cache), [16, 63, 20, 37, 50]
    cache.move(torch.tensor(SLOTS, device=DEVICE), torch.tensor(destinations, device=DEVICE))
    assert all(map(torch.equal, contents(cache, destinations), before))
