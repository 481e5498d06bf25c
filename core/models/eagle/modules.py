"""The torch modules of EAGLE and EAGLE3 draft models."""

import torch
from torch import Tensor

from core.api.models import Batch, Builder, CheckpointError, Config, GatedMLP, GroupedAttention, Model
from core.models.llama.description import read_shape


class _Block:
    """A Llama decoder layer without its input norm, which the caller applies if the draft has one."""

    def __init__(self, name: str, config: Config, builder: Builder) -> None:
        shape = read_shape(config)
        cos_sin = builder.cos_sin(shape.rope)
        self.attention = GroupedAttention(f"{name}.self_attn", builder, cos_sin, shape.norm_eps)
        self.mlp_norm = builder.add_norm(f"{name}.post_attention_layernorm", shape.norm_eps, 1.0)
        self.mlp = GatedMLP(f"{name}.mlp", builder)
        self.reduce = builder.group.all_reduce

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """Run attention and the MLP, and return the new residual stream. `residual` is overwritten."""
        update = self.mlp(self.mlp_norm(self.attention(x, batch), residual))
        return self.reduce(update).add_(residual)


class Eagle:
    """An EAGLE `DraftNetwork`. It reads the target's final hidden states, and uses its embedding and LM head."""

    def __init__(self, config: Config, builder: Builder, target: Model) -> None:
        self.embedding, self.logits = target.embedding, target.logits
        self.fc = builder.linear("fc")
        self.block = _Block("layers.0", config, builder)

    def project(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        x = self.fc(torch.cat([self.embedding(tokens), hidden_states], dim=1))
        return self.block(x, x, batch)

    def target_tokens(self, tokens: Tensor) -> Tensor:
        return tokens


class Eagle3:
    """An EAGLE3 `DraftNetwork`. It reads auxiliary hidden states, and its LM head may have a smaller vocabulary."""

    def __init__(self, config: Config, builder: Builder, target: Model) -> None:
        name, eps = "midlayer" if builder.has_site("midlayer.mlp.down") else "layers.0", read_shape(config).norm_eps
        self.head = builder.head("lm_head")
        has_own = builder.has_tensor("embed_tokens.weight")
        self.embedding = builder.embedding("embed_tokens.weight") if has_own else target.embedding
        self.project = builder.linear("fc")
        self.token_norm = builder.norm(f"{name}.input_layernorm", eps)
        self.hidden_norm = builder.norm(f"{name}.hidden_norm", eps)
        self.block = _Block(name, config, builder)
        self.norm = builder.norm("norm", eps)
        self.target_ids = (
            _target_ids(builder.tensor("d2t"), self.embedding.vocabulary) if builder.has_tensor("d2t") else None
        )

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        x = torch.cat([self.token_norm(self.embedding(tokens)), self.hidden_norm(hidden_states)], dim=1)
        return self.block(x, hidden_states.clone(), batch)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(self.norm(hidden_states))

    def target_tokens(self, tokens: Tensor) -> Tensor:
        return tokens if self.target_ids is None else self.target_ids[tokens]


def _target_ids(offsets: Tensor, vocabulary: int) -> Tensor:
    """Turn the `d2t` offsets into the target's token id for each of the draft's tokens."""
    ids = offsets + torch.arange(len(offsets), device=offsets.device)
    if not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
        raise CheckpointError(f"the draft's d2t leads outside the target's {vocabulary} tokens; it must hold offsets")
    return ids.int()
