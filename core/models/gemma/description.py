"""Describes the sites and tensors of Gemma 3 and Gemma 3n, without torch."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from core.api.models import Config, Count, Modality, ModelDescription, ModelFamily, PlainTensor, Positive, Sites, Tower
from core.models.gemma.shape import GemmaShape, NanoShape, has_towers, is_nano, read_nano_shape, read_shape
from core.models.gemma.tiny import TINY_CONFIGS

ARCHITECTURES = (
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "Gemma3nForCausalLM",
    "Gemma3nForConditionalGeneration",
)
LAYER_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
_TOWERS = ("vision_tower.", "audio_tower.", "multi_modal_projector.")


@dataclass(frozen=True, slots=True)
class Embedder:
    """The sizes of a Gemma 3n module that embeds one modality's encoder outputs, and its range of token ids."""

    kind: Modality
    name: str
    first_token: int
    tokens: int
    width: int
    norm_eps: float


def read_embedders(config: Config) -> list[Embedder]:
    """Read the vision and audio embedders from the config. A text-only model has none."""

    def read(kind: Modality, word: str, first_token: int, width: int) -> Embedder:
        tower = config.section(f"{word}_config")
        return Embedder(
            kind=kind,
            name=f"model.embed_{word}",
            first_token=tower.get("vocab_offset", Count, first_token),
            tokens=tower.get("vocab_size", Count, 128),
            width=tower.get("hidden_size", Count, width),
            norm_eps=tower.get("rms_norm_eps", Positive, 1e-6),
        )

    return [read("image", "vision", 262_144, 2048), read("audio", "audio", 262_272, 1536)] if has_towers(config) else []


def find_root(config: Config, exists: Callable[[str], bool]) -> str:
    """Return the prefix of the text model's tensor names: the published one, unless the files use another."""
    published = "language_model.model" if config.architecture == ARCHITECTURES[1] else "model.language_model"
    roots = [published if has_towers(config) else "model", "model.language_model", "language_model.model", "model"]
    return next((root for root in roots if exists(f"{root}.embed_tokens.weight")), roots[0])


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    shape, root = read_shape(config), find_root(config, on_disk.__contains__)
    sites, unused = Sites(config, shape.frame), [*_TOWERS, *(f"model.{name}" for name in _TOWERS)]
    # Gemma 3 stores each norm weight minus one, and adding the one back in 16 bits would round.
    norm_dtype = None if is_nano(config) else "float32"
    for layer in sites.layers:
        name = f"{root}.layers.{layer}"
        unused += add_attention(sites, shape, root, layer, norm_dtype)
        sites.gated_mlp(layer, f"{name}.mlp", shape.widths[layer])
        for place in LAYER_NORMS:
            sites.norm(f"{name}.{place}_layernorm", sites.hidden, norm_dtype)
    sites.norm(f"{root}.norm", sites.hidden, norm_dtype)
    carried_width = 0
    if is_nano(config):
        _add_nano(sites, nano := read_nano_shape(config, shape.frame.layers), root)
        carried_width = nano.streams * sites.hidden + shape.frame.layers * nano.input_width
        _add_embedders(sites, config, shape)
    head = "language_model.lm_head" if root == "language_model.model" else "lm_head"
    sites.vocabulary(on_disk, f"{root}.embed_tokens", head, tied_by_default=True)
    factory = "core.models.gemma.nano:Gemma3n" if is_nano(config) else "core.models.gemma.modules:Gemma3"
    described = sites.collected(factory, shape.context, unused, batch_invariant=not is_nano(config))
    return replace(described, overflows_float16=True, carried_width=carried_width)


def describe_towers(config: Config, preprocessor: Config, on_disk: Container[str]) -> tuple[Tower, ...]:
    """Describe Gemma 3n's towers, with the published processor's settings. Gemma 3's tower is not served."""
    if not (is_nano(config) and has_towers(config)):
        return ()
    vocabulary, template = read_shape(config).frame.vocabulary, "\n\n{opening}{token}{closing}\n\n"

    def token(key: str, default: int) -> int:
        return int(config.get(f"{key}_token_id", Annotated[int, Meta(ge=0, lt=vocabulary)], default))

    image = Tower(
        kind="image",
        processor="core.models.gemma.processors:SquareImages",
        encoder="core.models.gemma.encoders:ImageEncoder",
        template=template,
        prefix="model.vision_tower.",
        published_parameters=294_126_912,
        libraries=("timm", "pillow"),
        tokens=config.get("vision_soft_tokens_per_image", Count, 256),
        token=token("image", 262_145),
        opening_token=token("boi", 255_999),
        closing_token=token("eoi", 262_144),
    )
    audio = Tower(
        kind="audio",
        processor="core.models.gemma.processors:Spectrograms",
        encoder="core.models.gemma.encoders:AudioEncoder",
        template=template,
        prefix="model.audio_tower.",
        published_parameters=681_348_640,
        libraries=("soundfile",),
        tokens=config.get("audio_soft_tokens_per_image", Count, 188),
        token=token("audio", 262_273),
        opening_token=token("boa", 256_000),
        closing_token=token("eoa", 262_272),
    )
    return image, audio


