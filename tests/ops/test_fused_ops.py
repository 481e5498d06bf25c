"""Tests the Triton kernels of the small operations and of the KV write against their plain torch versions."""

import random

import pytest
import torch

from core.api import E4M3, KVScales, LatentTransform, QKTransform
from core.backends.storage.latent import LatentCache
from core.backends.storage.paged import PagedCache
from core.ops import eager, load_ops
from core.ops.fused import elementwise, routing
from core.ops.sampling_tables import SamplingTables
from core.testing import assert_close
from core.testing.kernels import DEVICE, HALF, assert_compiles, attention_need, context, mla_need, moe_need

each_dtype = pytest.mark.parametrize("dtype", ["float32", HALF])


def noise(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(getattr(torch, dtype))


@pytest.mark.parametrize("width", [64, 576, 4096])
@each_dtype
def test_add_rms_norm(dtype, width):
    update, residual, weight = noise(dtype, 5, width), noise(dtype, 5, width), noise(dtype, width)
    expected_residual = residual.float().clone()
    expected = eager.add_rms_norm(update.float(), expected_residual, weight.float(), 0.1, 0.3)
    assert_close(elementwise.add_rms_norm(update, residual, weight, 0.1, 0.3), expected)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("tokens", [1, 8, 9])
@each_dtype
def test_router_logits(dtype, tokens):
    x, weight = noise(dtype, tokens, 72), noise(dtype, 5, 72)
    assert_close(routing.router_logits(x, weight), (x.double() @ weight.double().T).float())
    bias = noise("float32", 5)
    assert_close(routing.router_logits(x, weight, bias), (x.double() @ weight.double().T + bias).float())


@pytest.mark.parametrize(("activation", "limit"), [("silu", 1.0), ("swiglu_oai", 0.5), ("gelu_tanh", 0.0)])
def test_clamped_swiglu(activation, limit):
    gate_up = noise("float32", 3, 80)
    assert_close(*(each.clamped_swiglu(gate_up, activation, limit) for each in (elementwise, eager)))


@pytest.mark.parametrize("width", [24, 1536])
@each_dtype
def test_silu_and_mul(dtype, width):
    gate_up = 3 * noise(dtype, 5, 2 * width)
    assert_close(elementwise.silu_and_mul(gate_up), eager.silu_and_mul(gate_up.float()))


@pytest.mark.parametrize("sparse", [False, True])
@each_dtype
def test_gelu_and_mul(dtype, sparse):
    gate_up, thresholds = 3 * noise(dtype, 5, 2 * 1100), noise("float32", 5) if sparse else None
    assert_close(elementwise.gelu_and_mul(gate_up, thresholds), eager.gelu_and_mul(gate_up.float(), thresholds))


@each_dtype
def test_relu_squared_and_the_sigmoid_gates(dtype):
    x, update, wide, weight = (noise(dtype, *shape) for shape in [(5, 1100), (5, 1100), (5, 3000), (1, 1100)])
    gate, weight = wide[:, 16:1116], weight / 16
    assert_close(elementwise.relu_squared(x), eager.relu_squared(x.float()))
    assert_close(elementwise.sigmoid_and_mul(gate, x), eager.sigmoid_and_mul(gate.float(), x.float()))
    total = noise(dtype, 5, 1100)
    expected = eager.add_gated(total.float().clone(), update.float(), x.float(), weight.float())
    assert elementwise.add_gated(total, update, x, weight) is total
    assert_close(total, expected)


@pytest.mark.parametrize("normed", ["", "qk", "qkv"])
@pytest.mark.parametrize(
    ("kv_heads", "group_size", "head_dim", "rotary_dim"),
    [(3, 3, 64, 64), (1, 7, 40, 40), (1, 2, 256, 64), (2, 1, 40, 30)],
)
@each_dtype
def test_norm_rope_and_kv_write(dtype, normed, kv_heads, group_size, head_dim, rotary_dim):
    qkv = noise(dtype, 6, kv_heads * (group_size + 2) * head_dim)
    weights = noise(dtype, 2, head_dim)
    cos_sin = noise("float32", 50, rotary_dim)
    positions = torch.tensor([0, 49, 3, 3, 17, 8], dtype=torch.int32, device=DEVICE)
    slots = torch.tensor([47, 16, 17, 0, 31, 32], dtype=torch.int32, device=DEVICE)

    def write(dtype, fused):
        need = attention_need("prefill", dtype, kv_heads, group_size, head_dim)
        cache, as_torch = PagedCache(need, context(dtype, fused_ops=fused), pages=3), getattr(torch, dtype)
        transform = QKTransform(cos_sin, tuple(weights.to(as_torch)) if normed else None, 0.1, "v" in normed)
        projected = torch.cat([qkv[:, :16], qkv], dim=1).to(as_torch)  # An output gate may come first.
        queries = cache.write(projected[:, 16:], positions, slots, transform)
        alone = qkv[:, : need.heads * head_dim].to(as_torch, copy=True).contiguous()
        assert torch.equal(cache.transform_queries(alone, positions, transform), queries)
        return queries, cache.keys.flatten(0, 1), cache.values.flatten(0, 1)

    for actual, expected in zip(write(dtype, fused=True), write("float32", fused=False), strict=True):
        assert_close(actual, expected)


@each_dtype
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(1, 128), (11, 40)])
def test_store_takes_keys_and_values_with_any_strides(dtype, kv_heads, head_dim):
    cache = PagedCache(attention_need("prefill", dtype, kv_heads, 1, head_dim), context(dtype, fused_ops=True), pages=3)
    keys, values = noise(dtype, kv_heads, 4, head_dim).transpose(0, 1), noise(dtype, 4, kv_heads, 200)[..., 3:]
    slots = torch.tensor([47, 16, 17, 0], dtype=torch.int32, device=DEVICE)
    cache.store(keys, values := values[..., :head_dim], slots)
    for pool, given in [(cache.keys, keys), (cache.values, values)]:
        expected = torch.zeros_like(pool)
        expected.flatten(0, 1)[slots] = given
        assert torch.equal(pool, expected)


