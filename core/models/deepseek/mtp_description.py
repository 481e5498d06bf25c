"""Describes the sites and tensors of DeepSeek's multi-token prediction (MTP) layer, without torch."""

from collections.abc import Collection

from msgspec.structs import replace

from core.api.models import Config, DraftFamily, ModelDescription, Sites, layer_name
from core.models.deepseek.description import add_layer
from core.models.deepseek.shape import DEEPSEEK, GLM, read_shape


def describe(config: Config, on_disk: Collection[str], target: ModelDescription) -> ModelDescription:
    """Describe the MTP layer, stored after the target's last. Its copies of the embedding and LM head go unused."""
    shape, sites = read_shape(config), Sites(config)
    layer, name = shape.layers, layer_name(shape.layers)
    sites.linear(layer, f"{name}.join", {"eh_proj": sites.hidden}, 2 * sites.hidden, plain=True)
    add_layer(sites, config, shape, layer)
    for norm in ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "shared_head.norm"):
        sites.norm(f"{name}.{norm}", sites.hidden)
    unused = [f"{name}.embed_tokens.", f"{name}.shared_head.head."]
    described = sites.collected("core.models.deepseek.mtp:MultiTokenPrediction", shape.rope.max_positions, unused)
    return replace(described, draft_kind="mtp")


def _prefix(config: Config) -> str | None:
    has_one = config.get("num_nextn_predict_layers", int, 0) > 0
    return f"{layer_name(read_shape(config).layers)}." if has_one else None


FAMILY = DraftFamily(
    name="deepseek_mtp",
    architectures=(*DEEPSEEK, *GLM),
    kinds={"mtp": "an MTP layer in the target"},
    describe=describe,
    prefix_in_target=_prefix,
)
