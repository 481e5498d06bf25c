"""Needs: what one site of a model requires of a backend. All shapes are per rank, after sharding.

Every field of a need is a *trait* that offers are matched against, except the fields in `PARAMETERS`. A field's default
is its *neutral value*: the only value that an offer accepts if it omits the trait.

The exported `Literal` types never gain a value, because plugins offer `get_args(Routing)` and the like.
"""

from math import gcd
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

Kind = Literal["quant", "moe", "attention", "speculative"]
"""The kinds of backend in release 0.1.0. `quant` backends run all linear layers, quantized or not."""
AnyKind = Literal[Kind, "recurrent", "lora", "dispatch"]
"""Every kind of backend. Unlike `Kind`, it grows, so `core.api` does not export it."""
Role = Literal["target", "draft"]
"""Which model a site belongs to: the target model, or the draft model of speculative decoding."""
Phase = Literal["prefill", "decode", "verify"]
"""The phase that an attention or recurrent kernel serves.

- `prefill`: prompt tokens, any number per sequence, possibly after a cached prefix.
- `decode`: one token per sequence.
- `verify`: the same small number of tokens for every sequence, in speculative decoding. It may be just one.
"""

Routing = Literal["softmax", "softmax_renormalized", "sigmoid_biased"]
"""How a MoE layer turns router logits into top-k experts and weights.

- `softmax`: the top k of the softmax, not renormalized. An expert group's score is its highest score.
- `softmax_renormalized`: the same, with the top-k weights scaled to sum to 1.
- `sigmoid_biased`: the top k of sigmoid plus bias, weighted by the sigmoid alone and scaled to sum to 1. An expert
  group's score is the sum of its two highest biased scores.
"""
Variant = Literal["gqa", "mla", "sparse_mla"]
"""The type of attention: multi-head or grouped-query (`gqa`), multi-head latent (`mla`), or MLA with a top-k indexer.
"""
AnyVariant = Literal[Variant, "compressed", "block_sparse"]
"""Every type of attention. Unlike `Variant`, it grows, so `core.api` does not export it.

- `compressed`: a sliding window and compressed entries, as in DeepSeek-V4. See `core.api.compressed`.
- `block_sparse`: GQA over the blocks that an indexer picks, as in MiniMax-M3. See `core.api.block_sparse`.
"""
GQA_VARIANTS = frozenset({"gqa", "block_sparse"})
"""The variants whose cache is a `GQACache`."""
RopeMode = Literal["full", "partial", "none"]
"""How much of each GQA query and key head the KV cache rotates as it writes.

- `full`: the whole head, in `GQACache.write`.
- `partial`: the first `rotary_dim` values, in `GQACache.write`.
- `none`: nothing, because the model has no RoPE or has already applied it. Core calls `GQACache.store` instead.
"""
DraftKind = Literal["none", "mtp", "eagle", "eagle3"]
"""The built-in types of draft model.

`none` means no draft model, `mtp` is the multi-token prediction layer in the target's own checkpoint, and `eagle` and
`eagle3` are separate EAGLE checkpoints.
"""
IndexRope = Literal["neox", "interleaved"]
"""How a sparse MLA indexer pairs the first `rope_dim` values of its queries and keys for RoPE.

- `neox`: element `i` with `i + rope_dim / 2`, as in DeepSeek V3.2.
- `interleaved`: element `2 i` with `2 i + 1`, as in GLM-5.
"""

CPU = "cpu"
"""The value of the `device` trait on a host that runs without a GPU."""
GPUS = frozenset({"sm80", "sm86", "sm89", "sm90", "sm100", "sm103", "sm120"})
"""The values of the `device` trait for all the NVIDIA GPU architectures that core knows."""
GPUS_WITHOUT_FP8 = frozenset({"sm80", "sm86"})
"""The GPU architectures that have no FP8 instructions. Triton has no e4m3 type on them."""


