"""Gemma 3n's work on its residual streams, `[tokens, streams, hidden]`, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.ops.eager import rms_norm


@dataclass(frozen=True, slots=True)
class Streams:
    """One layer's weights. AltUp predicts every stream from all of them, and the layer computes on the first."""

    router_gains: Tensor
    router: Tensor
    prediction: Tensor
    correction: Tensor
    attention_gains: Tensor
    laurel_gains: Tensor
    mlp_gains: Tensor
    output_scale: Tensor
    eps: float

    def predict(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions, and attention's input."""
        mixture = linear(self._route(streams[:, 0]), self.prediction)
        predictions = torch.baddbmm(streams, mixture.view(len(streams), len(self.router), -1), streams)
        return predictions, rms_norm(predictions[:, 0], self.attention_gains, self.eps)

    def merge(self, predictions: Tensor, normed: Tensor, laurel: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The first stream after attention and the Laurel branch beside it, and the MLP's input."""
        x = (predictions[:, 0] + attended + normed + rms_norm(laurel, self.laurel_gains, self.eps)) * 0.5**0.5
        return x, rms_norm(x, self.mlp_gains, self.eps)

    def correct(self, predictions: Tensor, x: Tensor, update: Tensor) -> Tensor:
        """Move each prediction, in place, by its share of the first one's error. Returns the first, scaled."""
        computed = x + update
        shares = linear(self._route(computed), self.correction) + 1
        predictions.addcmul_(shares[:, :, None], (computed - predictions[:, 0])[:, None])
        return predictions[:, 0] * self.output_scale

    def _route(self, x: Tensor) -> Tensor:
        return torch.tanh(linear(rms_norm(x, self.router_gains, self.eps), self.router) / x.shape[1])