@each_dtype
@pytest.mark.parametrize("ops", [eager, elementwise])
@pytest.mark.parametrize("other_ranks", [0, 2])
def test_qk_norm_across_heads_and_ranks(dtype, ops, other_ranks):
    (qkv, *others), weight = noise(dtype, 1 + other_ranks, 5, 144 + 2 * 24) * 3, noise(dtype, 144 + 24)
    expected, theirs = qkv.float().clone(), torch.zeros(5, 2, device=DEVICE)
    for index, part in enumerate([slice(0, 144), slice(144, 168)]):
        whole = torch.cat([each[:, part].float() for each in (qkv, *others)], dim=1)
        expected[:, part] = torch.rms_norm(whole, whole.shape[1:], eps=0.5)[:, : part.stop - part.start] * weight[part]
        theirs[:, index] = sum(each[:, part].float().square().mean(dim=1) for each in others)
    ops.qk_rms_norm(qkv, weight, 144, 0.5, 1 + other_ranks, lambda squares: squares.add_(theirs))
    assert_close(qkv, expected)


@each_dtype
def test_rms_norm_of_part_of_a_row(dtype):
    x, weight = noise(dtype, 5, 100)[:, 16:64], noise(dtype, 48)
    assert_close(elementwise.rms_norm(x, weight, 0.1), eager.rms_norm(x.float(), weight.float(), 0.1))