def add_attention(
    sites: Sites,
    shape: GemmaShape,
    root: str,
    layer: int,
    norm_dtype: str | None = None,
    *,
    keys_as_values: bool = False,
    bidirectional: bool = False,
) -> list[str]:
    """Add one layer's attention sites. Returns the prefixes of tensors that are unused because it shares KV."""
    name, source = f"{root}.layers.{layer}.self_attn", shape.kv_sources[layer]
    shared = None if source is None else f"{root}.layers.{source}.self_attn"
    window, bias = shape.windows[layer], shape.attention_bias
    site = shape.heads[window].site(name, layer, shape.attention_scale, window, shared)
    site = replace(site, bidirectional=bidirectional)
    sites.grouped_attention(site, sites.hidden, bias, bias, values="k_proj" if keys_as_values else "v_proj")
    for norm in ["q_norm"] if shared else ["q_norm", "k_norm"]:
        sites.norm(f"{name}.{norm}", site.head_dim, norm_dtype)
    return [f"{name}.{module}." for module in ("k_proj", "v_proj", "k_norm")] if shared else []


def add_replicated(sites: Sites, layer: int | None, name: str, rows: int, columns: int) -> None:
    """Add a linear site that every rank holds whole, because it is small beside the layers' own matrices."""
    sites.linear(layer, name, {name.rpartition(".")[2]: rows}, columns)


def add_per_layer_inputs(sites: Sites, root: str, vocabulary: int, width: int) -> None:
    """Add the per-layer embeddings of Gemma 3n and of the small Gemma 4 models, and the modules that apply them."""
    hidden, inputs = sites.hidden, len(sites.layers) * width
    sites.tensors[f"{root}.embed_tokens_per_layer.weight"] = PlainTensor((vocabulary, inputs), sharded=True)
    add_replicated(sites, None, f"{root}.per_layer_model_projection", inputs, hidden)
    sites.norm(f"{root}.per_layer_projection_norm", width)
    for layer in sites.layers:
        name = f"{root}.layers.{layer}"
        add_replicated(sites, layer, f"{name}.per_layer_input_gate", width, hidden)
        add_replicated(sites, layer, f"{name}.per_layer_projection", hidden, width)
        sites.norm(f"{name}.post_per_layer_input_norm", hidden)


def _add_nano(sites: Sites, nano: NanoShape, root: str) -> None:
    """Add what Gemma 3n has and Gemma 3 lacks."""
    hidden, streams, replicated = sites.hidden, nano.streams, partial(add_replicated, sites)
    add_per_layer_inputs(sites, root, nano.input_vocabulary, nano.input_width)
    for stream in range(streams - 1):
        replicated(None, f"{root}.altup_projections.{stream}", hidden, hidden)
        replicated(None, f"{root}.altup_unembed_projections.{stream}", hidden, hidden)
    for layer in sites.layers:
        name = f"{root}.layers.{layer}"
        sites.tensors |= {
            f"{name}.altup.modality_router.weight": PlainTensor((streams, hidden)),
            f"{name}.altup.prediction_coefs.weight": PlainTensor((streams**2, streams)),
            f"{name}.altup.correction_coefs.weight": PlainTensor((streams, streams)),
            f"{name}.altup.correct_output_scale": PlainTensor((hidden,)),
        }
        replicated(layer, f"{name}.laurel.linear_left", nano.laurel_rank, hidden)
        replicated(layer, f"{name}.laurel.linear_right", hidden, nano.laurel_rank)
        for norm in ("altup.router_norm", "laurel.post_laurel_norm"):
            sites.norm(f"{name}.{norm}", hidden)


def _add_embedders(sites: Sites, config: Config, shape: GemmaShape) -> None:
    stop = shape.frame.vocabulary
    for each in reversed(read_embedders(config)):
        if each.first_token + each.tokens != stop:
            raise config.error("text_config.vocab_size", "must end with the vision tokens and then the audio tokens")
        stop = each.first_token
        sites.tensors[f"{each.name}.embedding.weight"] = PlainTensor((each.tokens, each.width))
        sites.tensors[f"{each.name}.embedding_projection.weight"] = PlainTensor((sites.hidden, each.width))
        sites.norm(f"{each.name}.hard_embedding_norm", each.width)
        sites.norm(f"{each.name}.soft_embedding_norm", each.width)


FAMILY = ModelFamily(
    name="gemma",
    architectures=ARCHITECTURES,
    describe=describe,
    tiny_configs=TINY_CONFIGS,
    describe_towers=describe_towers,
    pipelined=True,
)