class Need(Struct, frozen=True, kw_only=True, tag=True):
    """The base class of needs. A need describes what one site of a model requires, and is matched against offers."""

    KIND: ClassVar[AnyKind]
    """The kind of backend that serves this type of need."""
    PARAMETERS: ClassVar[frozenset[str]] = frozenset()
    """The fields that are not traits. Every backend of the kind must support any value, so offers do not list them."""
    LAYOUT_TRAITS: ClassVar[frozenset[str]] = frozenset()
    """The traits that a `KVLayout` offers and backends do not, since they only affect how the cache is written."""
    JOINT_TRAITS: ClassVar[frozenset[str]] = frozenset()
    """The traits that both a backend and its `KVLayout` must offer, because each has its part to do."""

    device: str
    """The device to run on: `cpu`, or an exact GPU architecture such as `sm90`."""
    dtype: str
    """The dtype of the activations, as torch names it, such as `bfloat16`."""


class LinearNeed(Need, frozen=True, kw_only=True):
    """What a linear layer requires of a `QuantBackend`. Its weight matrix is `[rows, columns]` on this rank."""

    KIND = "quant"
    """Linear layers are served by `quant` backends."""

    weight_format: str
    """The name of the `WeightFormat` that the weights are in, such as `UNQUANTIZED` or `FP8_BLOCK`."""
    rows: int
    """The number of output features (N) on this rank. For a fused projection such as QKV, this is the total."""
    columns: int
    """The number of input features (K) on this rank."""
    bias: bool = False
    """Whether the layer adds a bias."""
    batch_invariant: bool = False
    """Whether a token's output must have the same bits in a step of any size, at any place in it."""


class MoENeed(Need, frozen=True, kw_only=True):
    """What a mixture-of-experts layer requires of a `MoEBackend`."""

    KIND = "moe"
    """MoE layers are served by `moe` backends."""
    PARAMETERS = frozenset({"routed_scale"})
    """Every MoE backend must support any `routed_scale`, so offers do not list it."""

    weight_format: str
    """The name of the `WeightFormat` that the experts' weights are in."""
    hidden: int
    """The hidden size, which is the width of each expert's input and output."""
    intermediate: int
    """The intermediate size of one expert on this rank."""
    experts: int
    """The number of routed experts, over all ranks."""
    top_k: int
    """The number of experts that each token is routed to."""
    routing: Routing
    """How router logits become top-k experts and weights."""
    groups: int = 1
    """The number of groups of consecutive experts, for grouped top-k routing (`n_group`)."""
    kept_groups: int = 1
    """How many of its highest-scoring groups a token may select experts from (`topk_group`)."""
    routed_scale: float = 1.0
    """The factor that multiplies the final top-k weights (`routed_scaling_factor`)."""
    activation: str = "silu"
    """The activation function that each expert applies to its gate projection.

    - `silu`; `gelu_tanh`, GELU with the tanh approximation; `relu2`, ReLU squared.
    - `swiglu_oai`: `gate * sigmoid(1.702 * gate) * (up + 1)`, as in gpt-oss. Such experts are always gated.
    """
    ep_size: int = 1
    """The expert-parallel size: the number of ranks that the experts are divided among."""
    gated: bool = True
    """Whether an expert is `down(activation(gate(x)) * up(x))`. Without a gate, it is `down(activation(up(x)))`."""
    swiglu_limit: float = 0.0
    """If not 0, the gate is first capped at this value, and up is clamped to plus or minus it. Gated experts only."""
    bias: bool = False
    """Whether each expert's projections add a bias. The top-k weight multiplies the down projection's bias too."""
    routed: bool = False
    """Whether the experts are selected before the kernel runs, so that core calls `run_routed`.

    The model may select them itself, by token id for example, and core does so before an all-to-all dispatch.
    `routing` is then `softmax_renormalized` in one group, and the kernel does not apply it.
    """
    batch_invariant: bool = False
    """Whether a token's output must have the same bits whatever other tokens the step has, and wherever they go."""

    @property
    def gate_up_rows(self) -> int:
        """The output features of one expert's first GEMM on this rank: gate and up, or up alone."""
        return self.intermediate * (2 if self.gated else 1)

    @property
    def local_experts(self) -> int:
        """The number of experts on this rank."""
        return self.experts // self.ep_size


