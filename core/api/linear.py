"""The interface of kernels for linear layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from core.api.context import BuildContext
from core.api.needs import LinearNeed
from core.api.offers import InputFormat
from core.api.storage import E4M3, torch_dtype

if TYPE_CHECKING:
    from torch import Tensor

Prepared = TypeVar("Prepared")
"""A kernel's own representation of one layer's weights, which `prepare` returns and `run` receives."""


@dataclass(frozen=True, slots=True)
class Weights:
    """One weight matrix in its weight format. It is on the device, already fused (as for QKV) and sharded."""

    tensors: Mapping[str, Tensor]
    """The format's tensors, keyed by `TensorSpec.suffix`, such as `weight` and `weight_scale`."""
    bias: Tensor | None
    """The layer's bias, or None if it has none. For stacked experts it is `[experts, out_features]`."""
    dequantize: Callable[[Mapping[str, Tensor]], Tensor]
    """The format's dequantization function. `dequantize(tensors)` is the `[out_features, in_features]` matrix."""


@dataclass(frozen=True, slots=True)
class QuantizedInput:
    """A linear layer's input in FP8, with a scale for each token and group of features. See `InputFormat`."""

    GROUP: ClassVar[int] = 128
    """The number of consecutive features that share a scale. The last group may be shorter."""
    TOKEN_ALIGNMENT: ClassVar[int] = 16
    """The multiple to which `fp8_column_major` pads the tokens."""

    values: Tensor
    """Contiguous e4m3, `[padded tokens, in_features]`."""
    scales: Tensor
    """Float32 `[padded tokens, groups]`. A value times its scale is the input."""
    tokens: int
    """The number of tokens before padding."""

    def __len__(self) -> int:
        return self.tokens

    @classmethod
    def empty(cls, like: Tensor, tokens: int, columns: int, layout: InputFormat) -> QuantizedInput:
        """Allocate an input of `tokens` tokens and `columns` features, on the device of `like`."""
        groups, is_padded = -(-columns // cls.GROUP), layout == "fp8_column_major"
        rows = tokens + -tokens % cls.TOKEN_ALIGNMENT if is_padded else tokens
        scales = like.new_empty((groups, rows) if is_padded else (rows, groups), dtype=torch_dtype("float32"))
        return cls(like.new_empty((rows, columns), dtype=torch_dtype(E4M3)), scales.T if is_padded else scales, tokens)


class LinearKernel(ABC, Generic[Prepared]):
    """The kernel that a `QuantBackend` implements. One instance serves every linear layer that has the same need."""

    def __init__(self, need: LinearNeed, context: BuildContext) -> None:
        self.need = need
        """The shape and weight format that this kernel was built for."""
        self.context = context
        """The device, dtype and batch limits that this kernel was built for."""

    @abstractmethod
    def prepare(self, weights: Weights) -> Prepared:
        """Pad or repack one layer's weights for `run`. Core calls this once per layer, and keeps only the result."""

    @abstractmethod
    def run(self, weights: Prepared, x: Tensor) -> Tensor:
        """Apply the layer, including its bias, to `x`, which is `[tokens, in_features]`.

        Returns a new, contiguous `[tokens, out_features]` tensor.
        """

    def run_quantized(self, weights: Prepared, x: QuantizedInput) -> Tensor:
        """Like `run`, for an input in the format that the offer `takes`. The result has no padding."""
        raise NotImplementedError(f"{type(self).__name__} is offered with `takes`, but has no run_quantized")

    def takes_quantized(self, tokens: int) -> bool:
        """Whether `run_quantized` serves steps of this size, if the offer has `takes`. By default it serves all."""
        return True

    def warm_up(self, weights: Prepared, token_counts: Sequence[int]) -> None:
        """Do one-time work, such as autotuning, for steps with these token counts. The default does nothing.

        On a GPU, core calls this once at start-up with random weights, before it probes the kernel and captures CUDA
        graphs. A kernel that overrides it is probed in full at every start, because it may choose different variants
        each time.
        """
