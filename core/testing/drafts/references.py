"""Plain torch implementations of draft models. They keep no KV cache, so they share no faults with an engine's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

VOCAB = 12
"""The vocabulary size of every pair. It is so small that a random draft is often right."""
HIDDEN = 64
"""The hidden size of every target and draft."""
HEAD_DIM, EPS, THETA = 16, 1e-2, 300.0


class ReferenceDraft(ABC):
    """A draft model that recomputes the whole sequence on each call."""

    def __init__(self, target: Any) -> None:
        self._target = target

    @torch.no_grad()
    def next_logits(self, text: list[int], draft_tokens: Sequence[int] = ()) -> Tensor:
        """Return the draft's logits for the token after `text` and then `draft_tokens`. Both hold target token ids."""
        tokens, hidden_states = text[1:], self._target_hidden_states(text[:-1])
        for token in draft_tokens:
            hidden_states = torch.cat([hidden_states, self._forward(tokens, hidden_states)[-1:]])
            tokens = [*tokens, token]
        return self._logits(self._forward(tokens, hidden_states)[-1])

    def target_token(self, token: int) -> int:
        """Convert an index into the draft's logits to the target's token id. EAGLE3 has a smaller vocabulary."""
        return token

    @abstractmethod
    def _forward(self, tokens: list[int], hidden_states: Tensor) -> Tensor:
        """Run the draft on tokens, each with the hidden state of the position before it."""

    def _target_hidden_states(self, tokens: list[int]) -> Tensor:
        hidden_states: Tensor = self._target.model(torch.tensor([tokens])).last_hidden_state[0]
        return hidden_states

    def _logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self._target.lm_head(hidden_states)
        return logits


class ReferenceEagle(ReferenceDraft):
    """EAGLE: one Llama layer on a projection of the token's embedding and the target's last hidden state."""

    def __init__(self, weights: Mapping[str, Tensor], target: Any) -> None:
        super().__init__(target)
        self._weights = weights

    def _forward(self, tokens: list[int], hidden_states: Tensor) -> Tensor:
        joined = torch.cat([self._embed(tokens), hidden_states], dim=1)
        x = linear(joined, self._weights["fc.weight"], self._weights["fc.bias"])
        return self._layer("layers.0", x, x)

    def _embed(self, tokens: list[int]) -> Tensor:
        table: Tensor = self._weights.get("embed_tokens.weight", self._target.model.embed_tokens.weight)
        return table[tokens]

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, [x.shape[-1]], self._weights[f"{name}.weight"], EPS)

    def _layer(self, name: str, x: Tensor, residual: Tensor) -> Tensor:
        def project(part: str, inputs: Tensor) -> Tensor:
            return linear(inputs, self._weights[f"{name}.{part}_proj.weight"])

        def rope(heads: Tensor) -> Tensor:
            angles = torch.arange(len(x))[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
            rotated = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(torch.ones(()), angles)
            return torch.cat([rotated.real, rotated.imag], dim=-1)

        q, k, v = (project(f"self_attn.{part}", x).view(len(x), -1, HEAD_DIM).transpose(0, 1) for part in "qkv")
        attended = scaled_dot_product_attention(rope(q), rope(k), v, is_causal=True, enable_gqa=True)
        residual = residual + project("self_attn.o", attended.transpose(0, 1).flatten(1))
        normed = self._norm(f"{name}.post_attention_layernorm", residual)
        return residual + project("mlp.down", silu(project("mlp.gate", normed)) * project("mlp.up", normed))


class ReferenceEagle3(ReferenceEagle):
    """EAGLE3, which reads the hidden states that enter several target layers and has an LM head of its own."""

    def __init__(self, weights: Mapping[str, Tensor], target: Any, layer_name: str, aux_layers: Sequence[int]) -> None:
        super().__init__(weights, target)
        self._name, self._aux_layers = layer_name, aux_layers

    def target_token(self, token: int) -> int:
        return token + int(self._weights["d2t"][token])

    def _forward(self, tokens: list[int], hidden_states: Tensor) -> Tensor:
        embedded = self._norm(f"{self._name}.input_layernorm", self._embed(tokens))
        normed = self._norm(f"{self._name}.hidden_norm", hidden_states)
        return self._layer(self._name, torch.cat([embedded, normed], dim=1), hidden_states)

    def _target_hidden_states(self, tokens: list[int]) -> Tensor:
        entering = self._target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return linear(torch.cat([entering[layer][0] for layer in self._aux_layers], dim=1), self._weights["fc.weight"])

    def _logits(self, hidden_states: Tensor) -> Tensor:
        return linear(self._norm("norm", hidden_states), self._weights["lm_head.weight"])


class ReferenceMtp(ReferenceDraft):
    """DeepSeek's multi-token prediction layer, as transformers implements it."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}.*"]
        # Not every config class derives these from `num_nextn_predict_layers`.
        target.config.num_mtp_layers, target.config.mtp_mlp_layer_types = 1, ["sparse"]
        self._model: Any = MtpModel.from_pretrained(target)

    def _forward(self, tokens: list[int], hidden_states: Tensor) -> Tensor:
        positions, cache = torch.arange(len(tokens))[None], MtpCache(config=self._model.config)
        out: Tensor = self._model.forward_layer(
            0, hidden_states[None], positions, cache, input_ids=torch.tensor([tokens])
        )
        return out[0]
