"""Describes a DFlash draft's sites and tensors without torch, and checks that it fits its target."""

from collections.abc import Collection

from msgspec.structs import replace

from core.api.models import Config, Count, DraftFamily, Frame, ModelDescription, Sites
from core_spec_dflash.config import ARCHITECTURES, DFLASH, DFlashShape, holder, read_shape

KIND = "dflash"
CONTEXT_KV = "context_kv"
"""The site that joins the key and value projections of all layers, so that one GEMM makes the whole context.

It holds a second copy of those weights. The layers' own QKV sites would compute queries too, at several times the cost.
"""

_TINY = {
    "architectures": [DFLASH],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "block_size": 64,
    "dflash_config": {"mask_token_id": 15, "target_layer_ids": [0, 1]},
}


def describe(config: Config, on_disk: Collection[str], target: ModelDescription) -> ModelDescription:
    """Describe a DFlash draft of `target`, whose embedding and LM head it uses."""
    shape = read_shape(config)
    _check_fits(config, shape, target)
    config.require_value("hidden_act", "silu")
    sites = Sites(config, Frame(target.hidden_size, len(shape.masks), target.vocab_size))
    heads, hidden, bias = shape.heads, sites.hidden, config.get("attention_bias", bool, False)

    sites.linear(0, shape.fc, {"fc": hidden}, len(shape.target_layers) * hidden)
    projections = [f"layers.{layer}.self_attn.{part}_proj" for layer in sites.layers for part in "kv"]
    widths, counts = dict.fromkeys(projections, heads.keys * heads.dim), dict.fromkeys(projections, heads.keys)
    sites.linear(0, CONTEXT_KV, widths, hidden, bias=bias, parallel="column", heads=counts)
    for layer, mask in enumerate(shape.masks):
        name = f"layers.{layer}"
        site = heads.site(f"{name}.self_attn", layer, heads.dim**-0.5, mask.window)
        sites.grouped_attention(replace(site, causal=mask.causal), hidden, bias, bias)
        sites.gated_mlp(layer, f"{name}.mlp", config.require("intermediate_size", Count))
        for norm in ("q_norm", "k_norm"):
            sites.norm(f"{site.name}.{norm}", heads.dim)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            sites.norm(f"{name}.{norm}", hidden)
    for norm in (shape.context_norm, "norm"):
        sites.norm(norm, hidden)

    described = sites.collected(f"{__package__}.network:DFlash", shape.rope.max_positions)
    inputs = tuple(layer + 1 for layer in shape.target_layers)  # One layer's output is the next one's input.
    return replace(described, draft_kind=KIND, block_size=shape.block_size, aux_hidden_state_layers=inputs)


def _check_fits(config: Config, shape: DFlashShape, target: ModelDescription) -> None:
    config.require("hidden_size", Count)
    targets = {
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "num_target_layers": target.num_layers,
    }
    for key, value in targets.items():
        if (own := config.get(key, Count, value)) != value:
            raise config.error(key, f"is {own}, but the target's is {value}: this draft is for another model")
    if max(shape.target_layers) >= target.num_layers:
        problem = f"is {list(shape.target_layers)}, but the target has {target.num_layers} layers"
        raise holder(config, "target_layer_ids").error("target_layer_ids", problem)
    if shape.mask_token >= target.vocab_size:
        problem = f"is {shape.mask_token}, but the target has {target.vocab_size} tokens"
        raise holder(config, "mask_token_id").error("mask_token_id", problem)


FAMILY = DraftFamily(
    name="DFlash",
    architectures=ARCHITECTURES,
    kinds={KIND: "a DFlash draft"},
    describe=describe,
    tiny_configs={KIND: _TINY},
)
