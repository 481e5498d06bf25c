"""The linear layer, which holds its backend's kernel and prepared weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import (
    LinearKernel,
)


@dataclass(frozen=True, slots=True)
class Linear:
    kernel: LinearKernel[Any]
    weights: Any
    """As the kernel prepared them."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernel.run(self.weights, x)
