"""Runs a model's forward pass: the loop over the layers that its family exposes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from core.api.models import STREAMS, Model, SelectsTokens
from core.layers.batch import Batch


class LanguageModel:
    """A target model as the runner calls it."""

    has_head = True
    """Whether the final hidden states and `logits` exist, which they do only in a pipeline's last stage."""

    def __init__(self, model: Model) -> None:
        self._embed, self._layers, self._finish = model.embed, tuple(model.layers), model.finish
        self.logits = model.logits
        """Applies the LM head to final hidden states."""
        last = self._layers[-1]
        self._last_for_tokens = last.for_tokens if isinstance(last, SelectsTokens) else None

    def __call__(self, tokens: Tensor, batch: Batch, aux_hidden_state_layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Run the model. Returns the final hidden states, and the auxiliary hidden states that a draft model reads.

        The latter are the inputs of the listed layers, concatenated, or the final hidden states if none is listed.
        """
        layer_inputs: dict[int, Tensor] = {}
        x, carried = self._embed(tokens, batch)
        for index, layer in enumerate(self._layers):
            capture = partial(layer_inputs.__setitem__, index) if index in aux_hidden_state_layers else None
            x = layer(x, carried, batch, capture)
        hidden_states, layer_inputs[len(self._layers)] = self._finish(x, carried)
        if not aux_hidden_state_layers:
            return hidden_states, hidden_states
        if STREAMS in aux_hidden_state_layers:
            layer_inputs[STREAMS] = carried[0].flatten(1)
        return hidden_states, torch.cat([layer_inputs[index] for index in aux_hidden_state_layers], dim=1)

    def for_tokens(self, indices: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        """Run the model, and return the final hidden states of only the tokens at `indices`, which may be none."""
        if not (self._last_for_tokens and self.has_head):
            return self(tokens, batch, ())[0].index_select(0, indices)
        x, carried = self._embed(tokens, batch)
        for layer in self._layers[:-1]:
            x = layer(x, carried, batch, None)
        selected = indices if len(indices) else indices.new_zeros(1)  # Kernels take at least one token.
        hidden_states, _ = self._finish(*self._last_for_tokens(selected, x, carried, batch))
        return hidden_states[: len(indices)]
