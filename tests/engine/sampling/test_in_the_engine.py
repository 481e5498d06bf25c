"""Tests `min_tokens` and logprobs after the temperature in whole engines, against transformers."""

import pytest
import torch

from core import SamplingParams
from core.testing.drafts import CHAIN, TREE, prompt

STOPS, LEAST = [1, 2, 3], 9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flags", [{"speculative_algorithm": None}, CHAIN, TREE], ids=["plain", "chain", "tree"])
def test_each_request_of_a_batch_gets_its_own_least_length_and_its_own_temperature(device, flags, pair):
    models = pair("ngram")
    engine = models.engine(**flags, device=device, dtype="float32", max_total_tokens=512, context_length=64)
    shared = {"max_tokens": 20, "logprobs": 2, "prompt_logprobs_from": 1, "ignore_eos": True, "seed": 0}
    stopping = {"stop_token_ids": STOPS, "logit_bias": dict.fromkeys(STOPS, 100), "logprobs_follow_temperature": True}
    cases = [  # The parameters, the reply's length, and the temperature of its logprobs.
        (stopping | {"temperature": 0, "min_tokens": LEAST}, LEAST + 1, 1),
        (stopping | {"temperature": 0.5, "min_tokens": LEAST}, LEAST + 1, 0.5),
        (stopping | {"temperature": 2}, 1, 2),
        (stopping | {"temperature": 2, "top_k": 1, "min_tokens": 20}, 20, 1),
        ({"temperature": 0.5}, 20, 1),
    ]
    prompts = [prompt(6 + index) for index in range(len(cases))]
    outputs = engine.generate(prompts, [SamplingParams(**shared, **fields) for fields, _, _ in cases])
    for tokens, output, (_, length, temperature) in zip(prompts, outputs, cases, strict=True):
        assert len(output.token_ids) == length
        logits = models.target(torch.tensor([tokens + output.token_ids[:-1]])).logits[0].detach()
        logits[len(tokens) - 1 :] /= temperature
        for row, entry in zip(logits.log_softmax(-1), output.prompt_logprobs + output.logprobs, strict=True):
            reported = [(entry.token, entry.value), *entry.top]
            assert [value for _, value in reported] == pytest.approx([row[t].item() for t, _ in reported], abs=0.01)
    assert flags.get("speculative_algorithm", True) is None or any(each.accepted_draft_tokens for each in outputs)
