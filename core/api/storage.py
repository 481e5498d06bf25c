"""How weights and cached keys are laid out. Both are named, so that offers can say which they read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from core.api.needs import AttentionNeed

UNQUANTIZED = "unquantized"
"""The weight format with one tensor, `weight`, in the activations' dtype."""
PAGED = "paged"
"""The KV layout whose caches are `PagedKVCache`s."""

_DTYPE_BYTES = {"float32": 4, "int32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "int8": 1, "uint8": 1}


def dtype_bytes(dtype: str) -> int:
    return _DTYPE_BYTES[dtype]


class TensorSpec(Struct, frozen=True):
    """One of the tensors that a weight format stores for a `[rows, columns]` matrix."""

    suffix: str
    dtype: str | None = None
    """By torch's name. None is any float type on disk, and the activations' dtype in memory."""
    block: tuple[int, int] = (1, 1)
    """The rows and columns of the matrix that one element stands for: its packing, or a scale's reach."""

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block[0]), -(-columns // self.block[1])


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightFormat:
    name: str
    match: Callable[[Mapping[str, Any], str], bool]
    """Given the checkpoint's quantization config and a module's name on disk: is it stored this way?"""
    tensors: Sequence[TensorSpec]
    dequantize: str
    """`module:attribute` of a function from the tensors, by suffix, to the `[rows, columns]` matrix."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KVLayout:
    name: str
    bytes_per_token: Callable[[AttentionNeed], int]
    """For one layer."""
    factory: str
    """`module:attribute`, called with `(need, context, pages)` to make one layer's `KVCache`."""
