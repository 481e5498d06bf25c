"""MXFP4, MXFP8 and compressed-tensors' NVFP4, against transformers on weights that the test kit dequantizes."""

import pytest
import torch

from core.api import FP8_BLOCK, FP8_CHANNEL, MXFP4, MXFP8, NVFP4, NVFP4_A16, UNQUANTIZED
from core.backends.torch.linear import PlainLinear
from core.testing.models import assert_matches, generate, greedy, plan_for, random_prompt, read_tensors, write_quantized
from core.testing.models.microscaled import MICROSCALED

PROMPT = random_prompt(9)
FORMATS = {
    "deepseek-fp4-experts": {FP8_BLOCK, MXFP4},
    "modelopt-over-deepseek": {FP8_BLOCK, MXFP4, NVFP4},
    "mxfp8": {MXFP8},
    "modelopt-mxfp8": {MXFP8},
    "compressed-mxfp4": {MXFP4},
    "compressed-nvfp4": {NVFP4},
    "compressed-mixed": {NVFP4_A16, FP8_CHANNEL, MXFP8},
}


def check(folder, oracle, **flags):
    plan = plan_for(folder, **flags)
    assert_matches(oracle, PROMPT, generate(plan, [PROMPT], greedy(2, prompt_logprobs_from=0))[0])
    return plan


@pytest.mark.parametrize("case", MICROSCALED)
def test_every_export_matches_its_dequantized_weights(case, tmp_path):
    plan = check(tmp_path, write_quantized(tmp_path, MICROSCALED[case]))
    assert {binding.weight_format for binding in plan.bindings} - {None, UNQUANTIZED} == FORMATS[case]


@pytest.mark.parametrize(
    ("case", "tp", "ep", "width"),
    [
        ("compressed-mxfp4", 2, 1, 64),
        ("compressed-mxfp4", 4, 1, 32),
        ("mxfp8", 4, 2, 64),
        ("compressed-nvfp4", 4, 2, 48),
    ],
)
def test_experts_whose_blocks_do_not_divide_among_the_ranks(case, tp, ep, width, tmp_path):
    """Of three blocks, two ranks both hold the middle one, and the last of four ranks has none of its own.

    NVFP4's six blocks divide, so its shards are not rounded up.
    """
    plan = check(tmp_path, write_quantized(tmp_path, MICROSCALED[case]), tp_size=tp, ep_size=ep)
    assert {site.down.columns for site in plan.model.experts} == {width}


def test_compressed_tensors_input_scales_reach_kernels_as_multipliers(tmp_path, monkeypatch):
    """The reference kernels do not quantize activations, so no output would show a wrong one."""
    oracle, seen = write_quantized(tmp_path, MICROSCALED["compressed-nvfp4"]), []
    monkeypatch.setattr(PlainLinear, "prepare", lambda _, weights: seen.append(weights.tensors) or weights)
    check(tmp_path, oracle)
    divisor = read_tensors(tmp_path)["model.layers.0.self_attn.q_proj.input_global_scale"]
    assert any(torch.allclose(each["input_scale"][0], 1 / divisor) for each in seen if "input_scale" in each)


def test_dummy_scales_do_not_overflow(tmp_path):
    write_quantized(tmp_path, MICROSCALED["compressed-mxfp4"])
    (output,) = generate(plan_for(tmp_path, load_format="dummy"), [PROMPT], greedy(2))
    assert [-20 < entry.value < 0 for entry in output.logprobs] == [True, True]
