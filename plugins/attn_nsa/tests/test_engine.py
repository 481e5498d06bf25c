"""Tiny DeepSeek V3.2 and GLM-5.2 models on a whole engine, against transformers."""

from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace

from core import Engine, embedded
from core.engine.worker.startup.build import build
from core.testing.models import (
    assert_matches,
    edit_config,
    greedy,
    logprob_gaps,
    random_prompt,
    write_checkpoint,
    write_quantized,
)
from core_attn_nsa import DECODE_FLAG, PREFILL_FLAG

LIMITS = {"max_total_tokens": 256, "max_running_requests": 4}


@pytest.mark.parametrize(("family", "layers"), [("deepseek-v3.2", 1), ("glm-5.2", 2)])
@pytest.mark.usefixtures("quick_probes")
def test_triton_kernels_with_overlap_match_transformers(family, layers, tmp_path, monkeypatch):
    def build_as_on_a_gpu(plan):
        options = plan.options | dict.fromkeys([PREFILL_FLAG, DECODE_FLAG], "triton")
        return build(replace(plan, options=options, fused_ops=True, overlap=True))

    monkeypatch.setattr(embedded, "build", build_as_on_a_gpu)
    monkeypatch.setattr("core.engine.worker.startup.probe.attention_case", Mock())  # Too slow here.
    model = write_checkpoint(tmp_path, family, num_hidden_layers=layers, index_topk=4)
    engine = Engine(tmp_path, dtype="float32", chunked_prefill_size=7, page_size=4, **LIMITS)
    prompts = [random_prompt(4), random_prompt(9)]
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(3, prompt_logprobs_from=0)), strict=True):
        assert_matches(model, prompt, output)


def test_block_fp8_matches_transformers_after_a_prefix_hit_and_after_preemption(tmp_path):
    model, first = write_quantized(tmp_path, "deepseek-v3.2-fp8-block"), random_prompt(36)
    engine = Engine(tmp_path, dtype="float32", chunked_prefill_size=24, max_total_tokens=96)
    assert_matches(model, first, engine.generate([first], greedy(prompt_logprobs_from=0))[0])
    prompts = [first[:33] + random_prompt(9), random_prompt(30)]
    outputs = engine.generate(prompts, greedy(20))
    assert outputs[0].cached_tokens == 32 and any(output.preemptions for output in outputs)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(model, prompt, output)


def test_the_oracle_tells_sparse_attention_from_dense(tmp_path):
    model, prompt = write_checkpoint(tmp_path, "deepseek-v3.2"), random_prompt(40)
    edit_config(tmp_path, index_topk=64)
    (output,) = Engine(tmp_path, dtype="float32", **LIMITS).generate([prompt], greedy())
    with pytest.raises(AssertionError):
        assert_matches(model, prompt, output)


def test_a_packed_cache_matches_transformers_with_the_same_rounding(tmp_path):
    def rounded(x):
        step = (x.abs().amax(dim=-1, keepdim=True) / 448).log2().ceil().exp2()
        return (x / step).to(torch.float8_e4m3fn).float() * step

    # Every position is selected, so that only the latents' rounding counts.
    model = write_checkpoint(tmp_path, "deepseek-v3.2", kv_lora_rank=128, num_hidden_layers=1, index_topk=64)
    model.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(lambda module, inputs, out: rounded(out))
    engine, prompt = Engine(tmp_path, dtype="float32", kv_cache_dtype="fp8_e4m3", **LIMITS), random_prompt(30)
    assert_matches(model, prompt, engine.generate([prompt], greedy(prompt_logprobs_from=0))[0])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek-v3.2", "glm-5.2"])
def test_bfloat16_under_graphs_strays_from_transformers_no_further_than_torch(family, tmp_path):
    model, prompts = write_checkpoint(tmp_path, family), [random_prompt(5 + 13 * n) for n in range(11)]

    def mean_gap(kernel):
        flags = dict.fromkeys([PREFILL_FLAG, DECODE_FLAG], kernel)
        engine = Engine(tmp_path, max_total_tokens=4096, max_running_requests=8, **flags)
        assert bool(engine.plan.graph_batch_sizes) == (kernel == "triton")
        gaps = logprob_gaps(model, prompts, engine.generate(prompts, greedy(24)))
        return sum(gaps) / len(gaps)

    assert mean_gap("triton") < 1.5 * mean_gap("torch")
