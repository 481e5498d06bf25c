"""The AWQ, GPTQ and compressed-tensors variants that this plugin reads. Each is a separate weight format."""

from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

from core.api import TensorSpec

Packing = Literal["awq", "gptq", "gptq_v2", "compressed", "compressed_asym"]
COMPRESSED_TENSORS = "compressed-tensors"
GROUP_SIZES = (32, 64, 128, 0)
PER_WORD = 8
"""The number of 4-bit values in an int32."""


@dataclass(frozen=True, slots=True)
class Variant:
    """One way to store a 4-bit matrix.

    A weight is `(code - zero) * scale`, with a zero point and a scale for each output feature and group of input
    features.
    """

    packing: Packing
    group: int
    """The group size in input features. 0 means per-channel: one group for all input features."""
    act_order: bool = False
    """Whether the input features are reordered (`desc_act`), in which case `g_idx` gives the group of each."""

    @property
    def name(self) -> str:
        return f"{self.packing}_{f'g{self.group}' if self.group else 'channel'}{'_act_order' * self.act_order}"

    @property
    def method(self) -> str:
        """The `quant_method` of checkpoints in this variant."""
        return COMPRESSED_TENSORS if self.packing.startswith("compressed") else self.packing.removesuffix("_v2")

    @property
    def tensors(self) -> list[TensorSpec]:
        if self.method == COMPRESSED_TENSORS:
            zeros = TensorSpec("weight_zero_point", "int32", block=(PER_WORD, self.group))
            return [
                TensorSpec("weight_packed", "int32", block=(1, PER_WORD)),
                # Scales are saved in the model's dtype, and float32 holds either 16-bit type exactly.
                TensorSpec("weight_scale", "float32", block=(1, self.group)),
                *[zeros] * (self.packing == "compressed_asym"),
            ]
        word = (PER_WORD, 1) if self.packing == "awq" else (1, PER_WORD)
        return [
            TensorSpec("qweight", "int32", block=word, transposed=True),
            TensorSpec("qzeros", "int32", block=(PER_WORD, self.group), transposed=True),
            TensorSpec("scales", "float16", block=(1, self.group), transposed=True),
            *[TensorSpec("g_idx", "int32", block=(0, 1))] * self.act_order,
        ]


VARIANTS = {
    each.name: each
    for each in (Variant(*fields) for fields in product(get_args(Packing), GROUP_SIZES, (False, True)))
    if not each.act_order or (each.group and each.method == "gptq")
}
