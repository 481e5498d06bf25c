"""How weights and cached keys are laid out. Both are named, so that offers can say which they read."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from core.api.needs import AttentionNeed

# The built-in weight formats, with the tensors that a kernel gets for a `[rows, columns]` matrix.
# Every scale multiplies. One that is a single number on disk is repeated for each row, so that the parts of a
# joined matrix keep their own.
UNQUANTIZED = "unquantized"
"""`weight`, in the activations' dtype."""
FP8_BLOCK = "fp8_block"
"""`weight` in e4m3; float32 `weight_scale`, one for each 128 x 128 block. The last blocks may be partial."""
FP8_CHANNEL = "fp8_channel"
"""`weight` in e4m3; float32 `weight_scale`, `[rows, 1]`."""
FP8_TENSOR = "fp8_tensor"
"""As `FP8_CHANNEL`, with one scale for each part of a join."""
FP8_TENSOR_STATIC = "fp8_tensor_static"
"""As `FP8_TENSOR`, and a calibrated float32 `input_scale`, `[rows, 1]`."""
NVFP4 = "nvfp4"
"""uint8 `weight`, `[rows, columns / 2]`, the even column in the low nibble; e4m3 `weight_scale`,
`[rows, columns / 16]`; float32 `weight_scale_2` and `input_scale`, `[rows, 1]`."""

# The built-in KV layouts.
PAGED = "paged"
"""Its caches are `PagedKVCache`s."""
LATENT = "latent"
"""Its caches are `LatentKVCache`s."""

E4M3 = "fp8_e4m3"
"""The one dtype that is not named as torch names it."""
_DTYPE_BYTES = {"int64": 8, "float32": 4, "int32": 4, "bfloat16": 2, "float16": 2, E4M3: 1, "int8": 1, "uint8": 1}


def dtype_bytes(dtype: str) -> int:
    return _DTYPE_BYTES[dtype]


def torch_dtype(dtype: str) -> Any:
    import torch

    return torch.float8_e4m3fn if dtype == E4M3 else getattr(torch, dtype)


class TensorSpec(Struct, frozen=True):
    """One of the tensors that a weight format stores for a `[rows, columns]` matrix."""

    suffix: str
    dtype: str | None = None
    """In memory; None is the activations'. A plain float type may be any other on disk."""
    block: tuple[int, int] = (1, 1)
    """The rows and columns that one element stands for: a packing, or a scale's reach. 0 is all of them.

    The parts of a join must agree on a tensor that stands for all rows.
    """
    scalar: bool = False
    """The file holds one number, which fills the tensor."""
    aliases: tuple[str, ...] = ()
    """Other suffixes that exporters write it under."""
    transposed: bool = False
    """The file holds its transpose. In memory, the rows always come first."""

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // (self.block[0] or rows)), -(-columns // (self.block[1] or columns))

    def shapes_on_disk(self, rows: int, columns: int, experts: int = 0) -> tuple[tuple[int, ...], ...]:
        """The usual one first. `experts` is how many the file stacks in one tensor, if it does."""
        if self.scalar:
            return (), (1,)
        height, width = self.shape(rows, columns)
        grid = (width, height) if self.transposed else (height, width)
        if experts:
            return ((experts, *grid),)
        if not self.block[0]:
            return (width,), grid
        if self.block == (1, 1) or self.transposed:
            return (grid,)
        # ModelOpt writes a column of scales as a vector, and a grid of them with an axis of one after each.
        return grid, (height, 1, width, 1), *([(height,)] if width == 1 else [])


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightFormat:
    name: str
    match: Callable[[Mapping[str, Any], str], bool]
    """Given the checkpoint's quantization config and a module's name on disk: is it stored this way?"""
    explain: Callable[[Mapping[str, Any], str], str | None] = lambda quantization, module: None
    """Asked about a module that no format matches: if it is in a variant of this one that is not read, why not."""
    tensors: Sequence[TensorSpec]
    dequantize: str
    """`module:attribute` of a function from the tensors, by suffix, to the `[rows, columns]` matrix."""
    quantize: str | None = None
    """`module:attribute` of the inverse. It makes realistic weights for the probe; without it they are noise."""
    ignored_suffixes: Sequence[str] = ()
    """Of tensors that may lie beside these and are not needed."""
    scattered_columns: bool = False
    """The columns that share a scale are not neighbours, so ranks cannot share out a matrix's columns."""
    spellings: Set[str] = frozenset()
    """The values of `--quantization`, besides its name, that a checkpoint in this format satisfies."""
    made_at_load_for: str | None = None
    """The value of `--quantization` that turns an unquantized checkpoint into this format as it loads."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KVLayout:
    name: str
    variants: Set[str]
    """The values of `AttentionNeed.variant` that it can cache."""
    bytes_per_token: Callable[[AttentionNeed], int]
    """For one layer."""
    factory: str
    """`module:attribute`, called with `(need, context, pages)` to make one layer's `KVCache`."""
