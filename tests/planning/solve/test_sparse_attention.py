"""Plans for DeepSeek V3.2 and GLM-5, with the plugin and without it."""

import pytest

from core_attn_nsa import core_attention_backends
from tests.planning.support import DEEPSEEK, FP8, GLM_5, SPARSE

NSA, _ = core_attention_backends()
V32 = DEEPSEEK | FP8 | SPARSE
FP8_CACHE = "--kv-cache-dtype fp8_e4m3"


@pytest.mark.parametrize("gpu", ["a100", "l40s", "h200", "b200", "rtxpro6000"])
@pytest.mark.parametrize("flags", ["", FP8_CACHE, "--attention-backend dsa"])
def test_every_gpu_gets_sparse_attention(plan, model, gpu, flags):
    report = plan(model(V32 | {"num_hidden_layers": 4}), "--gpu", gpu, flags)
    assert report.backends("attention") == {"nsa"}
    untried = any(note.startswith("never run on") and "attention:nsa" in note for note in report.json["notes"])
    assert untried == (report.json["device"] not in NSA.has_run_on)
    assert "without CUDA graphs" not in report.notes


def test_without_the_plugin_the_refusal_says_what_to_install(install, core, plan, model):
    install()
    report = plan(model(V32), "--gpu h200 --context-length 999999")
    assert "sparse_mla; install core-attn-nsa" in report.refusal
    assert "--context-length is 999999" in report.refusal
    status, _, errors = core("serve", model(V32), "--load-format dummy --port 0")
    assert status == 3 and "install core-attn-nsa" in errors
    assert "absent; install core-attn-nsa" in plan(model(V32), "--dsa-decode-backend trtllm").refusal


@pytest.mark.parametrize("backend", ["triton", "flashinfer", "torch"])
@pytest.mark.parametrize("flag", ["--attention-backend", "--prefill-attention-backend"])
def test_a_dense_backend_is_refused(plan, model, flag, backend):
    report = plan(model(V32), "--gpu h200", flag, backend)
    assert "cannot run variant sparse_mla" in report.refusal
    assert report.fixes == [f"drop {flag}"]


def test_auto_does_not_fall_back_on_a_dense_backend(plan, model):
    assert "no backend fits" in plan(model(V32), "--gpu h200 --exclude-backend attention:nsa").refusal


@pytest.mark.parametrize("prefix", ["--nsa", "--dsa"])
@pytest.mark.parametrize(
    ("kernel", "flags", "page_size"),
    [
        ("flashmla_sparse", "--gpu h200", 16),
        ("flashmla_kv", f"--gpu h200 {FP8_CACHE}", 64),
        ("trtllm", "--gpu b200 --kv-cache-dtype bfloat16", 32),
    ],
)
def test_a_kernel_that_fits_settles_the_page_size(plan, model, prefix, kernel, flags, page_size):
    report = plan(model(V32), flags, f"{prefix}-prefill-backend {kernel} {prefix}-decode-backend {kernel}")
    assert report.backends("attention") == {"nsa"}
    assert report.json["kv"]["page_size"] == page_size


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("kernel", "flags", "reason"),
    [
        ("trtllm", "--gpu h200", "device sm90 (it takes sm100, sm103)"),
        ("trtllm", f"--gpu b200 {FP8_CACHE}", "kv dtype fp8_e4m3"),
        ("trtllm", "--gpu b200 --assume flashinfer-python==0.6.3", "needs flashinfer-python"),
        ("flashmla_sparse", "--gpu a100", "device sm80"),
        ("flashmla_sparse", f"--gpu h200 {FP8_CACHE}", "kv dtype fp8_e4m3"),
        ("flashmla_sparse", "--gpu h200 --assume sglang-kernel==0.4.3", "needs sglang-kernel"),
        ("flashmla_kv", "--gpu h200", "kv dtype bfloat16"),
        ("flashmla_kv", f"--gpu h200 {FP8_CACHE} --page-size 16", "page size 16"),
    ],
)
def test_a_kernel_that_does_not_fit_is_refused(plan, model, phase, kernel, flags, reason):
    report = plan(model(V32), flags, f"--dsa-{phase}-backend {kernel}")
    assert f"attention ({phase})" in report.refusal
    assert f"--nsa-{phase}-backend {kernel}" in report.refusal and reason in report.refusal
    assert f"drop --nsa-{phase}-backend" in report.fixes


def test_a_page_size_that_nobody_asked_for_is_not_blamed(plan, model):
    assert "page size" not in plan(model(V32), "--gpu h200 --nsa-decode-backend trtllm").refusal


def test_a_gpu_gets_torch_only_when_asked_and_then_without_graphs(plan, model):
    folder = model(V32 | {"index_topk": 4096})
    assert "index topk 4096" in plan(folder, "--gpu h200").refusal
    assert (
        "without CUDA graphs" in plan(folder, "--gpu h200 --nsa-prefill-backend torch --nsa-decode-backend torch").notes
    )


def test_the_flags_have_no_effect_on_a_dense_model(plan, model):
    assert "--nsa-decode-backend has no effect" in plan(model(DEEPSEEK), "--gpu h200 --dsa-decode-backend trtllm").notes


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"index_topk": 0}, "index_topk"),
        ({"index_head_dim": 32}, "index_head_dim"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_an_impossible_indexer_is_named(plan, model, change, key):
    assert key in plan(model(V32 | change), "--gpu h200").refusal


@pytest.mark.parametrize(
    ("change", "indexers"),
    [
        ({}, 6),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, 3),
        ({"index_topk_pattern": "FSSSFS", "index_topk_freq": 2}, 2),
        ({"indexer_types": ["full", *["shared"] * 6], "index_topk_pattern": "FFFFFF"}, 1),
    ],
)
@pytest.mark.parametrize(("flags", "row", "key"), [("", 1152, 256), (FP8_CACHE, 656, 132)])
def test_only_layers_with_an_indexer_pay_for_index_keys(plan, model, change, indexers, flags, row, key):
    report = plan(model(V32 | GLM_5 | change), "--gpu h200", flags)
    assert report.json["kv"]["bytes_per_token"] == 6 * row + indexers * key
    assert sum(each["kind"] == "attention" for each in report.json["bindings"]) == 2  # One kernel for each phase.


def test_the_reserve_counts_a_steps_shared_picks(plan, model):
    own, shared = (
        plan(model(V32 | GLM_5 | {"index_topk_freq": each}), "--gpu h200 --context-length 9000").json["memory"][
            "reserve"
        ]
        for each in (1, 4)
    )
    assert 8192 * 2048 * 4 < shared - own < 2 * 8192 * 2048 * 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"index_topk_pattern": "SFFFFF"}, "index_topk_pattern leaves the first layer without an indexer"),
        ({"index_topk_pattern": "FSX"}, 'index_topk_pattern is "FSX"'),
        ({"indexer_types": ["full"]}, "indexer_types has 1 entries for 6 layers"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave is False"),
        ({"mlp_layer_types": ["dense", "moe"]}, "mlp_layer_types is"),
    ],
)
def test_a_glm_config_that_cannot_be_served_is_named(plan, model, change, cause):
    assert cause in plan(model(V32 | GLM_5 | change), "--gpu h200").refusal
