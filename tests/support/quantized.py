"""Quantized checkpoints as their exporters lay them out. Codes and scales are random, and the oracle is
transformers on what they stand for, by formulas that share nothing with core's."""

import json
import math
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_config, write_checkpoint

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Widths that 128 x 128 blocks can be joined at. The 144 rows of kv_a_proj_with_mqa end in a partial block.
BLOCK_SIZES = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
DEEPSEEK_SIZES = BLOCK_SIZES | {"q_lora_rank": 128, "kv_lora_rank": 128, "num_nextn_predict_layers": 1}
ATTENTION_INPUTS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def _scales(shape, columns, typical_code):
    return (0.5 + torch.rand(shape)) / (typical_code * math.sqrt(columns))


def _fp8(granularity, scale_name="weight_scale", static=False, scale_dtype=torch.float32, reshape=lambda s: s):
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


def _nvfp4(rows, columns):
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


_FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_NVFP4_EXCLUDED = [f"model.layers.{n}.self_attn.{name}" for n in range(2) for name in ATTENTION_INPUTS]
# The family and its sizes, the encoder, the config, and what is left unquantized. `quant_algo` marks ModelOpt.
QUANTIZED = {
    "deepseek-fp8-block": (("deepseek-v3", DEEPSEEK_SIZES), _fp8("block", "weight_scale_inv"), _FP8_BLOCKS, ()),
    "deepseek-v3.2-fp8-block": (
        ("deepseek-v3.2", DEEPSEEK_SIZES | {"index_head_dim": 128}),
        _fp8("block", "weight_scale_inv"),
        _FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        ("weights_proj",),
    ),
    # Blocks are partial along both axes, in the experts too. Dividing 192 by its 2 scales would give blocks of 96.
    "kimi-fp8-partial-blocks": (
        ("kimi-k2", DEEPSEEK_SIZES | {"hidden_size": 192, "num_nextn_predict_layers": 0}),
        _fp8("block", "weight_scale_inv"),
        _FP8_BLOCKS,
        (),
    ),
    "deepseek-nvfp4-with-bf16-layers": (
        ("deepseek-v3", DEEPSEEK_SIZES),
        _nvfp4,
        {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", *_NVFP4_EXCLUDED, "model.layers.2*"]},
        (*ATTENTION_INPUTS, "model.layers.2."),
    ),
    # Newer exports describe themselves in config.json. Here the experts of one layer alone are left in BF16.
    "qwen3-moe-nvfp4-in-config": (
        ("qwen3-moe", BLOCK_SIZES),
        _nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.0.mlp*"]},
        ("model.layers.0.mlp",),
    ),
    "fp8-tensor": (
        ("qwen2", {}),
        _fp8("tensor"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["model.layers.0.mlp"]},
        ("model.layers.0.mlp",),
    ),
    "fp8-tensor-static": (
        ("mixtral", {}),
        _fp8("tensor", static=True),
        {"quant_method": "fp8", "activation_scheme": "static"},
        (),
    ),
    "modelopt-fp8": (
        ("llama3.1", {}),
        _fp8("tensor", static=True),
        {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
        (),
    ),
    "modelopt-channel": (
        ("qwen3", {}),
        _fp8("channel", reshape=torch.flatten),
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "exclude_modules": ["lm_head"]},
        (),
    ),
    "modelopt-block": (
        ("qwen3", BLOCK_SIZES | {"head_dim": 64}),
        _fp8("block", reshape=lambda scales: scales[:, None, :, None]),
        {"quant_algo": "fp8_pb_wo", "exclude_modules": ["lm_head"]},
        (),
    ),
    "compressed-tensor": (("llama", {}), _fp8("one", static=True), _compressed("tensor", dynamic=False), ("o_proj",)),
    "compressed-tensor-dynamic": (("mistral", {}), _fp8("one"), _compressed("tensor"), ("o_proj",)),
    "compressed-channel": (
        ("qwen3-moe", {}),
        _fp8("channel", scale_dtype=torch.bfloat16),
        _compressed("channel"),
        ("o_proj",),
    ),
    "compressed-block": (
        ("qwen3-moe", BLOCK_SIZES | {"head_dim": 64}),
        _fp8("block"),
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


def write_bfloat16(folder: Path, family, **sizes):
    """Returns the oracle of `--quantization fp8`: each row of a projection is rounded to e4m3 under its own scale."""
    write_checkpoint(folder, family, **sizes)
    stored = {
        name: each if "correction_bias" in name else each.bfloat16() for name, each in read_tensors(folder).items()
    }
    meant = {name: tensor.float() for name, tensor in stored.items()}
    for name, tensor in meant.items():
        if is_projection(name) and "kv_b_proj" not in name:
            step = tensor.abs().amax(dim=-1, keepdim=True) / 448
            meant[name] = (tensor / step).to(torch.float8_e4m3fn).float() * step
    oracle = oracle_of(folder, meant)
    write_tensors(folder, stored)
    return oracle


def write_deepseek_with_mtp(folder: Path, family, weight_format):
    """As NVIDIA exports it in `nvfp4`, for up to eight ranks, or as DeepSeek does in `fp8`, for up to four."""
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 8, "n_routed_experts": 8}
    sizes |= {"n_group": 2, "topk_group": 1} | dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 128)
    if weight_format == "fp8":
        sizes |= {"q_lora_rank": 128, "qk_nope_head_dim": 48, "v_head_dim": 80}
        sizes |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 512)
        sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 32)
    write_checkpoint(folder, family, **sizes)
    # The last layer becomes the MTP layer.
    extras = {f"{norm}.weight": 1 + torch.randn(128) / 9 for norm in ("enorm", "hnorm", "shared_head.norm")}
    extras["eh_proj.weight"] = torch.randn(128, 256) / 16
    tensors = read_tensors(folder) | {f"model.layers.2.{name}": tensor for name, tensor in extras.items()}
    excluded = [*_NVFP4_EXCLUDED, "model.layers.*.self_attn.indexer*", "model.layers.2*", "lm_head"]
    encode, plain = _fp8("block", "weight_scale_inv"), ("eh_proj",)
    if weight_format == "nvfp4":
        encode, plain = _nvfp4, (*ATTENTION_INPUTS, "indexer", "model.layers.2.")
        quantization = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    else:
        edit_config(folder, quantization_config=_FP8_BLOCKS)
    stored = {}
    for name, tensor in tensors.items():
        if is_projection(name) and not any(part in name for part in plain):
            stored |= {name.removesuffix("weight") + suffix: each for suffix, each in encode(*tensor.shape)[0].items()}
        else:
            stored[name] = tensor if "correction_bias" in name else tensor.bfloat16()
    write_tensors(folder, stored)
    edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
