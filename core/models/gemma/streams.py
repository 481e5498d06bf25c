"""Gemma 3n's AltUp operations on its residual streams, `[tokens, streams, hidden]`, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm


@dataclass(frozen=True, slots=True)
class Streams:
    """One layer's AltUp weights and operations. AltUp predicts all streams, and the layer computes on the first."""

    router_norm: Tensor
    router: Tensor
    prediction: Tensor
    correction: Tensor
    attention_norm: Tensor
    laurel_norm: Tensor
    mlp_norm: Tensor
    output_scale: Tensor
    eps: float

    def predict(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Predict every stream from all of them. Returns the predictions, and the normed input of attention."""
        mixture = linear(self._route(streams[:, 0]), self.prediction)
        predictions = torch.baddbmm(streams, mixture.view(len(streams), len(self.router), -1), streams)
        return predictions, self._norm(predictions[:, 0], self.attention_norm)

    def merge(self, predictions: Tensor, normed: Tensor, laurel: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """Add attention's output and the LAuReL branch to the first stream. Returns the sum, and its norm."""
        x = (predictions[:, 0] + attended + normed + self._norm(laurel, self.laurel_norm)) * 0.5**0.5
        return x, self._norm(x, self.mlp_norm)

    def correct(self, predictions: Tensor, x: Tensor, update: Tensor) -> Tensor:
        """Correct each prediction, in place, by a multiple of the first one's error. Returns the first, scaled."""
        computed = x + update
        coefficients = linear(self._route(computed), self.correction) + 1
        predictions.addcmul_(coefficients[:, :, None], (computed - predictions[:, 0])[:, None])
        return predictions[:, 0] * self.output_scale

    def _route(self, x: Tensor) -> Tensor:
        return torch.tanh(linear(self._norm(x, self.router_norm), self.router) / x.shape[1])

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight.shape, weight, self.eps)
