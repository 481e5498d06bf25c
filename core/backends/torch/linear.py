from torch import Tensor
from torch.nn.functional import linear

from core.api import LinearKernel, Weights


class TorchLinear(LinearKernel[Weights]):
    """Runs every format by expanding it on each call, so that weights stay as small as they were stored."""

    def prepare(self, weights: Weights) -> Weights:
        return weights

    def run(self, weights: Weights, x: Tensor) -> Tensor:
        return linear(x, weights.dequantize(weights.tensors).to(x.dtype), weights.bias)
