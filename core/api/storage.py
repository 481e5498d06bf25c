"""Weight formats and KV cache layouts. Both have names, so that an offer can say which ones its kernels read.

This module has the declaration types and the built-in names. The built-in formats and layouts themselves are defined in
`core.backends.storage`.

In the weight formats, `rows` is a matrix's number of output features and `columns` its number of input features.
Dequantization multiplies by every scale. A scale that is one number in the checkpoint is repeated for each row, so that
each part of a fused matrix, such as QKV, keeps its own.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from core.api.needs import AttentionNeed
from core.api.offers import Mismatch, Offer

# The built-in weight formats.
UNQUANTIZED = "unquantized"
"""The format of unquantized weights: one tensor, `weight`, in the activations' dtype."""
FP8_BLOCK = "fp8_block"
"""The block-wise FP8 weight format: e4m3 `weight`, and float32 `weight_scale` with one scale per 128 x 128 block.

The last block in each dimension may be partial.
"""
FP8_CHANNEL = "fp8_channel"
"""The per-channel FP8 weight format: e4m3 `weight`, and float32 `weight_scale` of shape `[out_features, 1]`."""
FP8_TENSOR = "fp8_tensor"
"""The per-tensor FP8 weight format: e4m3 `weight`, and float32 `weight_scale` of shape `[out_features, 1]`.

The checkpoint's single scale is repeated for each output feature, so each part of a fused matrix keeps its own.
"""
FP8_TENSOR_STATIC = "fp8_tensor_static"
"""The per-tensor FP8 weight format with a static activation scale.

It has the tensors of `FP8_TENSOR`, and a calibrated float32 `input_scale` of shape `[out_features, 1]`.
"""
NVFP4 = "nvfp4"
"""The NVFP4 weight format: 4-bit floats with one e4m3 scale per 16 input features, and a global scale.

- `weight`: uint8 `[out_features, in_features / 2]`, with the even input feature in the low nibble.
- `weight_scale`: e4m3 `[out_features, in_features / 16]`.
- `weight_scale_2` and `input_scale`: float32 `[out_features, 1]`.
"""
NVFP4_A16 = "nvfp4_a16"
"""NVFP4 weights for 16-bit activations (W4A16). It has the tensors of `NVFP4`, but no `input_scale`."""
MXFP4 = "mxfp4"
"""The MXFP4 weight format: 4-bit floats with one power-of-two scale per 32 input features.

- `weight`: uint8 `[out_features, in_features / 2]`, packed as in `NVFP4`.
- `weight_scale`: `E8M0` `[out_features, in_features / 32]`.
"""
MXFP8 = "mxfp8"
"""The MXFP8 weight format: e4m3 `weight`, and `E8M0` `weight_scale` of shape `[out_features, in_features / 32]`."""

# The built-in KV layouts.
PAGED = "paged"
"""The built-in KV layout for multi-head and grouped-query attention. Kernels receive a `PagedKVCache`."""
LATENT = "latent"
"""The built-in KV layout for MLA. Kernels receive a `LatentKVCache`."""

E4M3 = "fp8_e4m3"
"""The dtype name for `torch.float8_e4m3fn`. Every other dtype but `E8M0` has the name that torch gives it."""
E8M0 = "fp8_e8m0"
"""The dtype name for power-of-two scales. They are held as `torch.uint8`, and the byte `e` means `2 ** (e - 127)`."""
_DTYPE_BYTES = {
    "int64": 8,
    "float64": 8,
    "float32": 4,
    "int32": 4,
    "bfloat16": 2,
    "float16": 2,
    E4M3: 1,
    E8M0: 1,
    "int8": 1,
    "uint8": 1,
}


def dtype_bytes(dtype: str) -> int:
    """Return the size in bytes of one element of the named dtype, without importing torch."""
    return _DTYPE_BYTES[dtype]


def torch_dtype(dtype: str) -> Any:
    """Return the `torch.dtype` for a dtype name such as `bfloat16` or `E4M3`. Calling this imports torch."""
    import torch

    return getattr(torch, {E4M3: "float8_e4m3fn", E8M0: "uint8"}.get(dtype, dtype))


