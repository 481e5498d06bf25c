"""The `Builder` that a model's factory receives, the layers that it makes, and the `Batch` that those layers take.

Activations are `[tokens, features]`, with the tokens of all requests end to end. Under tensor parallelism a
row-parallel layer returns this rank's *partial sum*, which `add_norm` or `all_reduce` completes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from core.api.attention import LatentTransform, QKTransform
from core.api.compressed import CompressedTransform
from core.api.context import BuildContext
from core.api.models.rope import Rope
from core.api.recurrent import RecurrentInputs
from core.api.sparse import SparseTransform

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Replacements:
    """The vision and audio encoders' outputs, which replace the embeddings of the step's tokens at `indices`."""

    indices: Tensor
    embeddings: Tensor


class Batch(Protocol):
    """The metadata of one forward pass. A model mostly just passes it on to the attention layers."""

    @property
    def positions(self) -> Tensor:
        """Each token's RoPE position, int32 `[tokens]`. Except under M-RoPE, that is its position in its sequence."""

    @property
    def dp_max_tokens(self) -> int:
        """The token count to which DP attention pads the input of the routed experts. Pass it on to them."""

    @property
    def replacements(self) -> Replacements | None:
        """The embeddings of the step's images and audio, if it has any."""

    @property
    def token_types(self) -> Tensor | None:
        """For a cross-encoder, int32 `[tokens]`: 1 in a pair's second segment, and 0 elsewhere. None means all 0."""


class Group(Protocol):
    """The tensor-parallel ranks that shard the attention heads, the dense layers and the vocabulary."""

    size: int
    """The number of ranks."""
    rank: int
    """This rank's index among them."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place, and return it. On a single rank this does nothing."""


