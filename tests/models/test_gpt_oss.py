"""What is particular to gpt-oss: its MXFP4 export, its shards, its drafts and its published sizes."""

import pytest
import torch

from core import Engine
from core.testing.drafts import pairs
from core.testing.models import (
    assert_matches,
    edit_config,
    greedy,
    random_prompt,
    ranks,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from core.testing.models.microscaled import mx_encoder
from tests.planning.conftest import core, model, plan  # noqa: F401

SKIPPED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": SKIPPED}}
LARGE = {
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "num_hidden_layers": 36,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A checkpoint in the published layout, whose experts are three scale blocks wide, and its oracle."""
    oracle = write_checkpoint(folder := tmp_path_factory.mktemp("mxfp4"), "gpt-oss")
    tensors = read_tensors(folder)
    for name, stacked in oracle.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            encoded, matrices = zip(*(mx_encoder(4)(*each.T.shape) for each in stacked), strict=True)
            stacked.copy_(torch.stack(matrices).mT)
            del tensors[name]
            tensors[f"{name}_blocks"] = torch.stack([each["weight"].unflatten(1, (-1, 16)) for each in encoded])
            tensors[f"{name}_scales"] = torch.stack([each["weight_scale"] for each in encoded])
    write_tensors(folder, tensors)
    edit_config(folder, **MXFP4)
    return folder, oracle


def check(folder, oracle, **flags):
    prompt = random_prompt(19)
    (output,) = ranks.generate(ranks.plan_for(folder, **flags), [prompt], greedy(2, prompt_logprobs_from=0))
    assert_matches(oracle, prompt, output)


@pytest.mark.parametrize(
    "flags", [{}, {"tp_size": 2}, pytest.param({"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}, marks=slow)], ids=str
)
def test_mxfp4_experts(published, flags):
    check(*published, **flags)


def test_unquantized_experts_in_both_kinds_of_shard(tiny):
    check(*tiny("gpt-oss"), tp_size=4, ep_size=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"intermediate_size": 32},  # Gate and up together are then square, so only down shows the transposition.
        pytest.param({"intermediate_size": 64, "rope_scaling": None, "attention_bias": False}, marks=slow),
        pytest.param({"layer_types": ["full_attention", "sliding_attention"]}, marks=slow),
    ],
    ids=str,
)
def test_other_configs(changes, tmp_path):
    check(tmp_path, write_checkpoint(tmp_path, "gpt-oss", **changes))


@pytest.mark.parametrize("length", [8, 9, 10, 33])
def test_a_cached_prefix_around_the_window(length, warm):
    engine, oracle = warm
    prompt = random_prompt(length)
    for cached in (0, (length - 1) // 4 * 4):
        (output,) = engine.generate([prompt], greedy(3))
        assert_matches(oracle, prompt, output)
        assert output.cached_tokens == cached


@pytest.fixture(scope="module")
def warm(published):
    return Engine(published[0], page_size=4, chunked_prefill_size=16, max_running_requests=1), published[1]


def test_an_eagle3_draft_leaves_greedy_output_as_it_is(tmp_path):
    outputs = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
    pair = pairs.eagle3(tmp_path, "gpt-oss", aux_hidden_state_layers=(1, 2, 3), layers=4, **outputs)
    (output,) = pair.engine(**pairs.CHAIN, max_running_requests=1).generate([prompt := pairs.prompt(7)], greedy(40))
    assert_matches(pair.target, prompt, output)
    assert output.accepted_draft_tokens > 0


@pytest.mark.parametrize("flags", ["--gpu h100", "--gpu h200 --tp 8", "--gpu a100 --tp 2 --ep 2"])
def test_the_published_size_gets_fast_kernels(flags, model, plan):  # noqa: F811
    report = plan(model(LARGE | MXFP4), flags)
    assert report.backends("attention") == {"triton"}
    assert "torch" not in report.backends("moe")


def test_another_slope_of_the_activation_is_refused(model, plan):  # noqa: F811
    assert "swiglu_alpha is 1.5" in plan(model(LARGE | {"swiglu_alpha": 1.5}), "--gpu h200 --tp 4").refusal
