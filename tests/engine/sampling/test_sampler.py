"""Tests the torch and Triton samplers against transformers' logits processors."""

from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest
import torch
import transformers

from core import SamplingParams
from core.engine.sampling.sampler import Sampler
from core.engine.step import Admission
from core.ops import load_ops
from core.ops.fused import sampling
from core.ops.sampling_tables import NO_FAULT
from core.testing.kernels import DEVICE, HALF, ON_GPU, context

pytestmark = pytest.mark.parametrize("fused", [False, True], ids=["eager", "triton"])

VOCAB = 50
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) * 1.5


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", 32)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def make_sampler(fused, *params, prompt=(0,), generated=(), vocab=VOCAB, stops=()):
    sampler = Sampler(replace(context("float32"), max_sequences=len(params)), load_ops(fused), vocab)
    history = np.array(prompt, np.int32), np.array(generated, np.int32)
    sampler.admit([Admission(row, each, each.seed or 0, *history, stops) for row, each in enumerate(params, 1)])
    return sampler


def draw(fused, params, count, logits=LOGITS):
    sampler = make_sampler(fused, params, vocab=len(logits))
    return sampler.sample(logits.to(DEVICE).repeat(count, 1), ints([1] * count), ints(range(count))).cpu()


def expected_probabilities(params, logits=LOGITS):
    scaled = logits[None] / params.temperature
    filters = [transformers.TopPLogitsWarper(params.top_p), transformers.MinPLogitsWarper(params.min_p)]
    filters += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
    return torch.stack([each(None, scaled) for each in filters]).amin(0)[0].softmax(-1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.0, "top_k": 4},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 3, "top_k": 9, "top_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(fused, settings):
    params, count = SamplingParams(seed=7, **settings), 4000 if ON_GPU or not fused else 250
    probabilities = expected_probabilities(params)
    observed = torch.bincount(draw(fused, params, count), minlength=VOCAB)
    assert observed[probabilities == 0].sum() == 0
    expected = probabilities * count
    assert observed[expected > 10].min() > 0
    assert ((observed - expected).abs() <= 4 * (expected * (1 - probabilities)).sqrt() + 2).all()


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-9}], ids=str
)
def test_the_limits_of_sampling_are_greedy(fused, settings):
    assert set(draw(fused, SamplingParams(**settings), 10).tolist()) == {LOGITS.argmax().item()}


def test_a_draw_depends_on_seed_and_position_alone(fused):
    seeded = [SamplingParams(temperature=5, seed=seed) for seed in (1, 2**62 + 1, 1)]
    rows, positions = ints([1] * 12 + [2] * 12 + [3] * 12), ints([*range(12)] * 2 + [*range(11, -1, -1)])
    tokens = make_sampler(fused, *seeded).sample(LOGITS.to(DEVICE).repeat(36, 1), rows, positions)
    first, other, again = tokens.view(3, 12).tolist()
    assert first == again[::-1] != other
    assert len(set(first)) > 3


def test_penalties_and_bias_follow_the_history(fused):
    params = SamplingParams(
        temperature=0, repetition_penalty=1.3, frequency_penalty=0.2, presence_penalty=0.5, logit_bias={3: 4, 49: 3.5}
    )
    ranked = LOGITS.argsort(descending=True).tolist()
    prompt, generated = ranked[:2], [ranked[1], ranked[2], ranked[2]]
    sampler = make_sampler(fused, SamplingParams(temperature=0), params, prompt=prompt, generated=generated)
    for position in range(30):
        expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + generated]), LOGITS[None])[
            0
        ]
        counts = torch.bincount(torch.tensor(generated), minlength=VOCAB)
        expected = expected - 0.2 * counts - 0.5 * (counts > 0)
        expected[[3, 49]] += torch.tensor([4, 3.5])
        plain, token = sampler.sample(LOGITS.to(DEVICE).repeat(2, 1), ints([1, 2]), ints([position] * 2)).tolist()
        assert (plain, token) == (ranked[0], expected.argmax().item())
        generated.append(token)
    assert len(set(generated)) > 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_p": 0.5}], ids=str)
def test_the_first_position_with_no_token_to_draw_is_recorded_and_gets_some_token(fused, settings):
    logits = LOGITS.repeat(7, 1)
    logits[0], logits[1, 40], logits[2, 3], logits[3], logits[4, 1:] = nan, nan, inf, -inf, -inf
    logits[6] = nan
    sampler = make_sampler(fused, *[SamplingParams(**settings)] * 6)
    for position in (9, 7, 8):
        tokens = sampler.sample(logits.to(DEVICE), ints([1, 2, 3, 4, 5, 6, 0]), ints([position] * 7)).cpu()
        assert ((tokens >= 0) & (tokens < VOCAB)).all()
    assert sampler.faults[1:].tolist() == [7, 7, 7, 7, NO_FAULT, NO_FAULT]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-4, "top_p": 0.5}], ids=str)
def test_stop_tokens_are_held_off_until_min_tokens_unless_a_mask_allows_no_other(fused, settings):
    logits, stops, prompt = LOGITS.clone(), [3, 40], [7, 7, 7]
    logits[stops] = torch.tensor([20.0, 21.0])
    params = SamplingParams(**settings), SamplingParams(min_tokens=2, **settings)
    sampler = make_sampler(fused, *params, prompt=prompt, stops=[*stops, VOCAB + 5])
    processor = transformers.MinNewTokensLengthLogitsProcessor(len(prompt), 2, stops)
    for length in range(3, 7):
        expected = processor(torch.zeros(1, length), logits[None]).argmax().item()
        tokens = sampler.sample(logits.to(DEVICE).repeat(2, 1), ints([1, 2]), ints([length] * 2))
        assert tokens.tolist() == [40, expected]
    masked = logits.masked_fill(torch.arange(VOCAB) != 3, -inf)
    assert sampler.sample(masked.to(DEVICE)[None], ints([2]), ints([3])).item() == 3
    assert sampler.faults[2] == NO_FAULT


@pytest.mark.gpu
def test_a_real_vocabulary_in_half_precision(fused, monkeypatch):
    monkeypatch.undo()
    logits = (torch.randn(151_936, generator=torch.Generator().manual_seed(1)) * 3).to(getattr(torch, HALF))
    params = SamplingParams(temperature=1.5, top_k=20, top_p=0.95)
    observed = torch.bincount(draw(fused, params, 1000, logits), minlength=len(logits))
    assert torch.equal(observed > 0, expected_probabilities(params, logits.float()) > 0)
