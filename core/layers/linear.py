"""The linear layer, which holds its backend's kernel and prepared weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import (
    LinearKernel,
)


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear layer, run by the kernel that the Plan chose for its site."""

    kernel: LinearKernel[Any]
    weights: Any
    """The weights, in the form that the kernel's `prepare` returned."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernel.run(self.weights, x)