@each_dtype
@pytest.mark.parametrize(("heads", "latent_dim", "rope_dim"), [(17, 512, 64), (3, 40, 12)])
def test_latent_norm_rope_and_write(dtype, heads, latent_dim, rope_dim):
    joined, weight = noise(dtype, 4, heads * 80 + latent_dim + rope_dim), noise(dtype, latent_dim)
    cos_sin = noise("float32", 50, rope_dim)
    positions, slots = torch.tensor([[0, 49, 3, 17], [47, 16, 0, 31]], dtype=torch.int32, device=DEVICE)

    def write(dtype, fused):
        need = mla_need("prefill", dtype, heads, 80, latent_dim=latent_dim, rope_dim=rope_dim)
        cache, as_torch = LatentCache(need, context(dtype, fused_ops=fused), pages=3), getattr(torch, dtype)
        queries, latents = joined.to(as_torch, copy=True).split([heads * 80, latent_dim + rope_dim], dim=1)
        transform = LatentTransform(cos_sin, weight.to(as_torch), 0.1)
        cache.write(queries.view(4, heads, 80), latents, positions, slots, transform)
        return queries, cache.latents.flatten(0, 1)

    for actual, expected in zip(write(dtype, fused=True), write("float32", fused=False), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_fp8_cache_saturates_but_keeps_nan(fused):
    cache = PagedCache(attention_need("prefill", HALF, 1, 1, kv_dtype=E4M3), context(HALF, fused_ops=fused), pages=1)
    qkv, zero = noise(HALF, 1, 96), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    qkv[0, 64:68] = torch.tensor([1000, -1000, 0.3, torch.nan])
    cache.write(qkv, zero, zero, QKTransform(noise("float32", 1, 32), None, 0.0))
    assert cache.values[0, 0, 0, :3].tolist() == [448, -448, 0.3125]
    assert cache.values[0, 0, 0, 3].float().isnan()
    cache.store(qkv[:, None, 64:], qkv[:, None, :32], zero)
    assert cache.keys[0, 0, 0, :3].tolist() == [448, -448, 0.3125]
    assert cache.keys[0, 0, 0, 3].float().isnan()


ROUTERS = {
    "mixtral": {"experts": 8, "top_k": 2},
    "deepseek-v2": {
        "routing": "softmax",
        "experts": 160,
        "top_k": 6,
        "groups": 8,
        "kept_groups": 3,
        "routed_scale": 16,
    },
    "deepseek-v3": {"routing": "sigmoid_biased", "experts": 256, "top_k": 8, "groups": 8, "kept_groups": 4},
    "kimi-k2": {"routing": "sigmoid_biased", "experts": 384, "top_k": 8, "routed_scale": 2.827},
    "qwen3.5": {"routing": "softmax_renormalized", "experts": 512, "top_k": 10},
    "nemotron-3": {"routing": "sigmoid_biased", "experts": 512, "top_k": 22, "routed_scale": 5.0},
    "odd-groups": {"routing": "sigmoid_biased", "experts": 15, "top_k": 5, "groups": 3, "kept_groups": 2},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("router", ROUTERS)
def test_routing(router):
    torch.manual_seed(0)
    need = moe_need("unquantized", **ROUTERS[router])
    logits = noise("float32", 7, need.experts)
    # Mostly negative, so that masking a group with zeros would let it win.
    bias = noise("float32", need.experts) * 0.3 - 1 if need.routing == "sigmoid_biased" else None
    (experts, weights), (expected_experts, expected_weights) = (
        each.route(need, logits, bias) for each in (routing, eager)
    )
    assert torch.equal(experts, expected_experts)
    assert_close(weights, expected_weights)
    (chosen,) = routing.route(need, logits[:1] * torch.nan, bias)[0].tolist()
    assert len(set(chosen) & set(range(need.experts))) == need.top_k


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(("requests", "ahead"), [(0, range(1)), (1, range(1)), (5, range(2, 3)), (99, range(3, 6))])
@pytest.mark.parametrize(("groups", "page_size"), [(1, 1), (2, 3), (1, 16)])
@pytest.mark.parametrize("fused", [False, True])
def test_locate(fused, groups, page_size, requests, ahead):
    rng, last = random.Random(0), 39
    tables = [[rng.sample(range(10**6), 50) for _ in range(7)] for _ in range(groups)]
    rows, starts = rng.choices(range(7), k=requests), rng.choices(range(last + 1), k=requests)
    tokens = [(row, start + step) for row, start in zip(rows, starts, strict=True) for step in ahead]
    strided = ints(starts).repeat_interleave(2)[1::2]
    positions, slots, lengths = load_ops(fused).locate(ints(tables), page_size, ints(rows), strided, ahead, last)
    assert positions.tolist() == [min(place, last) for _, place in tokens]
    for table, own in zip(tables, slots.tolist(), strict=True):
        assert own == [table[row][place // page_size] * page_size + place % page_size for row, place in tokens]
    assert lengths.tolist() == [start + ahead[-1] + 1 for start in starts]
    assert {positions.dtype, slots.dtype, lengths.dtype} == {torch.int32}
    offsets = [-3 * row for row in range(7)]
    shifted, *others = load_ops(fused).locate(ints(tables), page_size, ints(rows), strided, ahead, last, ints(offsets))
    assert shifted.tolist() == [min(place, last) + offsets[row] for row, place in tokens]
    assert all(map(torch.equal, others, (slots, lengths)))


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("fused", [False, True])
def test_advance_changes_its_requests_and_no_others_and_ignores_padding(fused, count):
    expected = [[0, *range(1000, 1400)], [0, *range(2000, 2400)]]
    progress, rows = ints(expected), [*random.Random(0).sample(range(1, 401), count), 0, 0]
    load_ops(fused).advance(progress, ints(rows), ints(rows) + 5, ints(rows) + 7)
    for row in rows[:count]:
        expected[0][row], expected[1][row] = row + 5, row + 7
    assert progress.tolist() == expected


def launch_every_op(architecture):
    ops, x = load_ops(fused=True), noise("bfloat16", 1, 4096)
    zero, fused = torch.zeros(1, dtype=torch.int32, device=DEVICE), context("bfloat16", fused_ops=True)
    ops.silu_and_mul(ops.add_rms_norm(x, x, x[0], 1e-6, 1.0))
    weight = x[0].float()
    ops.gelu_and_mul(ops.rms_norm(x, weight, 1e-6), weight)
    ops.sample(x.repeat(1, 3), zero, zero, SamplingTables.allocate(1, 3 * 4096, DEVICE))
    for rope_offsets in (None, zero):
        ops.locate(zero.repeat(2, 1, 1), 16, zero, zero, range(1), 1, rope_offsets)
    ops.advance(zero.repeat(2, 1), zero, zero, zero)
    ops.router_logits(x, x)
    ops.router_logits(x, x.float(), weight)
    ops.clamped_swiglu(x, "swiglu_oai", 7.0)
    ops.add_gated(x, ops.sigmoid_and_mul(x, ops.relu_squared(x)), x, x)
    for ranks in (1, 8):
        ops.qk_rms_norm(x, x[0, :3584], 3072, 1e-6, ranks, lambda squares: squares)
    for router in ("deepseek-v2", "deepseek-v3", "nemotron-3"):
        ops.route(moe_need("unquantized", **ROUTERS[router]), x.float(), x[0].float())
    for kv_dtype in ("bfloat16", E4M3):
        shared = {"kv_dtype": kv_dtype, "device": architecture}
        paged = PagedCache(attention_need("decode", "bfloat16", 8, 2, 128, **shared), fused, 1)
        paged.write(x, zero, zero, QKTransform(x[:, :128].float(), (x[0, :128], x[0, :128]), 1e-6))
        paged.write(x, zero, zero, QKTransform(x[:, :128].float(), None, 0.0, kv_scales=KVScales(0.1, 1.0)))
        gemma = PagedCache(attention_need("decode", "bfloat16", 2, 4, 256, **shared), fused, 1)
        norms_all = QKTransform(x[:, :256].float(), (weight[:256], weight[:256]), 1e-6, norms_values=True)
        gemma.write(x[:, :3072], zero, zero, norms_all)
        gemma.transform_queries(x[:, :2048], zero, norms_all)
        gemma.write(x[:, :3072], zero, zero, QKTransform(x[:, :64].float(), norms_all.norm_weights, 1e-6))
        paged.store(*x.view(1, 32, 128)[:, 16:].chunk(2, dim=1), zero)
        latent = LatentCache(mla_need("decode", "bfloat16", **shared), fused, 1)
        transform = LatentTransform(x[:, :64].float(), x[0, :512], 1e-6)
        latent.write(x[:, :3072].view(1, 16, 192), x[:, :576], zero, zero, transform)


@pytest.mark.parametrize("architecture", ["sm80", "sm90"])
def test_ops_compile(architecture):
    assert_compiles(launch_every_op, architecture)
