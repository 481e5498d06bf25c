"""Tests the kernels and overlap that a GPU gets: on a GPU if there is one, or else in Triton's interpreter."""

from statistics import median

import pytest
import torch

from core import Engine, SamplingParams, embedded
from core.backends.torch import linear, moe
from core.engine.worker.startup.build import build
from core.testing.models import (
    QUANTIZED,
    assert_matches,
    greedy,
    logprob_gaps,
    random_prompt,
    write_checkpoint,
    write_quantized,
)
from core.testing.models.microscaled import MICROSCALED
from tests.support.stacks import as_on_a_gpu


@pytest.mark.usefixtures("quick_probes")
def test_triton_kernels_with_overlap_match_transformers(tiny, monkeypatch):
    monkeypatch.setattr(embedded, "build", lambda plan: build(as_on_a_gpu(plan)))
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


def rounded_as_input_to(weights, x):
    """Round `x` as FP8 kernels round their inputs: to e4m3, with one scale for each 128 input features."""
    if weights.tensors["weight"].dtype != torch.float8_e4m3fn:
        return x
    groups = x.float().split(128, dim=1)
    steps = [group.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 448 for group in groups]
    rounded = [(group / step).to(torch.float8_e4m3fn).float() * step for group, step in zip(groups, steps, strict=True)]
    return torch.cat(rounded, dim=1).to(x.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*QUANTIZED, "deepseek-fp4-experts", "compressed-mixed"])
def test_a_quantized_model_strays_from_transformers_no_further_than_rounding_explains(case, tmp_path, monkeypatch):
    oracle, prompts = (
        write_quantized(tmp_path, MICROSCALED.get(case, case)),
        [random_prompt(3 + 4 * n) for n in range(16)],
    )

    def typical_gap(engine):  # The median, because rounding can tip a token to another expert.
        return median(logprob_gaps(oracle, prompts, engine.generate(prompts, greedy(24))))

    flags = {"dtype": "bfloat16", "max_total_tokens": 4096, "max_running_requests": 16}
    # The built-in attention, because no other has these tiny heads prebuilt.
    on_gpu = typical_gap(Engine(tmp_path, attention_backend="nsa" if "v3.2" in case else "triton", **flags))
    reference = Engine(tmp_path, device="cpu", **flags)
    run, project = linear.PlainLinear.run, moe._project
    monkeypatch.setattr(linear.PlainLinear, "run", lambda self, w, x: run(self, w, rounded_as_input_to(w, x)))
    monkeypatch.setattr(moe, "_project", lambda x, w, expert: project(rounded_as_input_to(w, x), w, expert))
    assert on_gpu < 1.5 * typical_gap(reference)
