"""A model as pure data: every site that needs a backend, and every tensor that must be on disk."""

from collections.abc import Container
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from core.api.models.pooling import Pooling
from core.api.models.towers import Tower
from core.api.needs import AnyVariant, AttentionNeed, IndexRope, Phase, RopeMode, Routing
from core.api.storage import TensorSpec

EXPERT = "{expert}"
"""The placeholder for an expert's number in a module's name."""
LM_HEAD = "lm_head"
"""The name of the site that turns hidden states into logits."""
STREAMS = -1
"""In `aux_hidden_state_layers`, all the residual streams after the last layer, for a model that has several.

They are the first tensor that the model carries, `[tokens, streams, hidden]`, after `Model.finish`.
"""
Parallel = Literal["column", "row"]
"""How tensor parallelism shards a linear layer, in Megatron's terms.

Column-parallel shards its output features. Row-parallel shards its input features, and the ranks' results are summed.
"""


class PlainTensor(Struct, frozen=True):
    """A tensor that no backend holds, such as an embedding table or a norm's weight."""

    shape: tuple[int, ...]
    dtype: str | None = None
    """The tensor's dtype in memory; None for the activations' dtype."""
    sharded: bool = False
    """Whether tensor parallelism shards its first axis."""
    starts: tuple[int, ...] = ()
    """Once the tensor is sharded, the index on disk at which each rank's shard begins."""
    sections: tuple[int, ...] = ()
    """If the first axis joins several tensors, their sizes. Each is sharded separately, and must divide evenly."""

    @property
    def cut(self) -> bool:
        """The former name of `sharded`."""
        return self.sharded


class Part(Struct, frozen=True):
    """One module of the checkpoint within a merged weight matrix, such as `k_proj` within a QKV projection."""

    name: str
    rows: int
    """The module's output features; once it is sharded, those of one rank."""
    heads: int = 0
    """If not 0, the most shards that the module splits into. Beyond that, neighbouring ranks replicate a shard."""
    folds: int = 1
    """How many matrices the module stacks along its output features. Each is sharded separately."""
    starts: tuple[int, ...] = ()
    """Once the module is sharded, the output feature on disk at which each rank's shard begins."""
    sections: tuple[int, ...] = ()
    """Like `folds` for matrices of unequal sizes, such as a recurrent layer's q, k and v: their output features."""
    interleave: int = 1
    """If above 1, the checkpoint stores this many groups in turn, each with its slice of every one of the `sections`.

    Loading reorders the output features so that each section is contiguous.
    """
    order: tuple[int, ...] = ()
    """The indices of the interleaved `sections` in the order in which they are loaded, if not the checkpoint's."""

    def module(self, expert: int) -> str:
        """Return the module's name in the checkpoint, for this expert if it has one name for each."""
        return self.name.replace(EXPERT, str(expert))


class Matrix(Struct, frozen=True, kw_only=True):
    """A weight matrix of `[output features, input features]`, merged from one or more modules of the checkpoint."""

    parts: tuple[Part, ...]
    """The modules, in the order in which they are concatenated along the output features."""
    columns: int
    """The matrix's input features; once it is sharded, those of one rank."""
    experts: int = 0
    """If not 0, the number of experts, whose matrices are stacked along a new first axis."""
    parallel: Parallel | None = None
    """Whether the matrix is column-parallel or row-parallel; None if every rank holds it whole."""
    column_starts: tuple[int, ...] = ()
    """Once a row-parallel matrix is sharded, the input feature on disk at which each rank's shard begins."""
    transposed: bool = False
    """Whether the checkpoint stores the weight, and any block scales, with the input features first."""
    column_overlaps: tuple[int, ...] = ()
    """If shards were rounded up to whole scale blocks, how many of each rank's first input features are loaded as zero,
    because an earlier rank holds them too.
    """
    alternates: bool = False
    """Whether the checkpoint stores gate and up features in turn, in one part. Loading puts the gate's first."""

    def on_disk(self, spec: TensorSpec) -> TensorSpec:
        """Return how the checkpoint stores one of the tensors of the matrix's weight format."""
        return replace(spec, transposed=True) if self.transposed and all(spec.block) else spec

    @property
    def rows(self) -> int:
        """The matrix's output features, over all its parts."""
        return sum(part.rows for part in self.parts)

    @property
    def stacked_on_disk(self) -> bool:
        """Whether the checkpoint stores all experts in one tensor, rather than in a module each."""
        return self.experts > 0 and EXPERT not in self.parts[0].name

    @property
    def cut(self) -> Literal["rows", "columns"] | None:
        """The former form of `parallel`: the sharded axis of the `[output features, input features]` weight."""
        return None if self.parallel is None else "rows" if self.parallel == "column" else "columns"