class Activations(Protocol):
    """Core's activations, each one kernel on a GPU. `gate_up` is the gate and up projections, concatenated."""

    @property
    def silu_and_mul(self) -> Callable[[Tensor], Tensor]:
        """SwiGLU, called as `silu_and_mul(gate_up)`."""

    @property
    def gelu_and_mul(self) -> Callable[[Tensor, Tensor | None], Tensor]:
        """GeGLU with the tanh approximation, called as `gelu_and_mul(gate_up, thresholds)`.

        `thresholds` is None, or has a float32 for each token: only a gate's excess over it then goes into the GELU.
        """

    @property
    def clamped_swiglu(self) -> Callable[[Tensor, str, float], Tensor]:
        """The activation of gated experts, called as `clamped_swiglu(gate_up, activation, swiglu_limit)`.

        `MoENeed` defines the last two arguments.
        """

    @property
    def rms_norm(self) -> Callable[[Tensor, Tensor, float], Tensor]:
        """An RMS norm whose weight the model makes itself, called as `rms_norm(x, weight, eps)`."""

    @property
    def router_logits(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The float32 logits of a router that the model runs itself, called as `router_logits(x, weight)`."""

    @property
    def relu_squared(self) -> Callable[[Tensor], Tensor]:
        """The square of ReLU, for an MLP that has no gate."""

    @property
    def sigmoid_and_mul(self) -> Callable[[Tensor, Tensor], Tensor]:
        """An output gate, called as `sigmoid_and_mul(gate, x)`. `gate` may have any stride between tokens."""

    @property
    def add_gated(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """A gated shared expert's last step, called as `add_gated(total, update, x, gate_weight)`.

        It adds `sigmoid(x @ gate_weight.T) * update` to `total` in place, and returns it. `gate_weight` has one row.
        """


class Embedding(Protocol):
    """A token embedding that is sharded by vocabulary."""

    vocabulary: int
    """The number of tokens in the whole table."""

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the tokens' embeddings, summed over the ranks."""

    def partial(self, tokens: Tensor) -> Tensor:
        """Return this rank's partial sum of the tokens' embeddings."""


@runtime_checkable
class StartsWithLinear(Protocol):
    """An attention or MLP block that does nothing with its input but pass it to one linear layer, or take its `len`."""

    @property
    def input_linear(self) -> Callable[[Tensor], Tensor] | None:
        """That layer, as `Builder.linear` returned it. None if the block reads its input in other ways too."""


class Builder(Protocol):
    """Makes a model's layers by name, loading this rank's shard of each weight and attaching the negotiated kernel.

    Only the sites and tensors of the model's description can be built, each of them once.
    """

    @property
    def context(self) -> BuildContext:
        """The device, the activations' dtype and the engine's limits."""

    @property
    def ops(self) -> Activations:
        """The activations."""

    @property
    def group(self) -> Group:
        """The ranks over which a row-parallel layer's partial sums must be added."""

    @property
    def layers(self) -> range:
        """The decoder layers to build: all of them, or this pipeline stage's if the family is `pipelined`.

        Build everything outside the layers on every stage. An embedding is loaded only on the first stage, and a head
        only on the last.
        """

    def has_site(self, name: str) -> bool:
        """Whether the description has a site of this name that a backend runs."""

    def has_tensor(self, name: str) -> bool:
        """Whether the description has a plain tensor of this name."""

    def tensor(self, name: str) -> Tensor:
        """Load a tensor that no backend holds, such as a norm's weight."""

    def cos_sin(self, rope: Rope) -> Tensor:
        """Compute the RoPE table that the attention transforms take. It is large, so let layers share one.

        It is float32 `[positions, rope.dim]`: the cosine of each pair's angle, then the sines.
        """

    def embedding(self, name: str) -> Embedding:
        """Build a token embedding from the tensor `name`."""

    def head(self, name: str) -> Callable[[Tensor], Tensor]:
        """Build an LM head from a linear site. It returns the logits of the whole vocabulary on every rank."""

    def norm(self, name: str, eps: float, *, offset: float = 0.0) -> Callable[[Tensor], Tensor]:
        """Build an RMS norm. Its weight is the tensor `name.weight` plus `offset`, which is 1 for Gemma 3."""

    def add_norm(
        self,
        name: str,
        eps: float,
        scale: float = 1.0,
        *,
        offset: float = 0.0,
        all_reduce: bool = True,
        feeds: object = None,
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Build a fused residual addition and RMS norm, called as `add_norm(update, residual)`.

        It adds `scale` times `update` to `residual` in place, and returns the norm of the sum. `update` is a partial
        sum, which it first all-reduces, unless `all_reduce` is false.

        `feeds` is the block that alone receives the result. If it `StartsWithLinear`, then in some steps the result is
        no tensor, but a `QuantizedInput` for that layer's kernel.
        """

    def qk_norm_across_heads(self, name: str, eps: float) -> Callable[[Tensor], Tensor]:
        """Build a GQA site's QK norm that spans all heads, as in MiniMax-M2 and OLMo 2, with any all-reduce it needs.

        It normalizes the output of `name.qkv` in place, and returns it. Describe `name.q_norm` and `name.k_norm` with
        the whole widths of the two projections. For a norm of each head, use `QKTransform.norm_weights`.
        """

    def linear(self, name: str) -> Callable[[Tensor], Tensor]:
        """Build a linear site. If it is row-parallel, it returns a partial sum.

        Give a decoder layer's site one row for each token of the batch, in order: LoRA picks a row's adapter by that.
        """

    def activated_linear(self, name: str, activation: str, swiglu_limit: float = 0.0) -> Callable[[Tensor], Tensor]:
        """Build a gated activation and the linear site after it, called on the concatenated gate and up projections.

        `MoENeed` defines the last two arguments. The activation also quantizes its result, if the kernel takes that.
        """

    def expanded(self, name: str) -> Tensor:
        """Load the dequantized matrix of a linear site that was described as `expanded`."""

    def experts(self, name: str) -> Callable[[Tensor, int], Tensor]:
        """Build routed experts and their router. `experts(x, batch.dp_max_tokens)` returns a partial sum."""

    def latent_experts(self, name: str) -> Callable[[Tensor, Tensor, int], Tensor]:
        """Build experts that have a `latent` width, called as `experts(x, latents, batch.dp_max_tokens)`.

        The router reads `x`, and the experts `latents`. The result is a partial sum of the latent width.
        """

    def routed_experts(self, name: str) -> Callable[[Tensor, Tensor, Tensor, int], Tensor]:
        """Build experts whose `Router` has no weight, and `softmax_renormalized` as its routing.

        `experts(x, ids, weights, batch.dp_max_tokens)` returns a partial sum. `ids` and `weights` are each token's
        experts and their weights, `[tokens, top_k]`. Only backends that offer `MoENeed.routed` can run them.
        """

    def attention(self, name: str, transform: QKTransform) -> Callable[[Tensor, Batch], Tensor]:
        """Build a GQA site, called as `attention(qkv, batch)` on the output of its QKV projection.

        It applies `transform`, writes the KV cache, and returns the outputs of this rank's heads, concatenated.
        """

    def kv_writer(self, name: str, transform: QKTransform) -> Callable[[Tensor, Batch], None]:
        """Build a layer that only writes a GQA site's cache, called as `write(kv, batch)`, for a block draft's context.

        `kv` is this rank's keys and then its values, `[tokens, features]` with any stride between tokens, and may be
        overwritten. The site must also be built with `attention`.
        """

    def plain_attention(self, name: str) -> Callable[[Tensor, Tensor | None, Tensor | None, Batch], Tensor]:
        """Build a GQA site whose `rope` is `none`, called as `attention(queries, keys, values, batch)`.

        It caches the keys and values as they are, so the model first applies any norm or RoPE itself. Each input is
        `[tokens, heads, head_dim]` or `[tokens, features]`, with any strides, and is not modified. A site with a
        `kv_source` ignores its keys and values, which may be None. The result is like that of `attention`.
        """

    def block_sparse_attention(
        self, name: str, transform: QKTransform, index_transform: QKTransform
    ) -> Callable[[Tensor, Tensor, Batch], Tensor]:
        """Build a block-sparse GQA site, called as `attention(qkv, index_qk, batch)`. It is otherwise like `attention`.

        `index_qk` is the indexer's projections, as `BlockSparseCache.write_index` takes them with `index_transform`.
        """

    def latent_attention(
        self, name: str, transform: LatentTransform, w_k: Tensor, w_v: Tensor
    ) -> Callable[[Tensor, Tensor, Batch], Tensor]:
        """Build an MLA site, called as `attention(queries, latents, batch)`. `MLAKernel` defines `w_k` and `w_v`."""

    def sparse_attention(
        self, name: str, transform: SparseTransform, w_k: Tensor, w_v: Tensor
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Batch], Tensor]:
        """Build a sparse MLA site, called as `attention(queries, latents, index_keys, x, compressed, batch)`.

        The linear site `name.indexer.weights` is applied to `x`, and `name.indexer.queries` to `compressed`. A site
        with `reuses_picks` has neither. Its `index_keys` have no features, and its transform's key norm is empty.
        """

    def compressed_attention(
        self, name: str, transform: CompressedTransform
    ) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Batch], Tensor]:
        """Build a compressed site, called as `attention(queries, kv, tails, index_queries, index_weights, batch)`.

        The inputs come straight from their projections, with any stride between tokens, and are not modified.
        `WindowCache.write` defines `kv` and `tails`. Pass None for what the site has no compressor or indexer for.
        """

    def recurrent(self, name: str) -> Callable[[RecurrentInputs, Batch], Tensor]:
        """Build a recurrent site, called as `recurrent(inputs, batch)` on the outputs of its input projections.

        It runs the convolution, the recurrence and the gated norm, and returns the input of the output projection.
        """
