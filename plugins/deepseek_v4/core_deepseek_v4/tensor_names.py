"""Recognizes DeepSeek-V4's tensors under transformers' names. The description uses those that DeepSeek publishes.

`save_pretrained` writes a mixture of the two, and a trainer that saves a `state_dict` writes transformers' own.
"""

import re
from collections.abc import Collection

from msgspec.structs import replace

from core.api.models import ExpertsSite, ModelDescription, Part

_RENAMINGS = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.", ".attn."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.([qo])_([ab])_proj\.", r".w\1_\2."),
    (r"\.kv_proj\.", ".wkv."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.indexer\.compressor\.(?:scorer\.)?(wq_b|weights_proj)\.", r".indexer.\1."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.position_bias$", ".ape"),
    (r"\.mlp\.", ".ffn."),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.shared_experts\.gate_proj\.", ".shared_experts.w1."),
    (r"\.shared_experts\.down_proj\.", ".shared_experts.w2."),
    (r"\.shared_experts\.up_proj\.", ".shared_experts.w3."),
    (r"\.experts\.(gate_up_proj|down_proj)(_\w+)?$", r".experts.\1.weight\2"),
)
"""The substitutions that, applied in this order, turn any of transformers' names into the published one."""


def published_name(name: str) -> str:
    """Return the name that DeepSeek gives a tensor of the target. Stacked experts, which it lacks, gain `.weight`."""
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def as_stored(model: ModelDescription, on_disk: Collection[str]) -> ModelDescription:
    """Fit a description to a checkpoint that transformers has saved. For a published one, it stays as it is."""
    if "embed.weight" in on_disk:
        return model
    names = {published: name for name in on_disk if (published := published_name(name)) != name}
    experts = [_stacked(site) if f"{site.name}.down_proj.weight" in names else site for site in model.experts]
    return replace(model, names_on_disk=names, experts=tuple(experts))


def _stacked(site: ExpertsSite) -> ExpertsSite:
    gate_up = replace(site.gate_up, parts=(Part(f"{site.name}.gate_up_proj", site.gate_up.rows, folds=2),))
    down = replace(site.down, parts=(Part(f"{site.name}.down_proj", site.down.rows),))
    return replace(site, gate_up=gate_up, down=down)
