"""Write tiny quantized checkpoints as their exporters lay them out.

Codes and scales are random. The oracle is transformers on the weights that they stand for, dequantized by formulas that
share no code with core's.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from core.testing.libraries.formulas import FP4_VALUES
from core.testing.models.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors

Encoded = tuple[dict[str, Tensor], Tensor]
"""A module's stored tensors by suffix, and the float32 matrix that they stand for."""


class QuantizedExport(NamedTuple):
    """How an exporter stores one model, for `write_quantized`."""

    family: str
    """A key of `FAMILIES`."""
    sizes: Mapping[str, Any]
    """Overrides of the family's config, such as widths that the format's blocks divide."""
    encode: Callable[[int, int], Encoded]
    """Given output and input features, returns random stored tensors by suffix, and the matrix that they stand for."""
    config: Mapping[str, Any]
    """The quantization config. One without `quant_method` is ModelOpt's, and goes in `hf_quant_config.json`."""
    unquantized: Sequence[str] = ()
    """Substrings of the names of the projections that stay in bfloat16."""
    mixed: Mapping[str, Callable[[int, int], Encoded]] = {}
    """Substrings of the names of weights that have another encoder than `encode`, each with that encoder."""


# Widths at which projections with 128 x 128 blocks can be fused. kv_a_proj_with_mqa's 144 outputs end in a partial one.
BLOCK_SIZES = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
DEEPSEEK_SIZES = BLOCK_SIZES | {"q_lora_rank": 128, "kv_lora_rank": 128, "num_nextn_predict_layers": 1}
ATTENTION_INPUTS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def _scales(shape: tuple[int, ...], columns: int, typical_code: float) -> Tensor:
    return (0.5 + torch.rand(shape)) / (typical_code * math.sqrt(columns))


def fp8_encoder(
    granularity: str,
    scale_name: str = "weight_scale",
    static: bool = False,
    scale_dtype: torch.dtype = torch.float32,
    reshape: Callable[[Tensor], Tensor] = lambda scales: scales,
) -> Callable[[int, int], Encoded]:
    """Return an encoder of random FP8 matrices. With `static`, each also has a calibrated `input_scale`."""

    def encode(rows: int, columns: int) -> Encoded:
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