class LinearSite(Struct, frozen=True, kw_only=True):
    """A linear layer of the model. `layer` is None outside the decoder layers, as for the LM head."""

    name: str
    layer: int | None
    matrix: Matrix
    bias: bool = False
    expanded: bool = False
    """Whether the model uses the matrix itself, dequantized once, so that no backend runs it."""
    plain: bool = False
    """Whether exporters leave this weight unquantized even when the config, like DeepSeek's, does not say so."""
    joins: str | None = None
    """Another site, with the same input, sharding and bias, which takes over this one's parts if both are unquantized.

    One GEMM then gives that site's outputs followed by this one's, and `Builder.has_site` is false for this site.
    """
    diagonal_blocks: int = 0
    """If not 0, an `expanded` matrix stacks this many blocks of a block-diagonal one. No block is split among ranks."""

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)


class Router(Struct, frozen=True, kw_only=True):
    """An MoE router: the names of its tensors, and the fields of `MoENeed` that say how experts are chosen."""

    weight: str | None
    """None if the model chooses the experts itself, and builds the site with `Builder.routed_experts`."""
    bias: str | None = None
    top_k: int
    routing: Routing
    groups: int = 1
    kept_groups: int = 1
    routed_scale: float = 1.0
    dtype: str | None = None
    """The weight's dtype in memory: `float32`, or None for the activations' dtype."""
    logit_bias: str | None = None
    """The bias that the router adds to its logits. Unlike `bias`, it also changes the top-k weights."""


class ExpertsSite(Struct, frozen=True, kw_only=True):
    """The routed experts of one MoE layer, with their router."""

    name: str
    layer: int
    router: Router
    gate_up: Matrix
    down: Matrix
    activation: str = "silu"
    gated: bool = True
    """If false, `gate_up` is the up projection alone. See `MoENeed.gated`."""
    swiglu_limit: float = 0.0
    bias: bool = False

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.gate_up, self.down


class AttentionSite(Struct, frozen=True, kw_only=True):
    """An attention layer of the model. Its fields mean what those of the same names do in `AttentionNeed`."""

    name: str
    layer: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    variant: AnyVariant = "gqa"
    window: int = 0
    latent_dim: int = 0
    rope_dim: int = 0
    value_dim: int = 0
    index_topk: int = 0
    index_heads: int = 0
    index_dim: int = 0
    index_block: int = 0
    index_rope: IndexRope = "neox"
    reuses_picks: bool = False
    """Whether this sparse site has no indexer, and attends to what the nearest earlier site with one picked.

    All of the model's sparse sites must then have the same sizes, including those of the indexer.
    """
    kv_source: str | None = None
    """The earlier site whose KV cache this one reads, if any. It then has no keys, values or cache of its own."""
    rope: RopeMode = "full"
    """Build the site with `Builder.plain_attention` if this is `none`, and otherwise with `Builder.attention`."""
    rotary_dim: int = 0
    compress_ratio: int = 0
    causal: bool = True
    """False if a query also sees the rest of its block, in a block draft, or the rest of its text, in an encoder.

    Only GQA sites may set this. An encoder's have no window, and need kernels that offer `bidirectional`.
    """
    bidirectional: bool = False
    """Whether the tokens of an image see each other. Kernels must offer this only under `--enable-multimodal`."""
    sinks: bool = False
    """Whether this GQA site has attention sinks, in the tensor `NAME.sinks`."""
    kv_scales: tuple[str, ...] = ()
    """The names of the checkpoint's scales for this GQA site's keys and values, if it has any. Core sets this."""


def entry_cache_name(site: str) -> str:
    """Return the name of a compressed site's second cache, which holds its entries."""
    return f"{site}.entries"