class DispatchNeed(Need, frozen=True, kw_only=True):
    """What an MoE layer under all-to-all expert parallelism requires of a `DispatchBackend`."""

    KIND = "dispatch"
    """Tokens are sent to their experts' ranks by `dispatch` backends."""

    hidden: int
    """The width of each expert's input and output."""
    experts: int
    """The number of routed experts, over all ranks."""
    top_k: int
    """The number of experts that each token is routed to."""
    ep_size: int
    """The number of ranks, each of which holds an equal run of whole experts."""
    nodes: int = 1
    """The number of nodes that the ranks are spread over."""
    batch_invariant: bool = False
    """Whether a token's combined output must have the same bits whatever other tokens the ranks have."""

    @property
    def local_experts(self) -> int:
        """The number of experts on each rank."""
        return self.experts // self.ep_size


class AttentionNeed(Need, frozen=True, kw_only=True):
    """What one phase of an attention layer requires of an `AttentionBackend`."""

    KIND = "attention"
    """Attention layers are served by `attention` backends."""
    PARAMETERS = frozenset({"scale"})
    """Every attention backend must support any `scale`, so offers do not list it."""
    LAYOUT_TRAITS = frozenset({"rope", "rotary_dim"})
    """RoPE is applied before keys are cached, so only the KV layout has to support it."""
    JOINT_TRAITS = frozenset({"index_rope", "shares_picks", "kv_scaled", "batch_invariant"})
    """The layout rotates index keys, stores none, divides by the KV scales, or writes every token alike.

    The kernel does the other half.
    """

    phase: Phase
    """The phase that the kernel serves. Each phase is negotiated separately, and has its own kernel instance."""
    kv_heads: int
    """The number of KV heads on this rank. MLA has one."""
    group_size: int
    """The number of query heads per KV head."""
    head_dim: int
    """The size of one query or key head. For MLA, this includes the rotary part."""
    scale: float
    """The softmax scale, which multiplies each query-key dot product."""
    kv_dtype: str
    """The dtype of the KV cache: a torch dtype name, or `E4M3`."""
    kv_layout: str
    """The name of the `KVLayout` that the cache is in, such as `PAGED` or `LATENT`."""
    page_size: int
    """The number of tokens in one KV cache page."""
    variant: AnyVariant = "gqa"
    """The type of attention, which decides the kernel class and the cache class."""
    window: int = 0
    """The sliding window size: how many positions a query sees, including its own. 0 means full attention."""
    soft_cap: float = 0.0
    """The logit soft cap: each scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`. 0 means no cap."""
    mask: Literal["chain", "tree", "block"] = "chain"
    """The attention mask: `chain` is causal, and `tree` means that a batch may carry `AttentionBatch.tree`.

    With `block`, a query also sees the queries after it, and a window reaches as far ahead as back. Only GQA's verify
    phase has it, in a block draft such as DFlash.
    """
    latent_dim: int = 0
    """The width of the cached KV latent (`kv_lora_rank`). MLA only."""
    rope_dim: int = 0
    """The width of the rotary part of `head_dim` (`qk_rope_head_dim`). MLA and compressed attention only."""
    value_dim: int = 0
    """The size of one value head (`v_head_dim`). MLA only."""
    index_topk: int = 0
    """The number of positions, or of compressed entries, that the indexer selects for each query. 0 if it has none."""
    index_heads: int = 0
    """The number of query heads in the indexer."""
    index_dim: int = 0
    """The size of one indexer head."""
    rope: RopeMode = "full"
    """How much of each head the KV cache rotates. GQA only."""
    rotary_dim: int = 0
    """The number of leading values of a head that are rotated, if `rope` is `partial`."""
    index_rope: IndexRope = "neox"
    """How RoPE pairs the values of index queries and index keys. Sparse MLA only."""
    shares_picks: bool = False
    """Whether some layers have no indexer, and attend to the positions that an earlier layer picked. Sparse MLA only.

    One kernel serves both kinds of layer, through `SparseMLAKernel.run_sharing`.
    """
    compress_ratio: int = 0
    """The number of tokens that make one entry, or 0 if the layer has only its window. Compressed attention only."""
    bidirectional: bool = False
    """Whether queries see ahead as `AttentionBatch.lookahead` says, in an image or an encoder. GQA prefill only."""
    index_block: int = 0
    """The number of positions that the indexer selects together. It divides `index_topk`. Block-sparse GQA only."""
    sinks: bool = False
    """Whether each head has an attention sink. The kernel is then called by `AttentionKernel.run_with`. GQA only."""
    kv_scaled: bool = False
    """Whether the cache holds keys and values divided by `KVScales`. The kernel is then called by `run_with`. GQA only.
    """
    batch_invariant: bool = False
    """Whether a query's output must have the same bits in any batch, in any chunk of its sequence, and in every phase.

    One backend then serves all of a site's phases, so it must offer prefill too.
    """

    @property
    def heads(self) -> int:
        """The number of query heads on this rank."""
        return self.kv_heads * self.group_size

    @property
    def allows_cascade(self) -> bool:
        """Whether a kernel may read a batch's shared prefix only once. That takes GQA decode without a window."""
        return (self.variant, self.phase, self.window) == ("gqa", "decode", 0)

    @property
    def pooled_tokens(self) -> int:
        """The number of tokens that a compressed entry pools: its group, and with an indexer the previous one too."""
        return self.compress_ratio * (2 if self.index_topk else 1)

    @property
    def tail_dim(self) -> int:
        """The width of a token's compressor inputs: values and gates for the entries, and for any index keys."""
        if not self.compress_ratio:
            return 0
        return 4 * (self.head_dim + self.index_dim) if self.index_topk else 2 * self.head_dim

    @property
    def retention(self) -> int:
        """How many positions, up to a query's own, the cache must still hold for it. 0 means all of them."""
        return self.window and max(self.window, self.pooled_tokens)

    @property
    def tokens_per_slot(self) -> int:
        """How many consecutive tokens of a page share the room for one entry.

        That is `compress_ratio`, if a page holds whole groups. A smaller page has room for an entry that it may lack.
        """
        return gcd(self.compress_ratio or 1, self.page_size)

    @property
    def selected_tokens(self) -> int:
        """The length up to which an indexer selects everything. Without one, the length at which entries begin."""
        return (self.index_topk or 1) * self.compress_ratio or self.index_topk

    def of_entries(self) -> "AttentionNeed":
        """Return the need that sizes and builds a compressed layer's `EntryCache`. It has no window."""
        return replace(self, window=0)

    def without_indexer(self) -> "AttentionNeed":
        """Return the need that sizes and builds the KV cache of a layer that reuses picks: it has no index keys."""
        return replace(self, index_heads=0, index_dim=0)

    def without_tree(self) -> "AttentionNeed":
        """Return the need that describes the kernel's calls in which `AttentionBatch.tree` is None."""
        return replace(self, mask="chain") if self.mask == "tree" else self

    def require_uniform_dtype(self) -> list[str]:
        """Return a reason to decline this need, unless its KV cache is FP8 or has the queries' dtype.

        Pass `AttentionNeed.require_uniform_dtype` as the `check` of an offer whose kernels have that limit.
        """
        mixed = f"cannot run {self.dtype} queries on a {self.kv_dtype} cache"
        return [] if self.kv_dtype == self.dtype or self.kv_dtype.startswith("fp8") else [mixed]


