"""Describes the vision tower of Qwen3-VL and Qwen3.5, and reads its image processor's settings, without torch."""

import math
from collections.abc import Container
from typing import Annotated, Any

from msgspec import Meta, Struct, convert, to_builtins

from core.api.models import Config, Count, MRope, Positive, Rope, Theta, Tower

PREFIXES = ("model.visual.", "visual.")
CHANNELS = 3
_PUBLISHED = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, "image_mean": 0.5, "image_std": 0.5}
"""The published checkpoints' image processor, for a checkpoint that has none."""
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3


class VisionShape(Struct, frozen=True, kw_only=True):
    """The sizes of the vision transformer."""

    depth: int
    hidden: int
    intermediate: int
    heads: int
    patch: int
    """The side of a patch, in pixels."""
    frames: int
    """The video frames in a patch. An image is repeated for each."""
    merge: int
    """The side, in patches, of the square that becomes one token."""
    table_side: int
    """The side of the square table of position embeddings, which is stretched over each image."""
    theta: float
    output: int
    deepstack: tuple[int, ...]
    """The blocks whose outputs, through a merger each, are added after the text model's first layers."""


class ImageSettings(Struct, frozen=True, kw_only=True):
    """How an image is resized and normalized. A pixel's value becomes `(value * rescale - mean) / std`."""

    min_pixels: int
    max_pixels: int
    resample: int
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def unpack(tower: Tower) -> tuple[VisionShape, ImageSettings]:
    """Return the settings that `describe_tower` put in a tower's `options`."""
    return convert(tower.options["shape"], VisionShape), convert(tower.options["images"], ImageSettings)


