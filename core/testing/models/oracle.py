"""Compare an engine's output with that of transformers on the same weights."""

import random
from collections.abc import Sequence
from typing import Any

import torch

from core.messages.sampling_params import SamplingParams
from core.text.generation import Output


def random_prompt(length: int, seed: int = 0) -> list[int]:
    """Return token ids that every tiny checkpoint knows. The same length and seed always give the same prompt."""
    rng = random.Random(f"{length} {seed}")
    return [rng.randrange(256) for _ in range(length)]


def greedy(max_tokens: int = 8, **changes: Any) -> SamplingParams:
    """Return the parameters that `assert_matches` expects: greedy, ignoring EOS, with the top two logprobs."""
    fields: dict[str, Any] = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2}
    return SamplingParams(**fields | changes)


@torch.no_grad()
def assert_matches(model: Any, prompt: list[int], output: Output, tolerance: float = 1e-3, **media: Any) -> None:
    """Check that each generated token is the oracle's greedy choice, and that all the logprobs agree with its own.

    `output` must come from `greedy` parameters. `media` holds the oracle's other inputs, such as `pixel_values`.
    """
    tokens = prompt + output.token_ids
    logprobs = model(torch.tensor([tokens]), **media).logits[0, :-1].float().log_softmax(-1)
    choices = logprobs[len(prompt) - 1 :].argmax(-1).tolist()
    assert output.token_ids == choices, f"the output is {output.token_ids}, but transformers chooses {choices}"
    assert len(output.logprobs) == len(output.token_ids) > 0, "each generated token must have a logprob"
    entries = [entry for entry in output.prompt_logprobs if entry.value is not None] + output.logprobs
    assert [entry.token for entry in entries] == tokens[-len(entries) :], "the logprobs are for other tokens"
    for entry, expected in zip(entries, logprobs[-len(entries) :], strict=True):
        top = [value for _, value in entry.top]
        for actual, wanted in [
            (entry.value, expected[entry.token].item()),
            (top, expected.topk(2).values.tolist()),
            (top, expected[[token for token, _ in entry.top]].tolist()),
        ]:
            torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=0)


@torch.no_grad()
def logprob_gaps(model: Any, prompts: Sequence[list[int]], outputs: Sequence[Output]) -> list[float]:
    """Return how far each generated token's logprob is from the oracle's, for dtypes too coarse to match it."""
    gaps = []
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        gaps += [
            abs(row[entry.token].item() - entry.value) for row, entry in zip(expected, output.logprobs, strict=True)
        ]
    return gaps
