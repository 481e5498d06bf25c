"""A prefill runs the last layer's MLP only for the tokens that are sampled from."""

import pytest

from core import Engine
from core.api.models import GatedMLP
from core.testing.models import assert_matches, greedy, random_prompt, write_checkpoint

PROMPTS = [random_prompt(3), random_prompt(33)]
STEPS = [15, 16, 7, 1, 1]
"""The tokens of each step: both prompts start, the second goes on beside a decode and then ends, and decodes twice."""


@pytest.mark.parametrize(
    ("prompts", "params", "first_layer", "last_layer"),
    [
        (PROMPTS, {}, STEPS, [1, 1, 2, 1, 1]),
        (PROMPTS[1:], {}, [15, 15, 3, 1, 1], [1, 1, 1, 1, 1]),
        (PROMPTS, {"prompt_logprobs_from": 0}, STEPS, STEPS),
    ],
    ids=["mixed steps", "chunks that sample nothing", "prompt logprobs"],
)
def test_the_last_mlp_sees_only_the_tokens_that_matter(prompts, params, first_layer, last_layer, tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path, "qwen3", num_hidden_layers=2)
    engine = Engine(tmp_path, device="cpu", dtype="float32", chunked_prefill_size=15, max_total_tokens=512)
    seen, run = [], GatedMLP.__call__
    monkeypatch.setattr(GatedMLP, "__call__", lambda mlp, x, most: seen.append(len(x)) or run(mlp, x, most))
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(3, **params)), strict=True):
        assert_matches(model, prompt, output)
    assert (seen[::2], seen[1::2]) == (first_layer, last_layer)
