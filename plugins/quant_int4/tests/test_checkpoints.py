"""Tiny checkpoints as the exporters lay them out, against transformers on the matrices that they stand for."""

import json
import re

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from core import Engine
from core.errors import CheckpointError
from core.testing.kernels import ARCHITECTURE, DEVICE
from core.testing.models import (
    QuantizedExport,
    assert_matches,
    edit_config,
    generate,
    greedy,
    logprob_gaps,
    plan_for,
    random_prompt,
    read_tensors,
    write_checkpoint,
    write_quantized,
    write_tensors,
)

PROMPTS = [random_prompt(length) for length in (3, 21)]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64}


def packed(nibbles, order):
    """Pack eight 4-bit values into each int32 along the last axis. `order` gives their places, lowest nibble first."""
    eights = nibbles.numpy().reshape(len(nibbles), -1, 8)[:, :, order]
    return torch.from_numpy((eights * 16 ** np.arange(8)).sum(axis=2).astype(np.uint32).view(np.int32))


def encoder(quantization):
    def encode(rows, columns):
        size = columns if quantization["group_size"] == -1 else quantization["group_size"]
        g_idx, groups = torch.arange(columns) // size, -(-columns // size)
        if quantization.get("desc_act"):  # Matrices that read one input get one order.
            g_idx = g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
        codes, zeros = torch.randint(16, (columns, rows)), torch.randint(5, 11, (groups, rows))
        scales = ((0.5 + torch.rand(groups, rows)) / (5 * columns**0.5)).half()
        if quantization["quant_method"] == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            tensors = {"qweight": packed(codes, order), "qzeros": packed(zeros, order)}
        else:
            order, less = list(range(8)), quantization.get("checkpoint_format") != "gptq_v2"
            tensors = {"qweight": packed(codes.T, order).T, "qzeros": packed(zeros - int(less), order)}
            tensors["g_idx"] = g_idx.int()
        stored = {suffix: each.contiguous() for suffix, each in tensors.items()} | {"scales": scales}
        return stored, ((codes - zeros[g_idx]) * scales[g_idx].float()).T.contiguous()

    return encode


def write(folder, family, quantization, plain=(), **sizes):
    return write_quantized(folder, QuantizedExport(family, SIZES | sizes, encoder(quantization), quantization, plain))


def assert_serves(folder, oracle, **flags):
    plan = plan_for(folder, **flags)
    for prompt, output in zip(PROMPTS, generate(plan, PROMPTS, greedy(3)), strict=True):
        assert_matches(oracle, prompt, output)
    return {each.weight_format for each in plan.bindings if each.layers} - {None}


@pytest.mark.parametrize(
    ("family", "quantization", "plain", "formats"),
    [
        ("qwen2", AWQ | {"group_size": 64}, (), {"awq_g64"}),
        ("qwen3-moe", AWQ | {"modules_to_not_convert": ["o_proj"]}, ("o_proj",), {"awq_g32", "unquantized"}),
        ("deepseek-v3", AWQ, (), {"awq_g32"}),
        ("llama", GPTQ | {"group_size": -1, "desc_act": True}, (), {"gptq_channel"}),
        ("mixtral", GPTQ, (), {"gptq_g32"}),
        ("qwen3", GPTQ | {"checkpoint_format": "gptq_v2"}, ("layers.1.mlp",), {"gptq_v2_g32", "unquantized"}),
    ],
)
def test_one_rank_and_two_match_the_oracle(family, quantization, plain, formats, tmp_path):
    oracle = write(tmp_path, family, quantization, plain)
    for tp_size in (1, 2):
        assert assert_serves(tmp_path, oracle, tp_size=tp_size) == formats


def encode_compressed(group, symmetric):
    def encode(rows, columns):
        g_idx, order = torch.arange(columns) // (group or columns), list(range(8))
        codes, shape = torch.randint(16, (rows, columns)), (rows, int(g_idx[-1]) + 1)
        zeros = torch.full(shape, 8) if symmetric else torch.randint(5, 11, shape)
        scales = ((0.5 + torch.rand(shape)) / (5 * columns**0.5)).bfloat16()
        tensors = {"weight_packed": packed(codes, order), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor([rows, columns])
        if not symmetric:
            tensors["weight_zero_point"] = packed(zeros.T, order).T.contiguous()
        return tensors, (codes - zeros[:, g_idx]) * scales[:, g_idx].float()

    return encode


@pytest.mark.parametrize(
    ("family", "group", "symmetric", "plain", "formats"),
    [
        ("kimi-k2", 32, True, ("self_attn", "shared_experts", "0.mlp"), {"compressed_g32", "unquantized"}),
        ("qwen3-moe", 32, False, (), {"compressed_asym_g32"}),
        ("deepseek-v3", None, False, (), {"compressed_asym_channel"}),
    ],
)
def test_compressed_tensors_on_one_rank_and_two(family, group, symmetric, plain, formats, tmp_path):
    weights = {"num_bits": 4, "strategy": "group" if group else "channel", "group_size": group, "symmetric": symmetric}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", *(f"re:.*{each}" for each in plain)],
    }
    oracle = write_quantized(
        tmp_path, QuantizedExport(family, SIZES, encode_compressed(group, symmetric), config, plain)
    )
    for tp_size in (1, 2):
        assert assert_serves(tmp_path, oracle, tp_size=tp_size) == formats


