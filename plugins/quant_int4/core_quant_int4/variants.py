"""The ways to store a 4-bit matrix that this plugin reads. Each is a weight format of its own."""

from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

from core.api import TensorSpec

Packing = Literal["awq", "gptq", "gptq_v2"]
GROUP_SIZES = (32, 64, 128, 0)
PER_WORD = 8


@dataclass(frozen=True, slots=True)
class Variant:
    """A weight is `(code - zero) * scale`, with a zero and a scale for each group of a row's columns."""

    packing: Packing
    group: int
    """0 is the whole row."""
    act_order: bool = False
    """A group's columns are not neighbours: `g_idx` gives each column's group."""

    @property
    def name(self) -> str:
        return f"{self.packing}_{f'g{self.group}' if self.group else 'channel'}{'_act_order' * self.act_order}"

    @property
    def tensors(self) -> list[TensorSpec]:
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
    if not each.act_order or (each.group and each.packing != "awq")
}
