"""The torch modules of Nemotron-H and Nemotron 3."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from core.api import RecurrentInputs
from core.api.models import (
    Batch,
    Builder,
    Capture,
    Config,
    FeedForward,
    Heads,
    Model,
    MultiTokenPrediction,
    PreNormModel,
)
from core.models.nemotron_h.shape import MTP_ATTENTION, MTP_LAYOUT, MTP_MLP, Mixer, find_root, read_shape


class Mamba:
    """A Mamba-2 layer with its projections."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.input = builder.linear(f"{name}.input")
        self.recur = builder.recurrent(name)
        self.output = builder.linear(f"{name}.output")
        self.widths = [len(builder.tensor(f"{name}.{each}")) for each in ("norm.weight", "conv1d.weight", "A_log")]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        z, conv_input, dt = self.input(x).split_with_sizes(self.widths, dim=1)
        return self.output(self.recur(RecurrentInputs(conv_input, z, dt), batch))


class Attention:
    """Grouped-query attention without RoPE: the Mamba layers tell the model where a token is."""

    def __init__(self, name: str, builder: Builder, heads: Heads) -> None:
        self.qkv = builder.linear(f"{name}.qkv")
        self.attend = builder.plain_attention(name)
        self.output = builder.linear(f"{name}.output")
        self.widths = [max(each // builder.group.size, 1) * heads.dim for each in (heads.queries, *[heads.keys] * 2)]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        queries, keys, values = self.qkv(x).split_with_sizes(self.widths, dim=1)
        return self.output(self.attend(queries, keys, values, batch))


class MLP:
    """An MLP with squared ReLU and no gate."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.up = builder.linear(f"{name}.up")
        self.activate = builder.ops.relu_squared
        self.down = builder.linear(f"{name}.down")

    def __call__(self, x: Tensor, dp_max_tokens: int = 0) -> Tensor:
        return self.down(self.activate(self.up(x)))


class LatentExperts:
    """Routed experts between a projection to a narrower width and one back. The router sees the full width."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.to_latent = builder.linear(f"{name}.to_latent")
        self.experts = builder.latent_experts(f"{name}.experts")
        self.from_latent = builder.linear(f"{name}.from_latent")

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        return self.from_latent(self.experts(x, self.to_latent(x), dp_max_tokens))


class SparseMLP:
    """An MoE block: the routed experts, plus a shared expert."""

    def __init__(self, name: str, builder: Builder) -> None:
        is_latent = builder.has_site(f"{name}.to_latent")
        self.routed: FeedForward = LatentExperts(name, builder) if is_latent else builder.experts(f"{name}.experts")
        self.shared = MLP(f"{name}.shared_experts", builder)

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        return self.routed(x, dp_max_tokens).add_(self.shared(x))


@dataclass(frozen=True, slots=True)
class Layer:
    """One layer: a norm, and a single block."""

    norm: Callable[[Tensor, Tensor], Tensor]
    mixer: Callable[[Tensor, Batch], Tensor]

    def __call__(self, update: Tensor, residual: Tensor, batch: Batch, capture: Capture | None) -> Tensor:
        normed = self.norm(update, residual)
        if capture:
            capture(residual.clone())
        return self.mixer(normed, batch)


def _feed_forward(name: str, builder: Builder) -> FeedForward:
    return SparseMLP(name, builder) if builder.has_site(f"{name}.experts") else MLP(name, builder)


def _mixer(name: str, builder: Builder, mixer: Mixer, heads: Heads) -> Callable[[Tensor, Batch], Tensor]:
    if mixer == "mamba":
        return Mamba(name, builder)
    if mixer == "attention":
        return Attention(name, builder, heads)
    mlp = _feed_forward(name, builder)
    return lambda x, batch: mlp(x, batch.dp_max_tokens)


def build(config: Config, builder: Builder) -> PreNormModel:
    shape, root = read_shape(config), find_root(builder.has_tensor)

    def layer(name: str, mixer: Mixer) -> Layer:
        norm = builder.add_norm(f"{name}.norm", shape.norm_eps)
        return Layer(norm, _mixer(f"{name}.mixer", builder, mixer, shape.heads))

    return PreNormModel(
        builder.head("lm_head"),
        builder.embedding(f"{root}.embeddings.weight"),
        [layer(f"{root}.layers.{index}", shape.mixers[index]) for index in builder.layers],
        builder.add_norm(f"{root}.norm_f", shape.norm_eps),
    )


def build_draft(config: Config, builder: Builder, target: Model) -> MultiTokenPrediction:
    shape = read_shape(config)
    attention = Attention(f"{MTP_ATTENTION}.mixer", builder, shape.heads)
    mlp = _feed_forward(f"{MTP_MLP}.mixer", builder)
    return MultiTokenPrediction(builder, target, attention, shape.norm_eps, MTP_LAYOUT, mlp)