class TensorSpec(Struct, frozen=True):
    """One of the tensors that a weight format stores for a matrix, such as its packed weights or its scales.

    The matrix is `[rows, columns]`: output features by input features.
    """

    suffix: str
    """The last part of the tensor's name in the checkpoint, such as `weight_scale`, and its key in `Weights.tensors`.
    """
    dtype: str | None = None
    """The tensor's dtype in memory, or None for the activations' dtype.

    If this is an ordinary float type, the checkpoint may store the tensor in any other.
    """
    block: tuple[int, int] = (1, 1)
    """How many rows and columns of the matrix one element covers, as a packing factor or a scale's block size.

    0 means the whole dimension. If one element covers all rows, the parts of a fused matrix must have equal tensors.
    """
    scalar: bool = False
    """Whether the checkpoint stores a single number, which is broadcast to fill the tensor."""
    aliases: tuple[str, ...] = ()
    """Other suffixes under which checkpoints store this tensor."""
    transposed: bool = False
    """Whether the checkpoint stores the tensor transposed. In memory, output features always come first."""
    other_dtypes: tuple[str, ...] = ()
    """Other dtypes in which checkpoints store this tensor. Into a tensor of bytes, they are copied bit for bit."""
    reciprocals: tuple[str, ...] = ()
    """Those of the `aliases` under which checkpoints store the reciprocal of this tensor."""
    chunk: int = 0
    """If not 0, stacked experts may have one more axis on disk, which groups this many elements of the last one."""

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Return the tensor's shape in memory, for a matrix of `rows` output features and `columns` input features."""
        return -(-rows // (self.block[0] or rows)), -(-columns // (self.block[1] or columns))

    def shapes_on_disk(self, rows: int, columns: int, experts: int = 0) -> tuple[tuple[int, ...], ...]:
        """Return the shapes that the tensor may have in a checkpoint, with the usual one first.

        `experts` is the number of experts that the checkpoint stacks in one tensor, or 0 if it does not stack them.
        """
        if self.scalar:
            return (), (1,)
        height, width = self.shape(rows, columns)
        grid = (width, height) if self.transposed else (height, width)
        if experts and self.chunk:
            return (experts, *grid), (experts, height, width // self.chunk, self.chunk)
        if experts:
            return ((experts, *grid),)
        if not self.block[0]:
            return (width,), grid
        if self.block == (1, 1) or self.transposed:
            return (grid,)
        # ModelOpt writes per-channel scales as a vector, and block scales with a size-1 axis after each dimension.
        return grid, (height, 1, width, 1), *([(height,)] if width == 1 else [])


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightFormat:
    """The declaration of a weight format: how to recognize it in a checkpoint, and which tensors it stores.

    Return it from the `core_quant_methods` hook. Core reads and shards the tensors, and passes them to kernels as
    `Weights`.
    """

    name: str
    """The name of the format, which offers use as their `weight_format`."""
    match: Callable[[Mapping[str, Any], str], bool]
    """Called as `match(quantization_config, module_name)`. Returns whether that checkpoint module is in this format."""
    explain: Callable[[Mapping[str, Any], str], str | None] = lambda quantization, module: None
    """Called like `match`, for a module that no format matches, to improve the error message.

    If the module is in an unsupported variant of this format, it returns the reason, and otherwise None.
    """
    tensors: Sequence[TensorSpec]
    """The tensors that the format stores for each matrix."""
    dequantize: str
    """The `module:attribute` path of a function from the tensors, by suffix, to the `[out_features, in_features]`
    matrix.
    """
    quantize: str | None = None
    """The `module:attribute` path of the inverse of `dequantize`.

    The probe uses it to make realistic test weights. Without it, the test tensors are filled with noise.
    """
    ignored_suffixes: Sequence[str] = ()
    """The suffixes of other tensors that a checkpoint may store for the same module, and that are not loaded."""
    scattered_columns: bool = False
    """Whether the input features that share a scale are non-contiguous, as with GPTQ's activation reordering.

    Such a matrix cannot be sharded along its input features (row-parallel).
    """
    spellings: Set[str] = frozenset()
    """The values of `--quantization`, besides `name`, that a checkpoint in this format satisfies."""
    made_at_load_for: str | None = None
    """The value of `--quantization` that quantizes an unquantized checkpoint to this format on load, if any."""
    pads_experts: bool = False
    """Whether tensor parallelism may round each rank's shard of the experts up to whole scale blocks.

    The padding's bytes are zero in every tensor of the down projection, which must dequantize to zero.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class KVLayout:
    """The declaration of a KV cache layout: its name, its memory cost, and the `KVCache` class that implements it.

    Return it from the `core_attention_backends` hook. The built-in layouts, `PAGED` and `LATENT`, are defined in
    `core.backends.storage.kv_layouts`.
    """

    name: str
    """The name of the layout, which attention offers use as their `kv_layout`."""
    variants: Set[str]
    """The values of `AttentionNeed.variant` that the layout can cache."""
    bytes_per_token: Callable[[AttentionNeed], int]
    """A function that returns the bytes that one token takes in one layer's cache. The planner sizes the pool by it."""
    factory: str
    """The `module:attribute` path of a callable that takes `(need, context, pages)` and returns one layer's `KVCache`.
    """
    offers: Sequence[Offer] = ()
    """What the layout can write besides full RoPE, which every layout must support.

    These offers take only `check` and the traits in `AttentionNeed.LAYOUT_TRAITS` and `JOINT_TRAITS`.
    `Offer(rope="none")` says that the cache implements `GQACache.store`, and `Offer(rope="partial", rotary_dim=ANY)`
    that `write` takes a narrow table. With `shares_picks=True`, the layout also gets needs `without_indexer`.
    """
    has_buffers: bool = False
    """Whether the cache implements `KVCache.buffers`, without which its pages cannot be copied off the device."""

    def objections(self, need: AttentionNeed) -> list[Mismatch | str]:
        """Return the reasons why the layout's nearest offer does not cover `need`. The list is empty if one does."""
        if not Offer().objections(need, of_layout=True):
            return []
        nearest_first = sorted(
            [*self.offers, Offer()], key=lambda each: need.rope not in each.traits.get("rope", ["full"])
        )
        found = [each.objections(need, of_layout=True) for each in nearest_first]
        return found[0] if all(found) else []
