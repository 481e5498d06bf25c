"""gpt-oss-120b as it is published, with MXFP4 experts: two sliding and two full layers, each with all 128 experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cuts import Cut, draw_mxfp4

CONFIG: dict[str, Any] = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size": 32768,
    "eos_token_id": 32767,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
TINY: dict[str, Any] = CONFIG | {
    "vocab_size": 512,
    "eos_token_id": 511,
    "hidden_size": 96,
    "intermediate_size": 96,
    "num_local_experts": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "sliding_window": 8,
}


def adjust(model: Any, config: dict[str, Any]) -> None:
    """Make the sinks as large as a window's log-sum-exp, and attention's output and the biases large enough to see."""
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_(6, 1)
        layer.self_attn.o_proj.weight.mul_(4)
        layer.mlp.experts.gate_up_proj_bias.normal_(0, 0.3)
        layer.mlp.experts.down_proj_bias.normal_(0, 0.3)


def tensors(model: Any, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes, scales = map(torch.stack, zip(*(draw_mxfp4(expert.T) for expert in tensor), strict=True))
            yield f"{name}_blocks", codes.unflatten(-1, (-1, 16))
            yield f"{name}_scales", scales
        else:
            yield name, tensor


@contextmanager
def without_sinks(model: Any) -> Iterator[None]:
    sinks = [layer.self_attn.sinks for layer in model.model.layers]
    saved = [each.clone() for each in sinks]
    for each in sinks:
        each.fill_(-1e4)
    yield
    for each, values in zip(sinks, saved, strict=True):
        each.copy_(values)


CUT = Cut(
    config=CONFIG,
    tiny=TINY,
    length=lambda config: 12 * config["sliding_window"],
    adjust=adjust,
    tensors=tensors,
    faults={"without sinks": without_sinks},
)