def test_kimi_k25_as_published_with_int4_experts(tmp_path):
    oracle, tensors = write_checkpoint(tmp_path, "kimi-k2.5"), {}
    for name, tensor in read_tensors(tmp_path).items():
        name = name.replace("model.blocks.", "model.layers.")
        if not (found := re.search(r"layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj", name)):
            tensors[name] = tensor
            continue
        stored, matrix = encode_compressed(32, symmetric=True)(*tensor.shape)
        tensors |= {name.removesuffix("weight") + suffix: each for suffix, each in stored.items()}
        experts = oracle.model.language_model.layers[int(found[1])].mlp.experts
        gate, up = experts.gate_up_proj.data[int(found[2])].chunk(2)
        {"gate": gate, "up": up, "down": experts.down_proj.data[int(found[2])]}[found[3]].copy_(matrix)
    write_tensors(tmp_path, tensors)
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {
            "0": {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
        },
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    }
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, text_config=text | {"quantization_config": quantization})
    for flags in ({}, {"tp_size": 2, "ep_size": 2}):
        assert assert_serves(tmp_path, oracle, **flags) == {"compressed_g32", "unquantized"}


def test_act_order_matches_on_one_rank_and_with_whole_experts_on_two(tmp_path):
    oracle = write(tmp_path, "qwen3-moe", GPTQ | {"desc_act": True, "group_size": 64}, moe_intermediate_size=96)
    for flags in ({}, {"tp_size": 2, "ep_size": 2, "dp_size": 2, "enable_dp_attention": True}):
        assert assert_serves(tmp_path, oracle, **flags) == {"gptq_g64_act_order"}


def test_a_fused_matrix_whose_parts_are_ordered_differently_is_not_served(tmp_path):
    write(tmp_path, "llama3.1", GPTQ | {"desc_act": True})
    tensors, name = read_tensors(tmp_path), "model.layers.1.self_attn.v_proj.g_idx"
    write_tensors(tmp_path, tensors | {name: tensors[name].flip(0)})
    with pytest.raises(CheckpointError, match=r"1\.self_attn\.q_proj and .*v_proj run as one matrix, but .* g_idx"):
        generate(plan_for(tmp_path), PROMPTS, greedy(1))


def test_an_early_autogptq_export_with_a_side_file_and_zero_biases(tmp_path):
    oracle = write(tmp_path, "llama3.1", GPTQ | {"group_size": 128})
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128, "desc_act": False}))
    tensors = read_tensors(tmp_path)
    widths = {name.removesuffix("scales"): each.shape[1] for name, each in tensors.items() if name.endswith("scales")}
    write_tensors(tmp_path, tensors | {f"{module}bias": torch.zeros(width) for module, width in widths.items()})
    assert assert_serves(tmp_path, oracle, quantization="gptq_marlin") == {"gptq_g128"}


def test_dummy_weights_generate_even_with_a_random_g_idx(tmp_path):
    write(tmp_path, "mixtral", GPTQ | {"desc_act": True})
    (tmp_path / "model.safetensors").unlink()
    (output,) = generate(plan_for(tmp_path, load_format="dummy"), PROMPTS[:1], greedy(2))
    assert [entry.value < 0 for entry in output.logprobs] == [True, True]


def test_the_kernels_serve_a_checkpoint(tmp_path):
    """On a GPU the planner chooses the Triton kernels. On a CPU the test binds them, and they are interpreted."""
    oracle = write(tmp_path, "qwen3-moe", AWQ, num_hidden_layers=1)
    plan = plan_for(tmp_path, dtype="float16", device=DEVICE.type, max_running_requests=2, chunked_prefill_size=16)

    def on_the_kernels(each):
        if each.weight_format != "awq_g32" or DEVICE.type == "cuda":
            return each
        factory = f"core_quant_int4.layers:make_{'moe' if each.kind == 'moe' else 'linear'}"
        return replace(each, backend="triton_int4", factory=factory, need=replace(each.need, device=ARCHITECTURE))

    plan = replace(plan, bindings=tuple(map(on_the_kernels, plan.bindings)))
    assert {each.backend for each in plan.bindings if each.weight_format == "awq_g32"} == {"triton_int4"}
    assert max(logprob_gaps(oracle, PROMPTS[:1], generate(plan, PROMPTS[:1], greedy(2)))) < 0.02


@pytest.mark.parametrize("quantization", [AWQ, GPTQ | {"desc_act": True}], ids=["awq", "gptq"])
def test_a_checkpoint_replaces_dummy_weights(quantization, tmp_path):
    oracle = write(tmp_path, "qwen3-moe", quantization)
    engine = Engine(tmp_path, device="cpu", load_format="dummy", max_total_tokens=256)
    engine.update_weights_from_disk(tmp_path)
    assert_matches(oracle, PROMPTS[1], *engine.generate(PROMPTS[1:], greedy(3)))
