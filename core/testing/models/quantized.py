# mypy: ignore-errors
"""Quantized checkpoints as their exporters lay them out. Codes and scales are random, and the oracle is
transformers on what they stand for, by formulas that share nothing with core's."""

import json
import math
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from core.testing.models.checkpoints import edit_config, write_checkpoint

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Widths that 128 x 128 blocks can be joined at. The 144 rows of kv_a_proj_with_mqa end in a partial block.
BLOCK_SIZES = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
DEEPSEEK_SIZES = BLOCK_SIZES | {"q_lora_rank": 128, "kv_lora_rank": 128, "num_nextn_predict_layers": 1}
ATTENTION_INPUTS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def _scales(shape, columns, typical_code):
    return (0.5 + torch.rand(shape)) / (typical_code * math.sqrt(columns))


def fp8_encoder(granularity, scale_name="weight_scale", static=False, scale_dtype=torch.float32, reshape=lambda s: s):
    def encode(rows, columns):
        codes = (torch.randn(rows, columns) * 60).to(torch.float8_e4m3fn)
        shapes = {"tensor": (), "one": (1,), "channel": (rows, 1), "block": (-(-rows // 128), -(-columns // 128))}
        spread = scales = _scales(shapes[granularity], columns, 60).to(scale_dtype)
        if granularity == "block":
            spread = scales[torch.arange(rows)[:, None] // 128, torch.arange(columns) // 128]
        tensors = {"weight": codes, scale_name: reshape(scales)} | (
            {"input_scale": 0.05 + torch.rand(()) / 50} if static else {}
        )
        return tensors, codes.float() * spread.float()

    return encode


def encode_nvfp4(rows, columns):
    packed = torch.randint(256, (rows, columns // 2))
    scales = (100 * (0.5 + torch.rand(rows, columns // 16))).to(torch.float8_e4m3fn)
    overall = _scales((), columns, 300)
    values = torch.empty(rows, columns)
    values[:, 0::2], values[:, 1::2] = FP4_VALUES[packed % 16], FP4_VALUES[packed // 16]
    tensors = {"weight": packed.byte(), "weight_scale": scales, "weight_scale_2": overall}
    return tensors | {"input_scale": 0.01 + torch.rand(()) / 250}, values * scales.float().repeat_interleave(
        16, 1
    ) * overall


def _compressed(strategy, dynamic=True, **more):
    group = {
        "targets": ["Linear"],
        "weights": {"type": "float", "num_bits": 8, "strategy": strategy, **more},
        "input_activations": {"type": "float", "num_bits": 8, "dynamic": dynamic},
    }
    fields = {"format": "float-quantized", "config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*o_proj$"]}
    return {"quant_method": "compressed-tensors", **fields}


FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4_EXCLUDED = [f"model.layers.{n}.self_attn.{name}" for n in range(2) for name in ATTENTION_INPUTS]
# The family and its sizes, the encoder, the config, and what is left unquantized. `quant_algo` marks ModelOpt.
QUANTIZED = {
    "deepseek-fp8-block": (("deepseek-v3", DEEPSEEK_SIZES), fp8_encoder("block", "weight_scale_inv"), FP8_BLOCKS, ()),
    "deepseek-v3.2-fp8-block": (
        ("deepseek-v3.2", DEEPSEEK_SIZES | {"index_head_dim": 128}),
        fp8_encoder("block", "weight_scale_inv"),
        FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        ("weights_proj",),
    ),
    # Blocks are partial along both axes, in the experts too. Dividing 192 by its 2 scales would give blocks of 96.
    "kimi-fp8-partial-blocks": (
        ("kimi-k2", DEEPSEEK_SIZES | {"hidden_size": 192, "num_nextn_predict_layers": 0}),
        fp8_encoder("block", "weight_scale_inv"),
        FP8_BLOCKS,
        (),
    ),
    "deepseek-nvfp4-with-bf16-layers": (
        ("deepseek-v3", DEEPSEEK_SIZES),
        encode_nvfp4,
        {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", *NVFP4_EXCLUDED, "model.layers.2*"]},
        (*ATTENTION_INPUTS, "model.layers.2."),
    ),
    # Newer exports describe themselves in config.json. Here the experts of one layer alone are left in BF16.
    "qwen3-moe-nvfp4-in-config": (
        ("qwen3-moe", BLOCK_SIZES),
        encode_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.0.mlp*"]},
        ("model.layers.0.mlp",),
    ),
    "fp8-tensor": (
        ("qwen2", {}),
        fp8_encoder("tensor"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["model.layers.0.mlp"]},
        ("model.layers.0.mlp",),
    ),
    "fp8-tensor-static": (
        ("mixtral", {}),
        fp8_encoder("tensor", static=True),
        {"quant_method": "fp8", "activation_scheme": "static"},
        (),
    ),
    "modelopt-fp8": (
        ("llama3.1", {}),
        fp8_encoder("tensor", static=True),
        {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
        (),
    ),
    "modelopt-channel": (
        ("qwen3", {}),
        fp8_encoder("channel", reshape=torch.flatten),
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "exclude_modules": ["lm_head"]},
        (),
    ),
    "modelopt-block": (
        ("qwen3", BLOCK_SIZES | {"head_dim": 64}),
        fp8_encoder("block", reshape=lambda scales: scales[:, None, :, None]),
        {"quant_algo": "fp8_pb_wo", "exclude_modules": ["lm_head"]},
        (),
    ),
    "compressed-tensor": (
        ("llama", {}),
        fp8_encoder("one", static=True),
        _compressed("tensor", dynamic=False),
        ("o_proj",),
    ),
    "compressed-tensor-dynamic": (("mistral", {}), fp8_encoder("one"), _compressed("tensor"), ("o_proj",)),
    "compressed-channel": (
        ("qwen3-moe", {}),
        fp8_encoder("channel", scale_dtype=torch.bfloat16),
        _compressed("channel"),
        ("o_proj",),
    ),
    "compressed-block": (
        ("qwen3-moe", BLOCK_SIZES | {"head_dim": 64}),
        fp8_encoder("block"),
        _compressed("block", block_structure=[128, 128]),
        ("o_proj",),
    ),
}


def read_tensors(folder):
    return {name: tensor.clone() for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def write_tensors(folder, tensors):
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def is_projection(name):
    return name.endswith(tuple(f"{end}.weight" for end in ("_proj", "_mqa", "w1", "w2", "w3", "_linear", "wq_b", "wk")))


def oracle_of(folder: Path, tensors):
    write_tensors(folder, tensors)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def write_quantized(folder: Path, case, **changes):
    """`case` is a key of `QUANTIZED`, or is like one of its values. Returns the oracle."""
    (family, sizes), encode, quantization, plain = QUANTIZED[case] if isinstance(case, str) else case
    write_checkpoint(folder, family, **sizes | changes)
    stored, meant = {}, {}
    for name, tensor in read_tensors(folder).items():
        if is_projection(name) and not any(part in name for part in plain):
            tensors, meant[name] = encode(*tensor.shape)
            stored |= {name.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
        else:
            in_float32 = "correction_bias" in name or (family == "deepseek-v3.2" and "norm" in name)
            stored[name] = tensor if in_float32 else tensor.bfloat16()
            meant[name] = stored[name].float()
    oracle = oracle_of(folder, meant)
    if sizes.get("num_nextn_predict_layers"):
        stored["model.layers.3.eh_proj.weight"] = torch.randn(256, 512).bfloat16()
    if "kv_cache_quant_algo" in quantization:
        stored["model.layers.0.self_attn.k_proj.k_scale"] = 0.5 + torch.rand(())
    write_tensors(folder, stored)
    if family == "kimi-k2":
        edit_config(folder, model_type="kimi_k2")  # transformers knows the model only under DeepSeek's name.
    if "quant_method" not in quantization:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    else:
        edit_config(folder, quantization_config=quantization)
    return oracle