class RecurrentSite(Struct, frozen=True, kw_only=True):
    """A Gated DeltaNet or Mamba-2 layer. Its fields mean what those of the same names do in `RecurrentNeed`."""

    name: str
    layer: int
    variant: Literal["gated_delta", "mamba2"]
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    norm_eps: float
    conv_width: int = 4
    conv_bias: bool = False
    output_gate: Literal["silu", "sigmoid"] = "silu"

    @property
    def conv_sections(self) -> tuple[int, int, int]:
        """The widths of the convolution's three inputs: q, k and v for Gated DeltaNet, and x, B and C for Mamba-2."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        return (keys, keys, values) if self.variant == "gated_delta" else (values, keys, keys)


WeightedSite = LinearSite | ExpertsSite
"""A site that has weight matrices."""


class ModelDescription(Struct, frozen=True, kw_only=True):
    """Everything that the planner knows of a model. Each family's `describe` makes one from a config."""

    architecture: str
    factory: str
    """The `module:attribute` of the function that makes the `Model` from `(config, builder)`."""
    config: dict[str, Any]
    hidden_size: int
    vocab_size: int
    max_context: int
    linears: tuple[LinearSite, ...]
    experts: tuple[ExpertsSite, ...]
    attentions: tuple[AttentionSite, ...]
    tensors: dict[str, PlainTensor]
    """The tensors that no backend holds, such as embeddings and norm weights, by name."""
    unused_prefixes: tuple[str, ...]
    """The prefixes of tensors that the checkpoint may hold but this model does not load, such as a draft layer's."""
    towers: tuple[Tower, ...] = ()
    """The vision and audio encoders. Core sets this, from `ModelFamily.describe_towers`."""
    overflows_float16: bool = False
    """Whether the model's activations exceed the range of float16."""
    draft_kind: str = "none"
    """The kind of draft model that this is, if any. See `DraftFamily`."""
    aux_hidden_state_layers: tuple[int, ...] = ()
    """The target's layers whose inputs a draft reads as auxiliary hidden states; if none, it reads the final ones."""
    checkpoint_prefix: str = ""
    """What the published checkpoint, and its quantization config, put before every name in this description.

    It is `language_model.` for a text model that is stored inside a multimodal one.
    """
    names_on_disk: dict[str, str] = {}
    """The name in the checkpoint of each tensor that the description calls something else, if the family knows it."""
    fallback: str | None = None
    """The name of the family, if it is a fallback. Core sets this."""
    recurrents: tuple[RecurrentSite, ...] = ()
    block_size: int = 0
    """If not 0, this is a block draft, which was trained on blocks of this many tokens. See `BlockDraftNetwork`."""
    chat_renderer: str | None = None
    """The `module:attribute` of a function that builds chat prompts, for a model whose tokenizer has no chat template.

    `render(messages, tools, variables, add_generation_prompt=True)` takes what a template does, and returns the prompt
    or raises `RequestError`. It runs in the HTTP process, so its module should not import torch.
    """
    reads_target_kv: bool = False
    """Whether this draft has no KV cache: each of its attention sites names one of the target's as its `kv_source`.

    Draft tokens are then never cached, so every step of a chain runs at the target's last cached position.
    """
    batch_invariant: bool = False
    """Whether the model's own code gives a token the same bits in any batch, which deterministic mode requires.

    Set it if, besides the builder's layers and `ops`, the model only copies, adds and multiplies elementwise. Torch's
    matrix products, reductions and activation functions may all round by the size of a tensor.
    """
    pooling: Pooling | None = None
    """Set for a model that gives embeddings or scores, and so does not generate. It has no LM head.

    An encoder's family sets this. Core sets it for any other model under `--is-embedding`.
    """
    pipelined: bool = False
    """Whether the layers can be divided among pipeline stages. Core sets this, from `ModelFamily.pipelined`."""
    carried_width: int = 0
    """The activations that pass from layer to layer for each token, `x` included, if not twice the hidden size."""

    @property
    def is_encoder(self) -> bool:
        """Whether tokens see those after them, so that a text must be computed whole, in one step."""
        return self.pooling is not None and not all(site.causal for site in self.attentions)

    @property
    def num_layers(self) -> int:
        """The number of decoder layers, of every kind."""
        return 1 + max(site.layer or 0 for site in (*self.attentions, *self.recurrents, *self.weighted_sites))

    @property
    def first_phase(self) -> Phase:
        """The phase whose attention needs size and build the KV caches. A block draft has no prefill attention."""
        return "verify" if self.block_size else "prefill"

    @property
    def taps(self) -> tuple[int, ...]:
        """The former name of `aux_hidden_state_layers`."""
        return self.aux_hidden_state_layers

    @property
    def weighted_sites(self) -> tuple[WeightedSite, ...]:
        return *self.linears, *self.experts

    @property
    def shares_picks(self) -> bool:
        """Whether any sparse attention site reuses the picks of an earlier one."""
        return any(site.reuses_picks for site in self.attentions)

    def cache_needs(self, sites: Container[str], need: AttentionNeed) -> dict[str, AttentionNeed]:
        """Map each cache of the `storing` sites to the need that it is made for, given the need of their kernel."""
        keyless = {site.name for site in self.attentions if site.reuses_picks}
        needs = {name: need.without_indexer() if name in keyless else need for name in self.storing(sites)}
        return needs | {entry_cache_name(name): need.of_entries() for name in needs if need.compress_ratio}

    def storing(self, sites: Container[str]) -> list[str]:
        """Return the attention sites, among `sites`, that have a KV cache of their own."""
        return [site.name for site in self.attentions if site.name in sites and not site.kv_source]
