"""The stack that a GPU gets: for real where there is one, and in Triton's interpreter otherwise."""

import pytest
from msgspec.structs import replace

from core import Engine, SamplingParams, embedded
from core.engine.build import build
from tests.support.checkpoints import write_checkpoint
from tests.support.oracle import assert_matches, greedy, logprob_gaps, random_prompt


def test_triton_kernels_with_overlap_match_transformers(tiny, monkeypatch):
    def build_as_on_a_gpu(plan):
        factory = "core.backends.triton.attention.gqa:make_kernel"
        bindings = tuple(replace(each, factory=factory) if each.phase else each for each in plan.bindings)
        return build(replace(plan, bindings=bindings, fused_ops=True, overlap=True))

    monkeypatch.setattr(embedded, "build", build_as_on_a_gpu)
    folder, model = tiny("qwen3")
    engine = Engine(folder, dtype="float32", chunked_prefill_size=24, max_total_tokens=64, page_size=8)
    prompts = [random_prompt(30), random_prompt(6), random_prompt(7)]
    outputs = engine.generate(prompts, greedy(12, prompt_logprobs_from=0))
    assert any(output.preemptions for output in outputs)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(model, prompt, output)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton", "flashinfer", "torch"])
def test_bfloat16_under_graphs_stays_close_to_transformers(backend, tmp_path):
    model = write_checkpoint(tmp_path, "qwen3", head_dim=128)
    engine = Engine(tmp_path, attention_backend=backend, max_total_tokens=4096, max_running_requests=8)
    assert engine.plan.overlap
    assert engine.plan.graph_batch_sizes == (() if backend == "torch" else (1, 2, 4, 8))
    prompts = [random_prompt(5 + 13 * n) for n in range(11)]
    params = [SamplingParams(max_tokens=5 + 3 * n, ignore_eos=True, logprobs=0, top_p=0.9) for n in range(11)]
    gaps = logprob_gaps(model, prompts, engine.generate(prompts, params))
    assert sum(gaps) / len(gaps) < 0.03
    assert max(gaps) < 0.25
