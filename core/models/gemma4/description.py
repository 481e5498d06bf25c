"""Describes the sites and tensors of Gemma 4's text model, without torch."""

from collections.abc import Container

from msgspec.structs import replace

from core.api.models import Config, ModelDescription, ModelFamily, PlainTensor, Router, Sites
from core.models.gemma.description import LAYER_NORMS, add_attention, add_per_layer_inputs, find_root
from core.models.gemma4.shape import Experts, Gemma4Shape, read_shape
from core.models.gemma4.tiny import TINY_CONFIGS
from core.models.gemma4.tower import describe_towers

_TOWERS = ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio.")


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    shape, root = read_shape(config), find_root(config, on_disk.__contains__)
    sites = Sites(config, shape.frame)
    unused = [*add_layers(sites, shape, root), *_TOWERS, *(f"model.{name}" for name in _TOWERS)]
    sites.vocabulary(on_disk, f"{root}.embed_tokens", "lm_head", tied_by_default=True)
    uses_torch = shape.experts or shape.input_width  # For the router's top-k, or the GELU of per-layer inputs.
    model = sites.collected("core.models.gemma4.modules:Gemma4", shape.context, unused, batch_invariant=not uses_torch)
    return replace(model, carried_width=2 * sites.hidden + shape.frame.layers * shape.input_width)


def add_layers(sites: Sites, shape: Gemma4Shape, root: str) -> list[str]:
    """Add the decoder layers and the final norm. Returns the prefixes of tensors that layers which share KV ignore."""
    unused = []
    for layer, window in enumerate(shape.windows):
        name = f"{root}.layers.{layer}"
        keys_as_values, bidirectional = shape.keys_as_values and not window, shape.bidirectional_images and window > 0
        unused += add_attention(sites, shape, root, layer, keys_as_values=keys_as_values, bidirectional=bidirectional)
        sites.gated_mlp(layer, f"{name}.mlp", shape.widths[layer])
        for place in LAYER_NORMS:
            sites.norm(f"{name}.{place}_layernorm", sites.hidden)
        sites.tensors[f"{name}.layer_scalar"] = PlainTensor((1,), "float32")
        if shape.experts:
            _add_experts(sites, shape.experts, layer, name)
    if shape.input_width:
        add_per_layer_inputs(sites, root, shape.input_vocabulary, shape.input_width)
    sites.norm(f"{root}.norm", sites.hidden)
    return unused


def _add_experts(sites: Sites, experts: Experts, layer: int, name: str) -> None:
    """Add a layer's experts. The model routes tokens itself, as its router has a norm and per-expert scales."""
    router = Router(weight=None, top_k=experts.top_k, routing="softmax_renormalized")
    sites.experts(layer, router, experts.count, experts.width, name=f"{name}.experts", activation="gelu_tanh")
    sites.tensors |= {
        f"{name}.router.proj.weight": PlainTensor((experts.count, sites.hidden)),
        f"{name}.router.scale": PlainTensor((sites.hidden,), "float32"),
        f"{name}.router.per_expert_scale": PlainTensor((experts.count,), "float32"),
    }
    for norm in ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"):
        sites.norm(f"{name}.{norm}", sites.hidden)


FAMILY = ModelFamily(
    name="gemma4",
    architectures=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    describe=describe,
    tiny_configs=TINY_CONFIGS,
    describe_towers=describe_towers,
    pipelined=True,
)
