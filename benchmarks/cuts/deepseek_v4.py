"""The first six layers of DeepSeek-V4-Flash, in block FP8 with MXFP4 experts. It has 64 experts of 256.

They attend in all three ways, and the first three route by token id. The checkpoint's format quantizes the inputs of
FP8 layers, so the reference does that too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from core_deepseek_v4.tensor_names import published_name
from cuts import Config, Cut, draw_mxfp4

BLOCK = 128
CONFIG: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 6,
    "compress_ratios": [0, 0, 4, 128, 4, 128],
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 0,
    "vocab_size": 129280,
    "hidden_size": 4096,
    "rms_norm_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "max_position_embeddings": 2**20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 2**16}
    | {"beta_fast": 32, "beta_slow": 1},
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    | {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
}
TINY: Config = CONFIG | {
    **dict.fromkeys(["hidden_size", "q_lora_rank", "o_lora_rank", "moe_intermediate_size"], BLOCK),
    "vocab_size": 512,
    "num_attention_heads": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "o_groups": 2,
    "sliding_window": 8,
    "index_head_dim": 32,
    "index_topk": 32,
    "n_routed_experts": 8,
}
_FP8 = tuple(f".{each}.weight" for each in ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3"))
_LARGEST_E4M3 = torch.finfo(torch.float8_e4m3fn).max


def adjust(model: Any, config: Config) -> None:
    """Fill the hash tables, and weigh the blocks so that a fault stands out from experts that nearly tie."""
    model.model.embed_tokens.weight.mul_(4)
    for layer, ratio in zip(model.model.layers, config["compress_ratios"], strict=True):
        # Attention averages many random values, which would leave too little to see.
        entries = config["sliding_window"] + (config["index_topk"] if ratio == 4 else 0)
        layer.self_attn.o_b_proj.weight.mul_(entries**0.5 * (2 if ratio == 4 else 1))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            draws = torch.rand(len(tensor), config["n_routed_experts"], device=tensor.device)
            tensor.copy_(draws.topk(tensor.shape[1]).indices)
        elif name.endswith("scale"):  # The hyper-connections then depend on their input.
            tensor.add_(1)
        elif name.endswith("norm.weight"):
            tensor.copy_(tensor.bfloat16())


def _round_to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Round `matrix` in place to block FP8 with scales that are powers of two. Returns its codes and E8M0 scales."""
    blocks = matrix.float().unflatten(0, (-1, min(BLOCK, len(matrix)))).unflatten(2, (-1, BLOCK))
    exponents = (blocks.abs().amax(dim=(1, 3), keepdim=True) / _LARGEST_E4M3).log2().ceil()
    codes = (blocks / exponents.exp2()).to(torch.float8_e4m3fn)
    matrix.copy_((codes.float() * exponents.exp2()).view(matrix.shape))
    return codes.view(matrix.shape), (exponents[:, 0, :, 0] + 127).byte()


def _round_input(_: Any, inputs: tuple[Tensor]) -> Tensor:
    groups = inputs[0].float().unflatten(-1, (-1, BLOCK))
    scales = groups.abs().amax(dim=-1, keepdim=True).clamp_min(1e-10) / _LARGEST_E4M3
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(inputs[0].dtype)


def _stored(module: str, codes: Tensor, scales: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield f"{module}.weight", codes.view(torch.int8) if codes.dtype == torch.uint8 else codes
    yield f"{module}.scale", scales.view(torch.float8_e8m0fnu)


def tensors(model: Any, config: Config) -> Iterator[tuple[str, Tensor]]:
    for own_name, tensor in model.state_dict().items():
        name = published_name(own_name)
        experts, is_stacked, stacked = name.partition(".experts.")
        if is_stacked:
            parts = ["w1", "w3"] if stacked.startswith("gate_up") else ["w2"]
            for expert, joined in enumerate(tensor):
                for part, matrix in zip(parts, joined.chunk(len(parts)), strict=True):
                    yield from _stored(f"{experts}.experts.{expert}.{part}", *draw_mxfp4(matrix))
        elif name.endswith(_FP8):
            yield from _stored(name.removesuffix(".weight"), *_round_to_fp8(tensor))
            if not name.endswith("wo_a.weight"):  # DeepSeek's own code runs this one in BF16.
                model.get_submodule(own_name.removesuffix(".weight")).register_forward_pre_hook(_round_input)
        elif tensor.is_floating_point():
            yield name, tensor.bfloat16() if name.endswith(".weight") else tensor.float()
        else:
            yield name, tensor


@contextmanager
def with_the_worst_picks(model: Any) -> Iterator[None]:
    weights = [each for name, each in model.state_dict().items() if name.endswith("weights_proj.weight")]
    for each in weights:
        each.neg_()
    yield
    for each in weights:
        each.neg_()


@contextmanager
def with_the_next_tokens_experts(model: Any) -> Iterator[None]:
    tables = [each for name, each in model.state_dict().items() if name.endswith("tid2eid")]
    for each in tables:
        each.copy_(each.roll(-1, dims=0))
    yield
    for each in tables:
        each.copy_(each.roll(1, dims=0))


CUT = Cut(
    config=CONFIG,
    tiny=TINY,
    length=lambda config: 2 * 4 * config["index_topk"],
    adjust=adjust,
    tensors=tensors,
    faults={"with the worst picks": with_the_worst_picks, "with another id's experts": with_the_next_tokens_experts},
    flags={"swa_full_tokens_ratio": 0.25},  # By default, so small a cache would hold one chunk and little else.
)