def describe_tower(
    config: Config,
    preprocessor: Config,
    on_disk: Container[str],
    rope: Rope,
    default_sections: tuple[int, int, int],
    deepstack: bool,
) -> Tower:
    """Describe the tower. `rope` is the text model's, and `deepstack` says whether that reads DeepStack features."""
    text, shape = config.section("text_config"), _read_shape(config, deepstack)
    images, tensors = _read_images(preprocessor, shape), _tensors(shape)

    def token(key: str, default: int) -> int:
        kind = Annotated[int, Meta(ge=0, lt=text.require("vocab_size", Count))]
        return int(config.get(f"{key}_token_id", kind, default))

    # The ids of Qwen3.5's vocabulary, or Qwen3's.
    first = 151_652 if deepstack else 248_053
    return Tower(
        kind="image",
        processor="core.models.qwen3_vl.processor:Resizer",
        encoder="core.models.qwen3_vl.encoder:VisionEncoder",
        options={"shape": to_builtins(shape), "images": to_builtins(images)},
        prefix=next((each for each in PREFIXES if f"{each}pos_embed.weight" in on_disk), PREFIXES[0]),
        tensors=tensors,
        published_parameters=sum(map(math.prod, tensors.values())),
        # A block's MLP beside its input, or its attention with RoPE in float32; and the outputs, which are then joined.
        activations=shape.merge**2 * max(2 * shape.intermediate + 3 * shape.hidden, 16 * shape.hidden)
        + 2 * shape.output * (1 + len(shape.deepstack)),
        libraries=("pillow",),
        tokens=max(images.max_pixels // (shape.patch * shape.merge) ** 2, 1),
        tokens_vary=True,
        token=token("image", first + 3),
        opening_token=token("vision_start", first),
        closing_token=token("vision_end", first + 1),
        mrope=_read_mrope(text, rope, default_sections),
        deepstack_layers=len(shape.deepstack),
    )


def read_deepstack(config: Config) -> tuple[int, ...]:
    """Return the vision blocks that feed DeepStack."""
    return tuple(config.section("vision_config").get("deepstack_visual_indexes", list[int], [8, 16, 24]))


def _read_shape(config: Config, deepstack: bool) -> VisionShape:
    vision = config.section("vision_config")
    for key, only in [("hidden_act", "gelu_pytorch_tanh"), ("in_channels", CHANNELS)]:
        if (value := vision.get(key, type(only), only)) != only:
            raise vision.error(key, f"is {value!r}; only {only!r} is supported")
    positions = vision.get("num_position_embeddings", Count, 2304)
    shape = VisionShape(
        depth=vision.get("depth", Annotated[int, Meta(gt=0, le=1024)], 27),
        hidden=vision.get("hidden_size", Count, 1152),
        intermediate=vision.get("intermediate_size", Count, 4304),
        heads=vision.get("num_heads", Count, 16),
        patch=vision.get("patch_size", Count, 16),
        frames=vision.get("temporal_patch_size", Count, 2),
        merge=vision.get("spatial_merge_size", Count, 2),
        table_side=math.isqrt(positions),
        theta=vision.section("rope_parameters").get("rope_theta", Theta, 1e4),
        output=vision.get("out_hidden_size", Count, 3584),
        deepstack=read_deepstack(config) if deepstack else (),
    )
    if shape.table_side**2 != positions:
        raise vision.error("num_position_embeddings", f"is {positions}, which is not a square")
    if shape.hidden % (4 * shape.heads):
        raise vision.error("num_heads", f"is {shape.heads}; 2-D RoPE needs heads whose size is a multiple of 4")
    if shape.output != (hidden := config.section("text_config").require("hidden_size", Count)):
        raise vision.error("out_hidden_size", f"is {shape.output}, but the text model's hidden size is {hidden}")
    if list(shape.deepstack) != [block for block in range(shape.depth) if block in shape.deepstack]:
        raise vision.error("deepstack_visual_indexes", f"must list some of the {shape.depth} blocks, in order")
    return shape


def _read_images(preprocessor: Config, shape: VisionShape) -> ImageSettings:
    """Read the settings of transformers' `Qwen2VLImageProcessor`, with its defaults for those that are left out."""
    if preprocessor.values.keys() <= {"min_pixels", "max_pixels"}:  # There is no file, and at most the flag.
        preprocessor = Config({**_PUBLISHED, **preprocessor.values}, "--mm-process-config: ")
    sizes = {"patch_size": shape.patch, "temporal_patch_size": shape.frames, "merge_size": shape.merge}
    for key, own in sizes.items():
        if (value := preprocessor.get(key, Count, own)) != own:
            raise preprocessor.error(key, f"is {value}, but the vision tower's is {own}")
    if not preprocessor.get("do_resize", bool, True):
        raise preprocessor.error("do_resize", "is false, which is not supported")

    def by_channel(key: str, kind: Any, default: tuple[float, ...], neutral: float) -> tuple[float, ...]:
        normalizes = preprocessor.get("do_normalize", bool, True)
        value = preprocessor.get(key, kind | list[kind], list(default)) if normalizes else neutral
        if isinstance(value, list) and len(value) != CHANNELS:
            raise preprocessor.error(key, f"has {len(value)} entries for {CHANNELS} channels")
        return tuple(value) if isinstance(value, list) else (value,) * CHANNELS

    size, rescales = preprocessor.section("size"), preprocessor.get("do_rescale", bool, True)
    images = ImageSettings(
        min_pixels=preprocessor.get("min_pixels", Count) or size.get("shortest_edge", Count, 56**2),
        max_pixels=preprocessor.get("max_pixels", Count) or size.get("longest_edge", Count, 28**2 * 1280),
        resample=preprocessor.get("resample", Annotated[int, Meta(ge=0, le=5)], _BICUBIC),
        rescale=preprocessor.get("rescale_factor", Positive, 1 / 255) if rescales else 1.0,
        mean=by_channel("image_mean", float, _CLIP_MEAN, 0.0),
        std=by_channel("image_std", Positive, _CLIP_STD, 1.0),
    )
    if images.min_pixels > images.max_pixels:
        raise preprocessor.error(
            "size", f"asks for at least {images.min_pixels} pixels and at most {images.max_pixels}"
        )
    return images


def _read_mrope(text: Config, rope: Rope, default_sections: tuple[int, int, int]) -> MRope:
    """Read interleaved M-RoPE: the frequencies go to time, row and column in turn, and any that are left to time."""
    legacy = text.section("rope_scaling")
    holder = legacy if "mrope_section" in legacy.values else text.section("rope_parameters")
    if not holder.get("mrope_interleaved", bool, True):
        raise holder.error("mrope_interleaved", "is false, which is not supported")
    sections = holder.get("mrope_section", tuple[int, int, int], default_sections)
    return MRope(rope, tuple(n % 3 if n // 3 < sections[n % 3] else 0 for n in range(len(rope.frequencies))))


def _tensors(shape: VisionShape) -> dict[str, tuple[int, ...]]:
    hidden, merged = shape.hidden, shape.hidden * shape.merge**2
    weights: dict[str, tuple[int, ...]] = {
        "patch_embed.proj": (hidden, CHANNELS, shape.frames, shape.patch, shape.patch)
    }
    for name in (f"blocks.{block}" for block in range(shape.depth)):
        weights |= {f"{name}.norm1": (hidden,), f"{name}.norm2": (hidden,)}
        weights |= {f"{name}.attn.qkv": (3 * hidden, hidden), f"{name}.attn.proj": (hidden, hidden)}
        weights[f"{name}.mlp.linear_fc1"] = (shape.intermediate, hidden)
        weights[f"{name}.mlp.linear_fc2"] = (hidden, shape.intermediate)
    for name in ("merger", *(f"deepstack_merger_list.{n}" for n in range(len(shape.deepstack)))):
        weights[f"{name}.norm"] = (hidden if name == "merger" else merged,)
        weights |= {f"{name}.linear_fc1": (merged, merged), f"{name}.linear_fc2": (shape.output, merged)}
    tensors = {f"{name}.weight": each for name, each in weights.items()}
    tensors |= {f"{name}.bias": each[:1] for name, each in weights.items()}
    return tensors | {"pos_embed.weight": (shape.table_side**2, hidden)}
