"""Describes an EAGLE or EAGLE3 draft's sites and tensors without torch, and checks that it fits its target."""

from collections.abc import Collection

from msgspec.structs import replace

from core.api.models import CheckpointError, Config, Count, DraftFamily, ModelDescription, PlainTensor, Sites
from core.models.llama.description import LLAMA, QWEN2, add_attention, read_shape

_EAGLE3 = "LlamaForCausalLMEagle3"
_ARCHITECTURES = (LLAMA, QWEN2, "LlamaForCausalLMEagle", _EAGLE3)
_OTHER_NORMS = ("fc_norm", "norm_before_fc", "norm_output", "norm_before_residual")
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


def describe(config: Config, on_disk: Collection[str], target: ModelDescription) -> ModelDescription:
    """Describe an EAGLE or EAGLE3 draft of `target`. `on_disk` has its tensor names, or none without weight files."""
    sites = Sites(config)
    if len(sites.layers) != 1:
        raise config.error("num_hidden_layers", f"is {len(sites.layers)}, but an EAGLE draft has one layer")
    for key in _OTHER_NORMS:
        if config.get(key, bool, False):
            raise config.error(key, "is set, and that variant of EAGLE is not supported")
    _require_same_as_target(config, "vocab_size", target.vocab_size)
    is_eagle3 = config.architecture == _EAGLE3 or config.get("draft_vocab_size", Count) or "d2t" in on_disk
    return (_eagle3 if is_eagle3 else _eagle)(sites, config, on_disk, target)


def _eagle(sites: Sites, config: Config, on_disk: Collection[str], target: ModelDescription) -> ModelDescription:
    _require_same_as_target(config, "hidden_size", target.hidden_size)
    bias = "fc.bias" in on_disk if on_disk else config.get("bias", bool, True)
    sites.linear(0, "fc", {"fc": sites.hidden}, 2 * sites.hidden, bias=bias, plain=True)
    positions = _add_block(sites, config, "layers.0", sites.hidden)
    described = sites.collected("core.models.eagle.modules:Eagle", positions, unused_prefixes=["embed_tokens."])
    return replace(described, draft_kind="eagle")


def _eagle3(sites: Sites, config: Config, on_disk: Collection[str], target: ModelDescription) -> ModelDescription:
    _require_same_as_target(
        config, "target_hidden_size" if config.get("target_hidden_size", Count) else "hidden_size", target.hidden_size
    )
    aux_layers = _read_aux_layers(config, layers=target.num_layers)
    sites.linear(
        0, "fc", {"fc": sites.hidden}, len(aux_layers) * target.hidden_size, bias="fc.bias" in on_disk, plain=True
    )
    block = "layers.0" if "layers.0.hidden_norm.weight" in on_disk else "midlayer"
    positions = _add_block(sites, config, block, 2 * sites.hidden)
    for norm in (f"{block}.input_layernorm", f"{block}.hidden_norm", "norm"):
        sites.norm(norm, sites.hidden)
    if "embed_tokens.weight" in on_disk or sites.hidden != target.hidden_size:
        sites.tensors["embed_tokens.weight"] = PlainTensor((target.vocab_size, sites.hidden), sharded=True)
    vocabulary = config.get("draft_vocab_size", Count, target.vocab_size)
    sites.linear(None, "lm_head", {"lm_head": vocabulary}, sites.hidden, plain=True, parallel="column")
    if "d2t" in on_disk or vocabulary != target.vocab_size:
        sites.tensors["d2t"] = PlainTensor((vocabulary,), "int64")
    described = sites.collected("core.models.eagle.modules:Eagle3", positions, unused_prefixes=["t2d"])
    return replace(described, draft_kind="eagle3", aux_hidden_state_layers=aux_layers, vocab_size=vocabulary)


def _add_block(sites: Sites, config: Config, name: str, inputs: int) -> int:
    """Add the sites of the draft's decoder layer, and return how many positions its RoPE covers."""
    shape = read_shape(config)
    add_attention(sites, config, shape, 0, f"{name}.self_attn", inputs)
    sites.norm(f"{name}.post_attention_layernorm", sites.hidden)
    sites.gated_mlp(0, f"{name}.mlp", config.require("intermediate_size", Count))
    return shape.rope.max_positions


def _read_aux_layers(config: Config, layers: int) -> tuple[int, ...]:
    """Return the target's layers whose inputs are the draft's auxiliary hidden states.

    Inside `eagle_config` the numbers refer to layers' outputs, and at the config's top level to their inputs.
    """
    outputs = config.section("eagle_config").get(_AUX_LAYERS, list[int], [])
    aux_layers = [layer + 1 for layer in outputs] or config.get(_AUX_LAYERS, list[int]) or [2, layers // 2, layers - 3]
    if not all(0 <= layer <= layers for layer in aux_layers):
        raise CheckpointError(f"it reads the inputs of layers {aux_layers}, but the target has {layers} layers")
    return tuple(aux_layers)


def _require_same_as_target(config: Config, key: str, targets: int) -> None:
    if (own := config.require(key, Count)) != targets:
        raise config.error(key, f"is {own}, but the target's is {targets}: this draft is for another model")


FAMILY = DraftFamily(
    name="EAGLE",
    architectures=_ARCHITECTURES,
    kinds={"eagle": "an EAGLE draft", "eagle3": "an EAGLE3 draft"},
    describe=describe,
)
