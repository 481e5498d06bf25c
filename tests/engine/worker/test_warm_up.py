"""Tests that warm-up launches every Triton variant that serving does."""

import pytest

from tests.planning.support import DEEPSEEK, DENSE, FP8, GLM_5, MOE, SPARSE, write_model
from tests.support.rehearsal import rehearse

SHALLOW = DEEPSEEK | FP8 | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}
TREES = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 8}
HYBRID = DENSE | {"architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 2, "full_attention_interval": 2}
HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
HYBRID |= {"linear_value_head_dim": 128, "head_dim": 256}
FEW_NGRAMS = {"speculative_algorithm": "NGRAM", "max_running_requests": 16}
QWEN3_VL = {
    "architectures": ["Qwen3VLMoeForConditionalGeneration"],
    "text_config": MOE | {"num_hidden_layers": 2, "norm_topk_prob": True},
    "vision_config": {"depth": 1, "deepstack_visual_indexes": [0], "out_hidden_size": MOE["hidden_size"]},
}
QWEN3_5 = QWEN3_VL | {"architectures": ["Qwen3_5ForConditionalGeneration"]}
QWEN3_5["text_config"] = MOE | {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 256}
QWEN3_5["text_config"] |= {"vocab_size": 248_320, "intermediate_size": 4096, "mtp_num_hidden_layers": 1}
IMAGES = {"attention_backend": "triton", "enable_multimodal": True, "max_running_requests": 16}
STACKS = {
    "images": (QWEN3_VL, IMAGES),
    "images with state and MTP": (QWEN3_5, IMAGES | {"speculative_algorithm": "NEXTN"}),
    "hybrid with drafts": (HYBRID, {"attention_backend": "triton"} | FEW_NGRAMS),
    "LoRA": (MOE | {"num_hidden_layers": 1}, {"attention_backend": "triton", "enable_lora": True} | FEW_NGRAMS),
    "moe": (MOE | {"num_hidden_layers": 1}, {"attention_backend": "triton"}),
    "mla with trees": (SHALLOW | {"num_nextn_predict_layers": 1}, {"attention_backend": "triton"} | TREES),
    "the fallback": (MOE | {"num_hidden_layers": 1}, {"attention_backend": "triton", "model_impl": "transformers"}),
    "sparse without graphs": (SHALLOW | SPARSE, {"disable_cuda_graph": True, "kv_cache_dtype": "fp8_e4m3"}),
    "shared picks with MTP": (
        SHALLOW | GLM_5 | {"index_topk_pattern": "FS", "num_nextn_predict_layers": 1},
        {"speculative_algorithm": "EAGLE", "max_running_requests": 16},
    ),
}
SLOW = ("LoRA", "the fallback", "images")


@pytest.mark.parametrize("stack", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(SLOW)) for n in STACKS])
def test_no_triton_kernel_compiles_while_serving(stack, tmp_path):
    config, flags = STACKS[stack]
    starting, serving = rehearse(model_path=str(write_model(tmp_path, config)), **flags)
    assert serving and not set(serving) - set(starting)
