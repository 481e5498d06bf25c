"""Describes Gemma 4's vision tower, and reads its image processor's settings, without torch."""

import math
from collections.abc import Collection
from typing import Annotated

from msgspec import Meta, Struct, convert, to_builtins

from core.api.models import Config, Count, Positive, Theta, Tower
from core.models.gemma4.shape import has_vision, read_shape

CHANNELS = 3
CLIPS = ("input_min", "input_max", "output_min", "output_max")
PROJECTION = "embed_vision.embedding_projection.weight"
_PREFIXES = ("model.", "")
_BICUBIC = 3


class VisionShape(Struct, frozen=True, kw_only=True):
    """The sizes of the vision transformer, and how images are prepared for it."""

    depth: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    patch: int
    """The side of a patch, in pixels."""
    pool: int
    """The side, in patches, of the square that is averaged into one token."""
    positions: int
    """The most patches along a side of an image, for which there are position embeddings."""
    theta: float
    norm_eps: float
    clipped: bool
    """Whether the blocks' linear layers clamp their inputs and outputs to bounds that the checkpoint holds."""
    standardized: bool
    resample: int
    rescale: float


def unpack(tower: Tower) -> VisionShape:
    """Return the settings that `describe_towers` put in a tower's `options`."""
    return convert(tower.options, VisionShape)


def describe_towers(config: Config, preprocessor: Config, on_disk: Collection[str]) -> tuple[Tower, ...]:
    """Describe the vision tower, if the model has one. The audio tower of the small models is not served."""
    if not has_vision(config):
        return ()
    prefix = next((each for each in _PREFIXES if not on_disk or each + PROJECTION in on_disk), None)
    if prefix is None:
        raise config.error("vision_config", f"describes a tower, but the weight files lack model.{PROJECTION}")
    shape, frame = _read_shape(config.section("vision_config"), preprocessor), read_shape(config).frame
    tensors = _tensors(shape) | {PROJECTION: (frame.hidden, shape.hidden)}

    def token(key: str, default: int) -> int:
        if not 0 <= (value := config.get(f"{key}_token_id", int, default)) < frame.vocabulary:
            raise config.error(f"{key}_token_id", f"is {value}, but the vocabulary has {frame.vocabulary} tokens")
        return int(value)

    tower = Tower(
        kind="image",
        processor="core.models.gemma4.processor:Resizer",
        encoder="core.models.gemma4.encoder:VisionEncoder",
        options=to_builtins(shape),
        prefix=prefix,
        tensors=tensors,
        published_parameters=sum(map(math.prod, tensors.values())),
        # A block's MLP beside its input, or its attention with RoPE in float32.
        activations=shape.pool**2 * max(4 * shape.intermediate + 3 * shape.hidden, 16 * shape.hidden) + frame.hidden,
        libraries=("pillow",),
        tokens=_read_budget(config, preprocessor, shape),
        tokens_vary=True,
        token=token("image", 258_880),
        opening_token=token("boi", 255_999),
        closing_token=token("eoi", 258_882),
        template="{opening}{token}{closing}",
    )
    return (tower,)


def _read_shape(vision: Config, preprocessor: Config) -> VisionShape:
    if (activation := vision.get("hidden_activation", str, "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise vision.error("hidden_activation", f"is {activation!r}; only gelu_pytorch_tanh is supported")
    rescales = preprocessor.get("do_rescale", bool, True)
    shape = VisionShape(
        depth=vision.get("num_hidden_layers", Count, 16),
        hidden=vision.get("hidden_size", Count, 768),
        intermediate=vision.get("intermediate_size", Count, 3072),
        heads=vision.get("num_attention_heads", Count, 12),
        kv_heads=vision.get("num_key_value_heads", Count, 12),
        head_dim=vision.get("head_dim", Count, 64),
        patch=vision.get("patch_size", Count, 16),
        pool=vision.get("pooling_kernel_size", Count, 3),
        positions=vision.get("position_embedding_size", Count, 10_240),
        theta=vision.section("rope_parameters").get("rope_theta", Theta, 100.0),
        norm_eps=vision.get("rms_norm_eps", Positive, 1e-6),
        clipped=vision.get("use_clipped_linears", bool, False),
        standardized=vision.get("standardize", bool, False),
        resample=preprocessor.get("resample", Annotated[int, Meta(ge=0, le=5)], _BICUBIC),
        rescale=preprocessor.get("rescale_factor", Positive, 1 / 255) if rescales else 1.0,
    )
    if shape.head_dim % 4:
        raise vision.error("head_dim", f"is {shape.head_dim}; 2-D RoPE needs a multiple of 4")
    if shape.heads % shape.kv_heads:
        raise vision.error("num_key_value_heads", f"is {shape.kv_heads}, which does not divide {shape.heads} heads")
    required = {"patch_size": shape.patch, "pooling_kernel_size": shape.pool, "do_resize": True, "do_normalize": False}
    for key, only in required.items():
        if (value := preprocessor.get(key, type(only), only)) != only:
            raise preprocessor.error(key, f"is {value}, but this vision tower needs {only}")
    return shape


def _read_budget(config: Config, preprocessor: Config, shape: VisionShape) -> int:
    """Return the most tokens of an image. Every image is scaled, up or down, to take nearly that many."""
    area, key = (shape.patch * shape.pool) ** 2, "max_soft_tokens"
    tokens: int = preprocessor.get(key, Count) or config.get("vision_soft_tokens_per_image", Count, 280)
    if pixels := preprocessor.get("max_pixels", Count):
        tokens, key = max(pixels // area, 1), "max_pixels"
    if (least := preprocessor.get("min_pixels", Count, 1)) > tokens * area:
        raise preprocessor.error("min_pixels", f"is {least}, but images are scaled to at most {tokens * area} pixels")
    if tokens > (most := shape.positions // shape.pool):
        raise preprocessor.error(key, f"allows {tokens} tokens, but the tower has positions for {most} in a row")
    return tokens


def _tensors(shape: VisionShape) -> dict[str, tuple[int, ...]]:
    hidden, width = shape.hidden, shape.intermediate
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    linears = {"self_attn.q": (queries, hidden), "self_attn.k": (keys, hidden), "self_attn.v": (keys, hidden)}
    linears |= {"self_attn.o": (hidden, queries), "mlp.down": (hidden, width)}
    linears |= dict.fromkeys(["mlp.gate", "mlp.up"], (width, hidden))
    block: dict[str, tuple[int, ...]] = {f"{name}_proj.linear.weight": each for name, each in linears.items()}
    block |= {f"{name}_proj.{bound}": () for name in linears for bound in CLIPS if shape.clipped}
    block |= {f"self_attn.{name}_norm.weight": (shape.head_dim,) for name in "qk"}
    for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        block[f"{place}_layernorm.weight"] = (hidden,)
    tensors = {f"encoder.layers.{n}.{name}": each for n in range(shape.depth) for name, each in block.items()}
    tensors["patch_embedder.input_proj.weight"] = (hidden, CHANNELS * shape.patch**2)
    tensors["patch_embedder.position_embedding_table"] = (2, shape.positions, hidden)
    tensors |= dict.fromkeys(["std_bias", "std_scale"] if shape.standardized else [], (hidden,))
    return {f"vision_tower.{name}": each for name, each in tensors.items()}