class RecurrentNeed(Need, frozen=True, kw_only=True):
    """What one phase of a recurrent layer requires of a `RecurrentBackend`. `core.api.recurrent` has the formulas."""

    KIND = "recurrent"
    """Recurrent layers are served by `recurrent` backends."""
    PARAMETERS = frozenset({"norm_eps"})
    """Every recurrent backend must support any `norm_eps`, so offers do not list it."""

    variant: Literal["gated_delta", "mamba2"]
    """The recurrence: Gated DeltaNet or Mamba-2."""
    phase: Phase
    """The phase that the kernel serves. Each phase is negotiated separately, and has its own kernel instance."""
    key_heads: int
    """The number of query and key heads on this rank. Mamba-2 calls them groups (`n_groups`)."""
    group_size: int
    """The number of consecutive value heads that share a key head."""
    key_dim: int
    """The size of one query or key head. Mamba-2 calls it the state size."""
    value_dim: int
    """The size of one value head."""
    conv_width: int = 4
    """The number of tokens that the causal convolution spans, including the current one."""
    conv_bias: bool = False
    """Whether the convolution adds a bias."""
    output_gate: Literal["silu", "sigmoid"] = "silu"
    """The activation function of the output gate."""
    norm_eps: float = 1e-6
    """The epsilon of the output's RMSNorm."""
    state_dtype: str = "float32"
    """The dtype in which `RecurrentState.ssm` is stored."""
    draft_tokens: int = 1
    """The most tokens of a sequence in the verify phase; 1 without speculation. It sizes the state of every phase."""
    mask: Literal["chain", "tree"] = "chain"
    """The shape of the draft tokens in the verify phase. `RecurrentBatch` cannot describe a tree, so offer none."""
    batch_invariant: bool = False
    """Like `AttentionNeed.batch_invariant`, for a token's output and for the state after it."""

    @property
    def heads(self) -> int:
        """The number of value heads on this rank, each of which has a state."""
        return self.key_heads * self.group_size

    @property
    def channels(self) -> int:
        """The width of the convolution: all queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def ring_size(self) -> int:
        """The number of positions in `RecurrentState.conv`: the convolution's window, and one step's tokens."""
        return self.conv_width - 1 + self.draft_tokens

    @property
    def state_tensors(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of one slot of each tensor in a `RecurrentState`, by field name."""
        return {
            "conv": ((self.ring_size, self.channels), self.dtype),
            "ssm": ((self.heads, self.value_dim, self.key_dim), self.state_dtype),
            "draft_gates": ((self.draft_tokens, 2, self.heads), "float32"),
        }


