# mypy: ignore-errors
import random

import pytest
import torch

from core import SamplingParams


def random_prompt(length, seed=0):
    rng = random.Random(f"{length} {seed}")
    return [rng.randrange(256) for _ in range(length)]


def greedy(max_tokens=8, **changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2} | changes)


@torch.no_grad()
def assert_matches(model, prompt, output, tolerance=1e-3, **media):
    """Every token is transformers' greedy choice after those before it, with the same log-probabilities."""
    tokens = prompt + output.token_ids
    logprobs = model(torch.tensor([tokens]), **media).logits[0, :-1].float().log_softmax(-1)
    assert output.token_ids == logprobs[len(prompt) - 1 :].argmax(-1).tolist()
    assert len(output.logprobs) == len(output.token_ids) > 0
    entries = [entry for entry in output.prompt_logprobs if entry.value is not None] + output.logprobs
    assert [entry.token for entry in entries] == tokens[-len(entries) :]
    for entry, expected in zip(entries, logprobs[-len(entries) :], strict=True):
        assert entry.value == pytest.approx(expected[entry.token].item(), abs=tolerance)
        assert [value for _, value in entry.top] == pytest.approx(expected.topk(2).values.tolist(), abs=tolerance)
        assert [value for _, value in entry.top] == pytest.approx(
            expected[[t for t, _ in entry.top]].tolist(), abs=tolerance
        )


@torch.no_grad()
def logprob_gaps(model, prompts, outputs):
    """How far each generated token's log-probability is from transformers', for precisions that cannot match it."""
    gaps = []
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        gaps += [
            abs(row[entry.token].item() - entry.value) for row, entry in zip(expected, output.logprobs, strict=True)
        ]
    return gaps
