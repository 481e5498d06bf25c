"""Checkpoints that only core's own tests use: for quantization at load time, and DeepSeek with an MTP layer."""

import json
from pathlib import Path

import torch

from core.testing.models import edit_config, read_tensors, write_checkpoint, write_tensors
from core.testing.models.quantized import (
    ATTENTION_INPUTS,
    FP8_BLOCKS,
    NVFP4_EXCLUDED,
    encode_nvfp4,
    fp8_encoder,
    is_projection,
    oracle_of,
)


def write_bfloat16(folder: Path, family, **sizes):
    """Write a bfloat16 checkpoint. Returns the oracle for `--quantization fp8`, which scales each output feature."""
    write_checkpoint(folder, family, **sizes)
    stored = {
        name: each if "correction_bias" in name else each.bfloat16() for name, each in read_tensors(folder).items()
    }
    rounded = {name: tensor.float() for name, tensor in stored.items()}
    for name, tensor in rounded.items():
        if is_projection(name) and "kv_b_proj" not in name:
            step = tensor.abs().amax(dim=-1, keepdim=True) / 448
            rounded[name] = (tensor / step).to(torch.float8_e4m3fn).float() * step
    oracle = oracle_of(folder, rounded)
    write_tensors(folder, stored)
    return oracle


def write_deepseek_with_mtp(folder: Path, family, weight_format):
    """Write DeepSeek with an MTP layer, as NVIDIA exports it in `nvfp4` (up to TP 8) or DeepSeek in `fp8` (TP 4)."""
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
    excluded = [*NVFP4_EXCLUDED, "model.layers.*.self_attn.indexer*", "model.layers.2*", "lm_head"]
    encode, plain = fp8_encoder("block", "weight_scale_inv"), ("eh_proj",)
    if weight_format == "nvfp4":
        encode, plain = encode_nvfp4, (*ATTENTION_INPUTS, "indexer", "model.layers.2.")
        quantization = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    else:
        edit_config(folder, quantization_config=FP8_BLOCKS)
    stored = {}
    for name, tensor in tensors.items():
        if is_projection(name) and not any(part in name for part in plain):
            stored |= {name.removesuffix("weight") + suffix: each for suffix, each in encode(*tensor.shape)[0].items()}
        else:
            stored[name] = tensor if "correction_bias" in name else tensor.bfloat16()
    write_tensors(folder, stored)
    edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
