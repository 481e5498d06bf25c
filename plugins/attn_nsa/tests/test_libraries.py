"""FlashMLA and TensorRT-LLM. Without a GPU, each call is checked against its real signature and then emulated."""

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, tl

from core.api import E4M3
from core.testing.kernels import ARCHITECTURE, ON_GPU
from core.testing.libraries import check_trtllm_mla_shapes, import_without_init, operand, stand_in

from .sparse import GLM, check, check_every_size, run_without_tokens, sparse_kernel, sparse_need

BF16 = torch.bfloat16
LAYERS = {
    "flashmla_sparse": {"device": "sm90"},
    "flashmla_kv": {"device": "sm90", "kv_dtype": E4M3, "page_size": 64},
    "trtllm": {"device": "sm100", "page_size": 32},
}


def attend(queries, rows, indices, scale):
    """Attend to the selected slots, whose keys `rows` reads. An index of -1 is padding."""
    results = []
    for q, picks in zip(queries.float(), indices, strict=True):
        keys = rows(picks[picks >= 0]).float()
        results.append((q @ keys.T * scale).softmax(-1) @ keys[:, :512])
    return torch.stack(results).to(BF16)


def flash_mla_sparse_fwd(call):
    tokens, heads, _ = call.q.shape
    assert heads in (64, 128) and call.d_v == 512 and call.attn_sink is call.topk_length is None
    q, kv = operand(call.q, BF16, tokens, heads, 576), operand(call.kv, BF16, len(call.kv), 1, 576)
    indices = operand(call.indices, torch.int32, tokens, 1, 2048)
    assert q.isfinite().all()
    return attend(q, lambda slots: kv[slots, 0], indices[:, 0], call.sm_scale), None, None


def get_mla_metadata(call):
    operand(call.cache_seqlens, torch.int32, len(call.cache_seqlens))
    assert call.is_fp8_kvcache and call.num_heads_k == 1
    planned = [len(call.cache_seqlens), call.num_q_tokens_per_head_k, call.num_heads_q, call.topk]
    return torch.tensor(planned), torch.zeros(len(call.cache_seqlens) + 1, dtype=torch.int32)


def flash_mla_with_kvcache(call):
    tokens, _, heads, _ = call.q.shape
    assert heads in (64, 128) and call.head_dim_v == 512 and call.is_fp8_kvcache and not call.causal
    assert call.tile_scheduler_metadata.tolist() == [tokens, heads, heads, 2048]
    assert len(call.num_splits) - 1 == len(call.block_table) == len(call.cache_seqlens) == tokens
    q, indices = operand(call.q, BF16, tokens, 1, heads, 576), operand(call.indices, torch.int32, tokens, 1, 2048)
    cache = operand(call.k_cache, torch.float8_e4m3fn, len(call.k_cache), 64, 1, 656).view(torch.uint8).view(-1, 656)

    def unpack(slots):
        codes, scales, rotary = cache[slots].split([512, 16, 128], dim=1)
        latents = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, dim=1)
        return torch.cat([latents, rotary.view(BF16)], dim=1)

    return attend(q[:, 0], unpack, indices[:, 0], call.softmax_scale)[:, None], None


def trtllm_batch_decode_with_kv_cache_mla(call):
    sizes = call.kv_lora_rank, call.qk_rope_head_dim, call.sparse_mla_top_k
    check_trtllm_mla_shapes(pytest.importorskip("flashinfer").mla, call.query, call.kv_cache, *sizes, call.block_tables)
    tokens, _, heads, _ = call.query.shape
    q, picks = (
        operand(call.query, BF16, tokens, 1, heads, 576),
        operand(call.block_tables, torch.int32, tokens, 1, 2048),
    )
    rows = operand(call.kv_cache, BF16, len(call.kv_cache), 32, 576).flatten(0, 1)
    lengths = operand(call.seq_lens, torch.int32, tokens)
    # The kernel reads as many indices as the length says, even if they are padding.
    assert torch.equal(picks[:, 0] >= 0, torch.arange(2048) < lengths[:, None]) and lengths.max() <= call.max_seq_len
    assert call.bmm2_scale == 1 and not call.workspace_buffer[: 8 * 2**20].any()
    operand(call.out, BF16, tokens, 1, heads, 512)[:, 0] = attend(
        q[:, 0], rows.__getitem__, picks[:, 0], call.bmm1_scale
    )


@pytest.fixture
def emulated(monkeypatch, name):
    if ON_GPU:
        pytest.skip("the stand-ins are for hosts without a GPU")
    if name == "trtllm":
        stand_in(monkeypatch, pytest.importorskip("flashinfer").mla, trtllm_batch_decode_with_kv_cache_mla)
    else:
        module = import_without_init(monkeypatch, "sgl_kernel.flash_mla")
        for each in (flash_mla_sparse_fwd, get_mla_metadata, flash_mla_with_kvcache):
            stand_in(monkeypatch, module, each)
        monkeypatch.setattr("core_attn_nsa.flashmla.flash_mla", module)

    def widened(handle):  # The interpreter would multiply bfloat16's bits as integers.
        values = torch.tensor(handle.data.view("int16")).view(BF16).float()
        return TensorHandle(values.numpy(), tl.float32)

    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("phase", "shapes", "span"),
    [("prefill", [(3, 70), (1, 2100)], 0), ("decode", [(1, 1), (1, 130)], 0), ("verify", [(2, 9), (2, 70)], 5)],
    ids=["prefill", "decode", "verify"],
)
def test_calls_fit_the_library_and_match_the_formula(emulated, name, phase, shapes, span):
    kernel = sparse_kernel(name, sparse_need(phase, "bfloat16", mask="tree", **LAYERS[name]))
    kernel._scratch._bytes[: 2**22] = 255  # Padded heads must not read stale scratch memory.
    check(kernel, shapes, tree_span=span)
    run_without_tokens(kernel)


@pytest.mark.parametrize("name", LAYERS)
def test_glms_heads_and_shared_picks_fit_the_library(emulated, name):
    check(sparse_kernel(name, sparse_need("decode", "bfloat16", **GLM, **LAYERS[name])), [(1, 3), (1, 70)])


@pytest.mark.parametrize("name", ["flashmla_sparse"])
@pytest.mark.parametrize(("device", "heads", "padded"), [("sm90", 16, 64), ("sm90", 96, 128), ("sm100", 16, 128)])
def test_heads_are_padded_as_each_gpu_asks(emulated, name, device, heads, padded):
    kernel = sparse_kernel(name, sparse_need("decode", "bfloat16", heads=heads, device=device))
    assert kernel._gathered._padded_heads == padded


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("phase", "replay"), [("prefill", False), ("decode", False), ("decode", True), ("verify", True)]
)
def test_on_the_gpu(name, phase, replay):
    if ARCHITECTURE not in (("sm100", "sm103") if name == "trtllm" else ("sm90", "sm100")):
        pytest.skip("not offered on this GPU")
    pytest.importorskip("flashinfer" if name == "trtllm" else "sgl_kernel")
    need = sparse_need(phase, "bfloat16", **LAYERS[name] | {"device": ARCHITECTURE})
    check_every_size(sparse_kernel(name, need), replay)
