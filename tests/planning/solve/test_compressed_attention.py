"""Plans for DeepSeek-V4's attention: its backends, and the memory of its two caches."""

import pytest
import torch

from core.engine.runner.runner import allocate_caches
from core.engine.worker.startup.build import build_context
from core.testing.models import plan_for
from core_deepseek_v4.tiny import TINY

FLASH = TINY | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "vocab_size": 1024,
    "hidden_size": 256,
    "max_position_embeddings": 65536,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "compress_rate_hca": 128,
    "index_topk": 512,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_nextn_predict_layers": 1,
}


@pytest.mark.parametrize("gpu", ["a100", "l40s", "h200", "b200"])
def test_every_gpu_gets_the_triton_kernels_in_graphs(plan, model, gpu):
    report = plan(model(FLASH), "--gpu", gpu, "--speculative-algorithm EAGLE")
    assert report.backends("attention") == {"dsv4"}
    assert "without CUDA graphs" not in report.notes


def test_the_swa_pool_gets_half_the_memory_unless_a_ratio_is_given(plan, model):
    report = plan(model(FLASH), "--gpu h200")
    assert "--swa-full-tokens-ratio is taken as 0.041" in report.notes
    for ratio in (0.1, 0.25):
        given = plan(model(FLASH), f"--gpu h200 --swa-full-tokens-ratio {ratio}")
        assert "is taken as" not in given.notes
        assert given.json["kv"]["sliding"]["tokens"] / given.json["kv"]["tokens"] == pytest.approx(ratio, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu h200 --speculative-algorithm EAGLE --speculative-eagle-topk 2", "mask tree"),
        ("--gpu a100 --kv-cache-dtype fp8_e4m3", "cannot write an fp8_e4m3 cache on sm80"),
        ("--gpu h200 --attention-backend triton", "compressed"),
    ],
)
def test_what_the_kernels_cannot_do_is_refused(plan, model, flags, cause):
    assert cause in plan(model(FLASH), flags).refusal


@pytest.mark.parametrize(
    ("flags", "per_token"),
    [
        ({}, (8000, 192_512)),
        ({"page_size": 128}, (6880, 192_512)),
        ({"kv_cache_dtype": "fp8_e4m3", "speculative_algorithm": "EAGLE"}, (4000, 171_008)),
    ],
)
def test_the_plan_counts_every_byte_of_both_caches(model, flags, per_token):
    plan = plan_for(
        model(FLASH), dtype="bfloat16", load_format="dummy", max_total_tokens=4096, skip_tokenizer_init=True, **flags
    )
    assert (plan.kv.bytes_per_token, plan.kv.sliding.bytes_per_token) == per_token
    context, roles = build_context(plan, torch.device("meta")), ["target", "draft"][: 1 + bool(plan.draft)]

    def allocated(pages):
        caches = [
            each for role in roles for group in allocate_caches(plan, role, context, pages) for each in group.values()
        ]
        return sum(each.nbytes for cache in caches for each in vars(cache).values() if isinstance(each, torch.Tensor))

    assert allocated(4096 // plan.kv.page_size) - allocated(0) == plan.kv.size(4096)