def encode_nvfp4(rows: int, columns: int) -> Encoded:
    """Encode a random NVFP4 matrix as ModelOpt does."""
    packed = torch.randint(256, (rows, columns // 2))
    scales = (100 * (0.5 + torch.rand(rows, columns // 16))).to(torch.float8_e4m3fn)
    overall = _scales((), columns, 300)
    values = torch.empty(rows, columns)
    values[:, 0::2], values[:, 1::2] = FP4_VALUES[packed % 16], FP4_VALUES[packed // 16]
    tensors = {"weight": packed.byte(), "weight_scale": scales, "weight_scale_2": overall}
    tensors["input_scale"] = 0.01 + torch.rand(()) / 250
    return tensors, values * scales.float().repeat_interleave(16, 1) * overall


def encode_nvfp4_a16(rows: int, columns: int) -> Encoded:
    """Encode a random NVFP4 matrix for 16-bit activations, which need no scale."""
    tensors, matrix = encode_nvfp4(rows, columns)
    del tensors["input_scale"]
    return tensors, matrix


def _compressed(strategy: str, dynamic: bool = True, **more: Any) -> dict[str, Any]:
    """Return a compressed-tensors config for FP8."""
    group = {
        "targets": ["Linear"],
        "weights": {"type": "float", "num_bits": 8, "strategy": strategy, **more},
        "input_activations": {"type": "float", "num_bits": 8, "dynamic": dynamic},
    }
    fields = {"format": "float-quantized", "config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*o_proj$"]}
    return {"quant_method": "compressed-tensors", **fields}


FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4_EXCLUDED = [f"model.layers.{n}.self_attn.{name}" for n in range(2) for name in ATTENTION_INPUTS]
QUANTIZED = {
    "deepseek-fp8-block": QuantizedExport(
        "deepseek-v3", DEEPSEEK_SIZES, fp8_encoder("block", "weight_scale_inv"), FP8_BLOCKS
    ),
    "deepseek-v3.2-fp8-block": QuantizedExport(
        "deepseek-v3.2",
        DEEPSEEK_SIZES | {"index_head_dim": 128},
        fp8_encoder("block", "weight_scale_inv"),
        FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        ("weights_proj",),
    ),
    # Blocks are partial along both axes, in the experts too. Dividing 192 by its 2 scales would give blocks of 96.
    "kimi-fp8-partial-blocks": QuantizedExport(
        "kimi-k2",
        DEEPSEEK_SIZES | {"hidden_size": 192, "num_nextn_predict_layers": 0},
        fp8_encoder("block", "weight_scale_inv"),
        FP8_BLOCKS,
    ),
    "deepseek-nvfp4-with-bf16-layers": QuantizedExport(
        "deepseek-v3",
        DEEPSEEK_SIZES,
        encode_nvfp4,
        {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", *NVFP4_EXCLUDED, "model.layers.2*"]},
        (*ATTENTION_INPUTS, "model.layers.2."),
    ),
    # Newer exports describe themselves in config.json. Here the experts of one layer alone are left in BF16.
    "qwen3-moe-nvfp4-in-config": QuantizedExport(
        "qwen3-moe",
        BLOCK_SIZES,
        encode_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.0.mlp*"]},
        ("model.layers.0.mlp",),
    ),
    "fp8-tensor": QuantizedExport(
        "qwen2",
        {},
        fp8_encoder("tensor"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["model.layers.0.mlp"]},
        ("model.layers.0.mlp",),
    ),
    "fp8-tensor-static": QuantizedExport(
        "mixtral", {}, fp8_encoder("tensor", static=True), {"quant_method": "fp8", "activation_scheme": "static"}
    ),
    "modelopt-fp8": QuantizedExport(
        "llama3.1",
        {},
        fp8_encoder("tensor", static=True),
        {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
    ),
    "modelopt-channel": QuantizedExport(
        "qwen3",
        {},
        fp8_encoder("channel", reshape=torch.flatten),
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "exclude_modules": ["lm_head"]},
    ),
    "modelopt-block": QuantizedExport(
        "qwen3",
        BLOCK_SIZES | {"head_dim": 64},
        fp8_encoder("block", reshape=lambda scales: scales[:, None, :, None]),
        {"quant_algo": "fp8_pb_wo", "exclude_modules": ["lm_head"]},
    ),
    "compressed-tensor": QuantizedExport(
        "llama", {}, fp8_encoder("one", static=True), _compressed("tensor", dynamic=False), ("o_proj",)
    ),
    "compressed-tensor-dynamic": QuantizedExport("mistral", {}, fp8_encoder("one"), _compressed("tensor"), ("o_proj",)),
    "compressed-channel": QuantizedExport(
        "qwen3-moe", {}, fp8_encoder("channel", scale_dtype=torch.bfloat16), _compressed("channel"), ("o_proj",)
    ),
    "compressed-block": QuantizedExport(
        "qwen3-moe",
        BLOCK_SIZES | {"head_dim": 64},
        fp8_encoder("block"),
        _compressed("block", block_structure=[128, 128]),
        ("o_proj",),
    ),
}
"""The exports of core's built-in weight formats that `write_quantized` takes by name."""


def is_projection(name: str) -> bool:
    """Whether a tensor is the weight of a linear layer that exporters quantize."""
    ends = "_proj", "_mqa", "w1", "w2", "w3", "_linear", "wq_b", "wk", "_proj_qkv", "_proj_qkvz", "_proj_z"
    return name.endswith(tuple(f"{end}.weight" for end in ends))


def oracle_of(folder: Path, tensors: Mapping[str, Tensor]) -> Any:
    """Replace a checkpoint's weights with unquantized tensors, and load it with transformers in float32."""
    write_tensors(folder, tensors)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def write_quantized(folder: Path, export: str | QuantizedExport, **changes: Any) -> Any:
    """Write a tiny quantized checkpoint, and return the transformers model of its dequantized weights as the oracle.

    `export` is a key of `QUANTIZED`, or describes a format of your own. `changes` overrides fields of the config.
    """
    family, sizes, encode, quantization, plain, mixed = QUANTIZED[export] if isinstance(export, str) else export
    write_checkpoint(folder, family, **{**sizes, **changes})
    stored, dequantized = dict[str, Tensor](), dict[str, Tensor]()
    for name, tensor in read_tensors(folder).items():
        own = next((each for part, each in mixed.items() if part in name), None)
        if own or (is_projection(name) and not any(part in name for part in plain)):
            tensors, dequantized[name] = (own or encode)(*tensor.shape)
            stored |= {name.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
        else:
            in_float32 = "correction_bias" in name or (family == "deepseek-v3.2" and "norm" in name)
            stored[name] = tensor if in_float32 else tensor.bfloat16()
            dequantized[name] = stored[name].float()
    oracle = oracle_of(folder, dequantized)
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
