"""The torch modules of BERT-like encoders, whose layers normalize after each residual addition."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, relu

from core.api.models import Batch, Builder, Capture, Config
from core.models.bert.description import Activation, BertShape, read_shape

_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_new": partial(gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(gelu, approximate="tanh"),
    "relu": relu,
}


def _weight_and_bias(builder: Builder, name: str) -> tuple[Tensor, Tensor]:
    return builder.tensor(f"{name}.weight"), builder.tensor(f"{name}.bias")


class _AddLayerNorm:
    """Completes a partial sum, adds the residual to it, and returns the LayerNorm of that."""

    def __init__(self, builder: Builder, parent: str, eps: float) -> None:
        self._weight, self._bias = _weight_and_bias(builder, f"{parent}.LayerNorm")
        self._all_reduce, self._eps = builder.group.all_reduce, eps

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor:
        total = self._all_reduce(update).add_(residual)
        return layer_norm(total, self._weight.shape, self._weight, self._bias, self._eps)


class _Layer:
    """One encoder layer: attention over the whole text, then an MLP."""

    def __init__(self, builder: Builder, name: str, shape: BertShape) -> None:
        self._qkv = builder.linear(f"{name}.attention.self.qkv")
        self._attend = builder.plain_attention(f"{name}.attention.self")
        self._output = builder.linear(f"{name}.attention.output.dense")
        self._attention_norm = _AddLayerNorm(builder, f"{name}.attention.output", shape.norm_eps)
        self._up = builder.linear(f"{name}.intermediate.dense")
        self._activate = _ACTIVATIONS[shape.activation]
        self._down = builder.linear(f"{name}.output.dense")
        self._mlp_norm = _AddLayerNorm(builder, f"{name}.output", shape.norm_eps)

    def __call__(self, x: Tensor, carried: None, batch: Batch, capture: Capture | None) -> Tensor:
        queries, keys, values = self._qkv(x).chunk(3, dim=1)
        x = self._attention_norm(self._output(self._attend(queries, keys, values, batch)), x)
        return self._mlp_norm(self._down(self._activate(self._up(x))), x)


class Bert:
    """A BERT-like `Model`. Only a cross-encoder has `logits`, which are its scores."""

    def __init__(self, config: Config, builder: Builder) -> None:
        shape = read_shape(config)
        self.embedding = builder.embedding("embeddings.word_embeddings.weight")
        self._positions = builder.tensor("embeddings.position_embeddings.weight")[shape.first_position :]
        self._types = builder.tensor("embeddings.token_type_embeddings.weight")
        self._norm = _AddLayerNorm(builder, "embeddings", shape.norm_eps)
        self.layers = [_Layer(builder, f"encoder.layer.{n}", shape) for n in range(shape.frame.layers)]
        self._classifier = [_weight_and_bias(builder, name) for name in shape.classifier or ()]

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, None]:
        types = self._types[0]
        if batch.token_types is not None and len(self._types) > 1:
            types = self._types.index_select(0, batch.token_types)
        placed = self._positions.index_select(0, batch.positions).add_(types)
        return self._norm(self.embedding.partial(tokens), placed), None

    def finish(self, x: Tensor, carried: None) -> tuple[Tensor, Tensor]:
        return x, x

    def logits(self, pooled: Tensor) -> Tensor:
        dense, output = self._classifier
        return linear(linear(pooled, *dense).tanh_(), *output)
