"""Tests that speculative decoding keeps the target's distribution, by chi-squared against transformers."""

from collections import Counter
from itertools import product

import pytest
import torch

from core import SamplingParams
from core.engine.speculation import speculative_step
from core.testing.drafts import CHAIN, TREE, VOCAB, prompt

PROMPT, SAMPLES, TEMPERATURE = prompt(6), 1500, 0.8


@torch.no_grad()
def p_value(pair, shape):
    """Return the p-value of the second and third tokens together. The first comes from prefill, with no draft."""
    engine = pair.engine(**shape, max_running_requests=128)
    params = [SamplingParams(max_tokens=3, temperature=TEMPERATURE, ignore_eos=True, seed=n) for n in range(SAMPLES)]
    outputs = engine.generate([PROMPT] * SAMPLES, params)
    assert sum(output.accepted_draft_tokens for output in outputs) > SAMPLES / 50
    seen = Counter(tuple(output.token_ids[1:]) for output in outputs)

    texts = torch.tensor([[*PROMPT, *ending] for ending in product(range(VOCAB), repeat=3)])
    logprobs = (pair.target(texts).logits[:, -4:-1] / TEMPERATURE).log_softmax(dim=-1)
    expected = SAMPLES * logprobs.gather(2, texts[:, -3:, None]).sum(dim=(1, 2)).exp().view(VOCAB, -1).sum(dim=0)
    counts, rare = torch.tensor([seen[ending] for ending in product(range(VOCAB), repeat=2)]), expected < 5
    expected, counts = (torch.cat([each[~rare], each[rare].sum()[None]]) for each in (expected, counts))
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2).item()


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
def test_the_distribution_is_the_targets(shape, pair):
    assert p_value(pair("eagle"), shape) > 0.01


def test_it_fails_if_acceptance_favours_the_draft(pair, monkeypatch):
    accept_draft_tokens = speculative_step.accept_draft_tokens

    def leniently(sampler, rows, lengths, logits, proposed, parents, depth):
        """Double the odds of each draft token, as giving it a second try would."""
        bonus = torch.full_like(proposed[..., None], TEMPERATURE * 0.69, dtype=logits.dtype)
        logits[:, :-1].scatter_add_(2, proposed[..., None].long(), bonus)
        return accept_draft_tokens(sampler, rows, lengths, logits, proposed, parents, depth)

    monkeypatch.setattr(speculative_step, "accept_draft_tokens", leniently)
    assert p_value(pair("eagle"), CHAIN) < 1e-4
