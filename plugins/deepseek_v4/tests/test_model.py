"""A tiny DeepSeek-V4 on a whole engine, against transformers."""

import shutil

import pytest
import torch
import transformers

from core import Engine
from core.errors import CheckpointError
from core.testing.models import (
    assert_matches,
    edit_config,
    generate,
    greedy,
    logprob_gaps,
    plan_for,
    random_prompt,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from core.testing.models.microscaled import encode_deepseek_fp4, encode_deepseek_fp8
from core.testing.models.quantized import FP8_BLOCKS, encode_nvfp4, oracle_of
from core_deepseek_v4.tensor_names import published_name
from core_deepseek_v4.tiny import TINY

pytestmark = pytest.mark.usefixtures("quick_probes")

LIMITS = {"max_total_tokens": 1024, "max_running_requests": 4, "swa_full_tokens_ratio": 1}
QUANTIZED_MODULES = tuple(f".{each}.weight" for each in ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3"))


def start(folder, **flags):
    return Engine(folder, **{"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True} | LIMITS | flags)


def check(engine, oracle, prompts, params):
    outputs = engine.generate(prompts, params)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, prompt, output)
    return outputs


def published_tensors(folder):
    return {published_name(name): tensor for name, tensor in read_tensors(folder).items()}


def test_prompts_either_side_of_the_groups_and_the_window_match_in_chunks_that_divide_none(saved):
    """Groups are of 4 and 16 tokens, the window is 8, and the indexer starts to choose at 20."""
    folder, oracle = saved
    prompts = [random_prompt(edge + step) for edge in (4, 8, 16, 20, 32) for step in (-1, 0, 1)]
    check(start(folder, chunked_prefill_size=23), oracle, prompts, greedy(3, prompt_logprobs_from=0))


def test_at_the_published_ratios_and_window_a_prefix_of_128_tokens_hits_and_warm_matches_cold(tmp_path):
    sizes = {"num_hidden_layers": 2, "compress_ratios": [128, 4], "compress_rate_hca": 128, "sliding_window": 128}
    oracle = write_checkpoint(tmp_path, TINY, **sizes, max_position_embeddings=512)
    engine, first = start(tmp_path, max_total_tokens=2048), random_prompt(258)
    check(engine, oracle, [first], greedy(2))
    for shared in (127, 128, 129, 255, 257):
        prompt = [*first[:shared], (first[shared] + 1) % 256]
        (warm,) = check(engine, oracle, [prompt], greedy(2))
        assert warm.cached_tokens >= shared // 128 * 128


def test_preempted_requests_resume_their_unfinished_groups(saved):
    folder, oracle = saved
    engine = start(folder, max_total_tokens=80, context_length=64, page_size=16)
    check(engine, oracle, [random_prompt(length) for length in (30, 29, 15)], greedy(6))
    assert engine._loop.scheduler.status(0, 0).preemptions


@pytest.mark.parametrize(
    "flags",
    [
        {"ep_size": 2},
        {"moe_a2a_backend": "torch"},
        {"pp_size": 3, "tp_size": 1},
        {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True},
    ],
    ids=str,
)
def test_ranks_match(saved, flags):
    folder, oracle = saved
    prompts = [random_prompt(21), random_prompt(3)]
    outputs = generate(plan_for(folder, **{"tp_size": 2, "dtype": "float32"} | LIMITS | flags), prompts, greedy(2))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, prompt, output)


def test_transformers_own_names_and_config_load(saved, tmp_path):
    _, oracle = saved
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in read_tensors(tmp_path)
    check(start(tmp_path), oracle, [random_prompt(37)], greedy(2))


def test_the_published_names_are_those_that_transformers_reads(saved, tmp_path):
    folder, oracle = saved
    shutil.copy(folder / "config.json", tmp_path)
    write_tensors(tmp_path, tensors := published_tensors(folder))
    assert {"embed.weight", "hc_head_fn", "layers.1.attn.kv_norm.weight", "layers.1.attn.attn_sink"} < set(tensors)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("experts", ["mxfp4", "fp8", "nvfp4"])
def test_the_published_formats_match_their_dequantized_weights(experts, tmp_path):
    sizes = dict.fromkeys(["hidden_size", "q_lora_rank", "o_lora_rank"], 128)
    sizes |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 256)
    write_checkpoint(tmp_path, TINY, **sizes, num_hidden_layers=2, n_routed_experts=4)
    encode_expert = {"mxfp4": encode_deepseek_fp4, "fp8": encode_deepseek_fp8, "nvfp4": encode_nvfp4}[experts]
    stored = published_tensors(tmp_path)
    dequantized = dict(stored)
    for name in [name for name in stored if name.endswith(QUANTIZED_MODULES)]:
        tensors, dequantized[name] = (encode_expert if ".experts." in name else encode_deepseek_fp8)(
            *stored[name].shape
        )
        stored |= {name.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
    oracle = oracle_of(tmp_path, dequantized)

    quantization = FP8_BLOCKS | {"scale_fmt": "ue8m0"}
    if experts == "nvfp4":
        layers = {f"layers.{n}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for n in range(2)}
        quantization |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    write_tensors(tmp_path, stored | {"layers.0.ffn.gate.tid2eid": stored["layers.0.ffn.gate.tid2eid"].int()})
    edit_config(tmp_path, quantization_config=quantization, expert_dtype=None if experts == "fp8" else "fp4")
    plan, prompt = plan_for(tmp_path, tp_size=2, dtype="float32", **LIMITS), random_prompt(25)
    assert_matches(oracle, prompt, *generate(plan, [prompt], greedy(2)))


def test_bfloat16_stays_close(saved):
    folder, oracle = saved
    prompts = [random_prompt(length) for length in (5, 11, 17)]
    gaps = logprob_gaps(oracle, prompts, start(folder, dtype="bfloat16").generate(prompts, greedy(3)))
    assert torch.tensor(gaps).median() < 0.1


def test_a_table_that_names_a_missing_expert_is_refused(saved, tmp_path):
    shutil.copy(saved[0] / "config.json", tmp_path)
    tensors = published_tensors(saved[0])
    tensors["layers.0.ffn.gate.tid2eid"][5, 1] = 8
    write_tensors(tmp_path, tensors)
    with pytest.raises(CheckpointError, match="tid2eid routes a token to expert 8, but the config has 8 experts"):
        start(tmp_path)
