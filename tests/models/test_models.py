"""Tests each family against transformers, in float32, on whichever backends this host negotiates."""

import pytest
import torch
import transformers

from core import Engine
from core.testing.models import FAMILIES, assert_matches, greedy, random_prompt
from tests.support.published import SMOLLM2

CHUNK = 48
# Each of these differs from another hybrid in a detail that the tests of layouts and of ranks cover in every run.
SLOW = {"qwen3.5-with-tower", "qwen3.5-moe", "qwen3.5-moe-with-tower", "nemotron-h", "nemotron-3-nano"}
TINY = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FAMILIES]


@pytest.fixture(scope="module", params=[*TINY, pytest.param(SMOLLM2, marks=[pytest.mark.hub, pytest.mark.slow])])
def pair(request, tiny):
    if request.param == SMOLLM2:
        path, model = SMOLLM2, transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    else:
        path, model = tiny(request.param)
    limits = {"chunked_prefill_size": CHUNK, "max_total_tokens": 192, "max_running_requests": 6}
    return Engine(path, dtype="float32", swa_full_tokens_ratio=1, **limits), model


@pytest.fixture
def engine(pair):
    assert pair[0].flush_cache()
    return pair[0]


@pytest.fixture
def model(pair):
    return pair[1]


def test_alone(engine, model):
    prompt = random_prompt(21)
    (output,) = engine.generate([prompt], greedy(20, prompt_logprobs_from=0))
    assert len(output.prompt_logprobs) == len(prompt)
    assert_matches(model, prompt, output)
    generated = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20, eos_token_id=None)
    assert output.token_ids == generated[0, len(prompt) :].tolist()


def test_in_a_batch_that_mixes_prefill_with_decode(engine, model):
    prompts = [random_prompt(length) for length in (1, 5, 40, 16, 17, 33, 2, 9)]
    lengths = [9, 3, 6, 1, 7, 4, 12, 5]
    outputs = engine.generate(prompts, [greedy(length, prompt_logprobs_from=0) for length in lengths])
    assert [output.completion_tokens for output in outputs] == lengths
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(model, prompt, output)


def test_chunked(engine, model):
    prompt = random_prompt(3 * CHUNK + 1)
    (output,) = engine.generate([prompt], greedy(prompt_logprobs_from=0))
    assert len(output.prompt_logprobs) == len(prompt)
    assert_matches(model, prompt, output)


def stem(engine):
    """Return what a prompt must begin with to get a hit: a recurrent state has its first snapshot at 64 tokens."""
    return random_prompt(64) if engine.plan.kv.state else []


def test_after_a_prefix_hit(engine, model):
    first = stem(engine) + random_prompt(45)
    (earlier,) = engine.generate([first], greedy())
    follow_up, branch = first + earlier.token_ids + [7], first[:-5] + random_prompt(9)
    scoring = greedy(prompt_logprobs_from=len(first) - 25)
    outputs = engine.generate([follow_up, branch, first], [greedy(), greedy(), scoring])
    assert [output.cached_tokens for output in outputs] == ([64] * 3 if stem(engine) else [48, 32, 16])
    assert len(outputs[2].prompt_logprobs) == 25
    for prompt, output in zip([follow_up, branch, first], outputs, strict=True):
        assert_matches(model, prompt, output)


def test_sharing_a_prefix_within_one_step(engine, model):
    prompts = [stem(engine) + random_prompt(32) + random_prompt(3, seed) for seed in range(3)]
    outputs = engine.generate(prompts, greedy(4))
    assert [output.cached_tokens for output in outputs] == ([0, 64, 64] if stem(engine) else [0, 32, 32])
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(model, prompt, output)


def test_after_preemption(engine, model):
    prompts = [random_prompt(30, seed) for seed in range(4)]
    outputs = engine.generate(prompts, greedy(36, prompt_logprobs_from=0))
    assert sum(output.preemptions for output in outputs) > 0
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output.prompt_logprobs) == len(prompt)
        assert_matches(model, prompt, output)
