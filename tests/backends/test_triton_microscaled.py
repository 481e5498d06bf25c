"""The Triton GEMM for MXFP4 and MXFP8, against weights that the tests dequantize and against a float32 formula."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from core.api import MXFP4, MXFP8, Weights
from core.api.kernels.products import Work
from core.backends.triton import gemm
from core.backends.triton.gemm.layers import make_linear
from core.backends.triton.gemm.microscaled import tiles
from core.backends.triton.gemm.microscaled.decode import mxfp4, mxfp8
from core.backends.triton.gemm.microscaled.kernel import _as_operand, _as_outputs
from core.backends.triton.gemm.microscaled.layout import Packed
from core.backends.triton.gemm.microscaled.tiles import Tile
from core.testing.kernels import (
    DEVICE,
    GPU_TOKEN_COUNTS,
    HALF,
    SHARED_MEMORY_KIB,
    assert_compiles,
    context,
    linear_need,
    matrix_case,
    moe_need,
)
from core.testing.models.microscaled import mx_encoder

(LINEAR,), (MOE,) = gemm.core_quant_methods(), gemm.core_moe_runners()
BITS = {MXFP4: 4, MXFP8: 8}
GPT_OSS = {"activation": "swiglu_oai", "swiglu_limit": 7.0, "bias": True}
DEEPSEEK_V4 = {"swiglu_limit": 10.0, "routed": True}


def random_weights(bits, rows, columns):
    tensors, matrix = mx_encoder(bits)(rows, columns)
    return {name: each.to(DEVICE) for name, each in tensors.items()}, matrix.to(DEVICE)


@triton.jit
def decode_chunk(words_ptr, out_ptr, DECODE: tl.constexpr, PLANES: tl.constexpr, dtype: tl.constexpr):
    words_ptr = words_ptr.to(tl.pointer_type(tl.uint32))
    planes = ()
    for plane in tl.static_range(PLANES):
        planes += (tl.load(words_ptr + plane * 512 + tl.arange(0, 512)[None, None, :]),)
    scales = tl.load(words_ptr + PLANES * 512 + tl.arange(0, 32)[None, None, :])
    transposed = _as_outputs(_as_operand(DECODE(planes, scales, dtype), tl.int16))
    tl.store(out_ptr + tl.arange(0, 64)[:, None] + 64 * tl.arange(0, 64)[None, :], transposed)


@pytest.mark.parametrize(("dtype", "spread", "shift"), [("bfloat16", 60, 70), ("bfloat16", 3, -70), ("float16", 6, 0)])
@pytest.mark.parametrize(("bits", "decoder"), [(4, mxfp4), (8, mxfp8)])
def test_decoding_is_exact(bits, decoder, dtype, spread, shift):
    """This covers bfloat16 on a CPU too, where the interpreter's dot does not."""
    tensors, matrix = random_weights(bits, 64, 64)
    moved = shift - torch.randint(spread, (64, 2), device=DEVICE)
    tensors["weight_scale"] = (tensors["weight_scale"] + moved).byte()
    packed = Packed.of(Weights(tensors, None, None), bits, getattr(torch, dtype), gated=False)
    out = torch.empty((64, 64), dtype=torch.int16, device=DEVICE)
    decode_chunk[(1,)](packed.words, out, decoder, bits // 4, getattr(tl, dtype))
    expected = matrix.double() * 2.0 ** moved.double().repeat_interleave(32, 1)
    assert torch.equal(out.view(getattr(torch, dtype)).double() * packed.factors, expected)


@pytest.mark.parametrize(
    ("weight_format", "tokens", "tile"),
    [
        (MXFP4, 3, Tile(128, 256, stages=2, splits=2)),
        (MXFP4, 130, Tile(64, 128, stages=2, band=8)),
        (MXFP8, 17, Tile(128, 128, stages=2, splits=3)),
    ],
)
def test_a_linear_layer_that_fills_no_tile(weight_format, tokens, tile):
    need, (tensors, matrix) = (
        linear_need(weight_format, 72, 288, bias=True),
        random_weights(BITS[weight_format], 72, 288),
    )
    kernel = make_linear(need, replace(context(HALF), choose=lambda *_: tile))
    x, bias = (torch.randn(shape, device=DEVICE).to(kernel.context.dtype) for shape in ((tokens, 288), (72,)))
    prepared, expected = kernel.prepare(Weights(tensors, bias, None)), x.float() @ matrix.T + bias
    for _ in range(2):  # Split-K must leave its counters at zero.
        torch.testing.assert_close(kernel.run(prepared, x).float(), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(
    ("weight_format", "traits", "token_counts"),
    [
        (MXFP4, GPT_OSS, (1, 9)),
        (MXFP4, DEEPSEEK_V4 | {"ep_size": 2}, (1, 9)),
        (MXFP8, {"activation": "relu2", "gated": False}, (5,)),
    ],
)
def test_experts(weight_format, traits, token_counts):
    case = matrix_case(MOE, moe_need(weight_format, **{"hidden": 96, "intermediate": 32, "experts": 4} | traits))
    for tokens in token_counts:
        case.check(tokens)


def test_tiles_that_are_halved(monkeypatch):
    """Both experts get every token, so their last tiles are a quarter full, just over that, and just over half."""
    monkeypatch.setattr(tiles, "tile_tokens", lambda *_: 32)
    monkeypatch.setattr(tiles, "tiles_for", lambda *_: [Tile(64, 64, stages=2, halvings=2)])
    case = matrix_case(MOE, moe_need(MXFP4, hidden=32, intermediate=32, experts=2))
    for tokens in (40, 9, 17):
        case.check(tokens)


@pytest.mark.parametrize("columns", [32, 736, 2880, 4096, 7168])
def test_no_split_is_empty_or_shares_a_halved_tile(columns):
    for tile_tokens in (8, 32, 128):
        for tile in tiles.tiles_for(4, Work(64, columns, 1, tile_tokens, 1, 8, 2, ordered=tile_tokens > 8), 132):
            steps = -(-columns // tile.columns)
            assert (tile.splits - 1) * -(-steps // tile.splits) < steps
            assert tile.splits == 1 or not tile.halvings


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        GPT_OSS | {"hidden": 2880, "intermediate": 736, "experts": 128, "top_k": 4},
        DEEPSEEK_V4 | {"hidden": 4096, "intermediate": 2048, "experts": 64, "top_k": 6, "ep_size": 4},
    ],
)
def test_real_experts_at_every_size_and_in_a_graph(sizes):
    case = matrix_case(MOE, moe_need(MXFP4, **sizes))
    for tokens in GPU_TOKEN_COUNTS:
        case.check(tokens)
    case.check(1, replay=True)


def launch_experts(architecture, tokens=1031):
    sizes = {"hidden": 1056, "intermediate": 256, "experts": 2, "device": architecture, "dtype": "bfloat16"}
    experts = matrix_case(MOE, moe_need(MXFP4, **sizes, **GPT_OSS))
    experts.run(*experts.inputs(tokens))


def launch_every_variant(architecture):
    launch_experts(architecture, tokens=1)
    linear = matrix_case(LINEAR, linear_need(MXFP8, 128, 1024, device=architecture, dtype="float16"))
    linear.run(*linear.inputs(16))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_the_largest_tiles_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_experts, architecture)
