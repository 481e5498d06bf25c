"""Every family and every weight format, from files to `/generate`, against transformers in float32."""

import pytest

from core.testing.models import QUANTIZED, assert_matches, random_prompt, read_tensors, write_quantized
from tests.support.quantized import write_bfloat16
from tests.support.server import Server, as_output

PROMPTS = [random_prompt(length) for length in (3, 21, 40)]
# The formats that a case's layers must have in memory. The head is unquantized in all of them.
FORMATS = {
    "deepseek-fp8-block": {"fp8_block"},
    "deepseek-v3.2-fp8-block": {"fp8_block", "unquantized"},
    "kimi-fp8-partial-blocks": {"fp8_block"},
    "deepseek-nvfp4-with-bf16-layers": {"nvfp4", "unquantized"},
    "qwen3-moe-nvfp4-in-config": {"nvfp4", "unquantized"},
    "fp8-tensor": {"fp8_tensor", "unquantized"},
    "fp8-tensor-static": {"fp8_tensor_static"},
    "modelopt-fp8": {"fp8_tensor_static"},
    "modelopt-channel": {"fp8_channel"},
    "modelopt-block": {"fp8_block"},
    "compressed-tensor": {"fp8_tensor_static", "unquantized"},
    "compressed-tensor-dynamic": {"fp8_tensor", "unquantized"},
    "compressed-channel": {"fp8_channel", "unquantized"},
    "compressed-block": {"fp8_block", "unquantized"},
}


def assert_serves(folder, oracle, formats, *flags):
    constant = [name for name, each in read_tensors(folder).items() if each.numel() > 1 and not each.float().std()]
    assert not constant, "these would hide a tensor that is read wrongly or not at all"
    # Chunks this small make later ones read the cache, and mix them with decoding.
    with Server(folder, "--skip-tokenizer-init", "--chunked-prefill-size", 16, *flags) as server:
        replies = server.ready().post(
            "/generate",
            input_ids=PROMPTS,
            sampling_params={"temperature": 0, "max_new_tokens": 8, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=2,
        )
        bindings = server.http.get("/server_info").json()["plan"]["bindings"]
    for prompt, output in zip(PROMPTS, map(as_output, replies), strict=True):
        assert (len(output.prompt_logprobs), len(output.token_ids)) == (len(prompt), 8)
        assert_matches(oracle, prompt, output)
    assert {each.get("weight_format") for each in bindings if each["layers"]} == {None, *formats}


# Llama, Mistral, Qwen2, Qwen3-MoE, Mixtral, DeepSeek V3 and Kimi-K2 are served below, quantized.
@pytest.mark.parametrize("family", ["qwen3", "granite-moe", "deepseek-v2-lite", "deepseek-v2"])
def test_an_unquantized_checkpoint_matches_transformers(family, tiny):
    assert_serves(*tiny(family), {"unquantized"})


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantized_checkpoint_matches_transformers_on_its_dequantized_weights(case, tmp_path):
    assert_serves(tmp_path, write_quantized(tmp_path, case), FORMATS[case])


def test_fp8_made_from_bfloat16_matches_transformers_on_rounded_weights(tmp_path):
    assert_serves(tmp_path, write_bfloat16(tmp_path, "deepseek-v3"), {"fp8_channel"}, "--quantization", "fp8")