class LoRANeed(Need, frozen=True, kw_only=True):
    """What a linear layer that takes adapters requires of a `LoRABackend`. `core.api.lora` has the formula."""

    KIND = "lora"
    """Adapters are served by `lora` backends."""
    PARAMETERS = frozenset({"part_rows"})
    """Every LoRA backend must support any `part_rows`, so offers do not list it."""

    rows: int
    """The layer's output features on this rank, over all its parts."""
    columns: int
    """The layer's input features on this rank."""
    parts: int
    """The number of modules that the layer fuses, such as 3 for QKV. Each has its own down projection."""
    part_rows: tuple[int, ...]
    """The output features of each part, in order."""
    rank: int
    """The largest rank that a slot holds."""
    slots: int
    """The number of adapters that the device holds, all of which one step may mix."""


class SpeculativeNeed(Need, frozen=True, kw_only=True):
    """What the speculative decoding settings require of a `SpeculativeBackend`."""

    KIND = "speculative"
    """Speculative decoding is served by `speculative` backends."""

    algorithm: str
    """The value of `--speculative-algorithm` in upper case, such as `EAGLE3` or `NGRAM`."""
    draft_kind: str
    """The type of draft model: one of `DraftKind`, or a kind that a plugin's `DraftFamily` declares."""
    steps: int
    """The number of draft steps: how many positions past the request's last token a draft token may be."""
    draft_tokens: int
    """The number of tokens per request that the target verifies at once: the drafts, plus the token they follow."""
    top_k: int = 1
    """The number of draft tokens that may follow one token. With 1 they form a chain, and otherwise a tree."""
    overlap: bool = False
    """Whether overlap scheduling is on, so that a step is launched before the previous step's results are read."""

    @property
    def depth(self) -> int:
        """The maximum number of tokens that one speculative step generates for a request."""
        return min(self.steps + 1, self.draft_tokens)

    @property
    def width(self) -> int:
        """The maximum number of positions past a request's length that a speculative step caches, in either model."""
        return max(self.draft_tokens, 0 if self.draft_kind == "none" else self.top_k * (self.depth - 2))
