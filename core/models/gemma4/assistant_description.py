"""Describes Gemma 4's assistant, a small draft model whose layers attend to the target's KV cache, without torch."""

from collections.abc import Container
from dataclasses import replace

from msgspec import structs

from core.api.models import AttentionSite, Config, Count, DraftFamily, ModelDescription, PlainTensor, Sites
from core.models.gemma.description import add_replicated
from core.models.gemma4.description import FAMILY as TARGET
from core.models.gemma4.description import add_layers
from core.models.gemma4.shape import Gemma4Shape, read_shape


def read_assistant_shape(config: Config) -> Gemma4Shape:
    """Read the assistant's decoder, which is a Gemma 4 in which no layer has keys or values of its own."""
    text = config.section("text_config")
    as_target = {"architectures": TARGET.architectures[:1], "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    for key in ("enable_moe_block", "use_double_wide_mlp", "hidden_size_per_layer_input"):
        if text.get(key, bool | int):
            raise text.error(key, "is set, which an assistant does not support")
    shape = read_shape(Config({**text.values, **as_target}, "config.json: text_config."))
    return replace(shape, kv_sources=list(range(shape.frame.layers)))


def read_clusters(config: Config) -> tuple[int, int] | None:
    """Return the number of clusters of tokens, and how many of them a prediction may come from, if there are any."""
    if not config.get("use_ordered_embeddings", bool):
        return None
    count, kept = config.get("num_centroids", Count, 2048), config.get("centroid_intermediate_top_k", Count, 32)
    if kept > count or read_assistant_shape(config).frame.vocabulary % count:
        raise config.error("num_centroids", f"is {count}; it must divide the vocabulary, and be at least {kept}")
    return count, kept


def describe(config: Config, on_disk: Container[str], target: ModelDescription) -> ModelDescription:
    if target.architecture not in TARGET.architectures or target.fallback:
        raise config.error("architectures", "names an assistant, whose target must be served by the family gemma4")
    shape, backbone = read_assistant_shape(config), config.require("backbone_hidden_size", Count)
    if backbone != target.hidden_size:
        raise config.error("backbone_hidden_size", f"is {backbone}, but the target's is {target.hidden_size}")
    if (vocabulary := shape.frame.vocabulary) != target.vocab_size:
        raise config.error("text_config.vocab_size", f"is {vocabulary}, but the target's is {target.vocab_size}")
    sites = Sites(config, shape.frame)
    add_layers(sites, shape, "model")
    sites.attentions = [_reading(config, site, target) for site in sites.attentions]
    add_replicated(sites, None, "pre_projection", sites.hidden, 2 * backbone)
    add_replicated(sites, None, "post_projection", backbone, sites.hidden)
    sites.vocabulary(on_disk, "model.embed_tokens", "lm_head", tied_by_default=True)
    if clusters := read_clusters(config):
        sites.tensors["masked_embedding.centroids.weight"] = PlainTensor((clusters[0], sites.hidden))
        sites.tensors["masked_embedding.token_ordering"] = PlainTensor((vocabulary,), "int64")
    model = sites.collected("core.models.gemma4.assistant:Assistant", shape.context)
    return structs.replace(model, draft_kind="mtp", hidden_size=backbone + sites.hidden, reads_target_kv=True)


def _reading(config: Config, site: AttentionSite, target: ModelDescription) -> AttentionSite:
    """Point a site at the target's last cache of its type.

    Its query is for the token after the last cached one, so of its window it sees all but its own position.
    """
    source = next((each for each in target.attentions[::-1] if not each.kv_source and each.window == site.window), None)
    if source is None or (source.kv_heads, source.head_dim) != (site.kv_heads, site.head_dim):
        wanted = f"{site.kv_heads} KV heads of {site.head_dim} and a window of {site.window}"
        raise config.error("text_config", f"has a layer with {wanted}, and the target has no such cache")
    return structs.replace(site, kv_source=source.name, window=site.window and max(site.window - 1, 1))


FAMILY = DraftFamily(
    name="gemma4_assistant",
    architectures=("Gemma4AssistantForCausalLM",),
    kinds={"mtp": "an MTP layer"},
    describe=describe,
)
